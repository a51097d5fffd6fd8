"""Classify rows, and write the predictions as UER-py does."""

import csv
import logging
import re
from collections.abc import Sequence
from typing import Any, TextIO

import torch
from tqdm import tqdm

from hfgpt2.data.order.steps import evaluation_batches
from hfgpt2.errors import RunError
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.tasks.classification.examples import LabelledRows

logger = logging.getLogger(__name__)

# Not a signed number, nor signs alone, as in the labels -1 and ++.
_FORMULA = re.compile(r"[=@].|(?![-+][\d.,]+$|[-+]+$)[-+]")


@torch.no_grad()
def label_probabilities(
    model: Any, examples: LabelledRows, batch_size: int, ranks: Ranks
) -> torch.Tensor:
    """[rows, labels], in the rows' own order, on every rank."""
    order = examples.longest_first()
    batches = evaluation_batches(
        examples.in_order(order), batch_size, ranks.replica, ranks.replicas
    )
    shares = torch.zeros(len(order), model.config.num_labels, dtype=torch.float32)
    bar = tqdm(batches, "predicting", leave=False, unit="batch", disable=not ranks.is_first or None)
    for places, batch in zip(batches.shares(), bar, strict=True):
        inputs = {key: value.to(ranks.device) for key, value in batch.items() if key != "labels"}
        logits = model(**inputs, use_cache=False).logits[: len(places)]
        # All slices of a model get the same logits.
        if ranks.rank % ranks.slices == 0:
            shares[[order[place] for place in places]] = logits.float().softmax(-1).cpu()
    if ranks.world_size > 1:
        shares = shares.to(ranks.device)
        torch.distributed.all_reduce(shares)
    if not shares.isfinite().all():
        raise RunError("the model's scores are not finite. Use --precision fp32, or another model.")
    return shares.cpu()


def write_predictions(
    file: TextIO, probabilities: torch.Tensor, labels: Sequence[str], *, with_probabilities: bool
) -> None:
    names = list(map(_as_cell, labels))
    table = csv.writer(file, delimiter="\t", lineterminator="\n")
    table.writerow(["label", "prob"] if with_probabilities else ["label"])
    for best, row in zip(probabilities.argmax(-1).tolist(), probabilities.numpy(), strict=True):
        figures = [" ".join(f"{share:.6f}" for share in row)] if with_probabilities else []
        table.writerow([names[best], *figures])


def _as_cell(label: str) -> str:
    name = " ".join(label.split())  # one row a line
    if not _FORMULA.match(name):
        return name
    logger.warning("the label %r is written after a ', or a spreadsheet would compute it.", name)
    return f"'{name}"
