"""`hfgpt2 predict`: a label for each row of a file."""

import json
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from hfgpt2.data.corpus import checked_block_size
from hfgpt2.data.read.finding import find_sources
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.store.cache import DataCache
from hfgpt2.errors import UserError
from hfgpt2.inference.classification import label_probabilities, write_predictions
from hfgpt2.models.configs import usable_positions
from hfgpt2.models.fast.apply import apply_kernels, choose_kernels
from hfgpt2.models.heads import labels_of, model_class
from hfgpt2.models.serving import Served, find_served, load_served, serving_ranks
from hfgpt2.parallel.launcher import place
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.predict import PredictSettings
from hfgpt2.settings.commands.serving import ServingSettings, read_translated
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.sources.flags import build_section
from hfgpt2.storage.output_file import output_file
from hfgpt2.tasks.classification.examples import (
    LabelledRows,
    encode_records,
    fit_for_rows,
    require_same_form,
    trained_length,
)
from hfgpt2.tasks.classification.labels import listed
from hfgpt2.tasks.classification.records import Columns, read_records
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    given = read_translated(usages.predict(), argv)
    settings = build_section(PredictSettings, given)
    model_settings = build_section(ModelSettings, given)
    serving = build_section(ServingSettings, given)
    if not model_settings.model_name_or_path:
        raise UserError("--model_name_or_path: it is missing. Name a trained classifier.")
    cache, is_first = DataCache.at(model_settings.cache_dir), place().rank == 0
    sources = find_sources("--test_file", settings.test_file, settings.input_format, cache)
    served = find_served(model_settings)
    if not (labels := labels_of(served.config)):
        raise UserError(
            f"{served.source}: this model does not pick one of several labels. Train it first, "
            "with `hfgpt2 train --task classification`."
        )
    inputs = [source.path for source in sources]
    with output_file(settings.output_file, inputs) if is_first else nullcontext() as file:
        examples = _examples(settings, sources, served)
        with serving_ranks(serving) as ranks:
            model = _fast_model(served, serving, ranks)
            probabilities = label_probabilities(
                model, examples, settings.per_device_eval_batch_size, ranks
            )
        if file:
            write_predictions(file, probabilities, labels, with_probabilities=settings.output_prob)
    if is_first:
        _report(settings, examples, probabilities, labels, as_json=serving.json)


def _examples(
    settings: PredictSettings, sources: Sequence[DataFile], served: Served
) -> LabelledRows:
    tokenizer, config = served.tokenizer, served.config
    asked = settings.block_size or trained_length(tokenizer, config)
    block_size = checked_block_size(asked, usable_positions(config))
    columns = Columns(settings.text_column, settings.text_pair_column)
    records = read_records(sources, columns, settings.encoding, labelled=False)
    has_pairs = records[0].pair is not None
    require_same_form(config, has_pairs, "--test_file")
    fit_for_rows(tokenizer, config, has_pairs=has_pairs, block_size=block_size)
    return encode_records("--test_file", records, None, tokenizer, config, block_size)


def _fast_model(served: Served, serving: ServingSettings, ranks: Ranks) -> Any:
    model = load_served(served, serving, ranks, model_class(served.config))
    where: dict[str, Any] = {"device": ranks.device, "dtype": model.dtype}
    choice = choose_kernels(
        served.config, KernelSettings(), fused_loss=False, planned_tokens=None, **where
    )
    apply_kernels(model, choice)
    return model


def _report(
    settings: PredictSettings,
    examples: LabelledRows,
    probabilities: torch.Tensor,
    labels: list[str],
    *,
    as_json: bool,
) -> None:
    if settings.output_prob:
        logger.info("The probabilities are in the order of the labels: %s.", listed(labels))
    logger.info("Wrote %s to %s.", counted(len(examples), "prediction"), settings.output_file)
    if as_json:
        counts = probabilities.argmax(-1).bincount(minlength=len(labels)).tolist()
        summary = {"rows": len(examples), "rows_cut": examples.cut}
        print(json.dumps(summary | {"predicted": dict(zip(labels, counts, strict=True))}, indent=2))
