"""Score windows of tokens with a causal model: each once, in order, whatever the batch or ranks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hfgpt2.data.order.windows import Window
from hfgpt2.kernels.loss import head_scores
from hfgpt2.kernels.matmul import without_gradients
from hfgpt2.kernels.native.pages import recycle_pages
from hfgpt2.models.families import FAMILIES, has_own_blocks
from hfgpt2.models.fast.apply import apply_kernels
from hfgpt2.models.fast.check import check_against_stock
from hfgpt2.models.fast.choice import CannotIsolate, KernelChoice, choose_kernels, has_fast_path
from hfgpt2.models.fast.forward import final_hidden
from hfgpt2.models.fast.layers import prepack_for_inference
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.kernels import KernelSettings


class WindowScore(NamedTuple):
    window: Window
    loss: float  # summed over its targets
    right: int  # targets that were the model's first choice


def prepare_scoring(model: Any, settings: KernelSettings, ranks: Ranks) -> KernelChoice:
    """Choose the kernels, check them against the stock model, and apply them. The model is
    then good for scoring alone."""
    kernels = checked_kernels(model, settings, ranks)
    if kernels.fused_kernels and ranks.device.type == "cpu":
        recycle_pages()
    apply_kernels(model, kernels)
    if kernels.matmul == "onednn" and has_fast_path(model.config):
        prepack_for_inference(FAMILIES[model.config.model_type].blocks_of(model))
    return kernels


def checked_kernels(model: Any, settings: KernelSettings, ranks: Ranks) -> KernelChoice:
    config, where = model.config, {"device": ranks.device, "dtype": model.dtype}
    choose = partial(choose_kernels, config, settings, planned_tokens=None, **where)

    def packing_if_possible() -> KernelChoice:
        # Stock attention would need a mask of the whole batch's length squared.
        if has_fast_path(config) and (has_own_blocks(config) or settings.attention != "eager"):
            with suppress(CannotIsolate):
                return choose(fused_loss=True, isolated=True)
        return choose(fused_loss=False)

    kernels = ranks.on_first(packing_if_possible)
    kernels = replace(kernels, matmul=without_gradients(kernels.matmul, model.dtype))
    check_against_stock(config, kernels, **where)
    return kernels


def score_windows(
    model: Any, kernels: KernelChoice, windows: Iterable[Window], batch_tokens: int, ranks: Ranks
) -> Iterator[WindowScore]:
    """Every rank is given all the windows and gets all the scores. The replicas share the work."""
    batches = _batches(windows, batch_tokens, padded=not kernels.fused_loss)
    while turn := list(islice(batches, ranks.replicas)):
        sums = [np.zeros((len(batch), 2)) for batch in turn]
        if ranks.replica < len(turn):
            own = _score_batch(model, kernels, turn[ranks.replica])
            if ranks.rank % ranks.slices == 0:  # the others of this replica found the same
                sums[ranks.replica] = own
        shared = ranks.sum(*np.concatenate(sums).flatten().tolist())
        in_turn = (window for batch in turn for window in batch)
        yield from map(WindowScore, in_turn, shared[::2], map(int, shared[1::2]))


def _batches(windows: Iterable[Window], most_tokens: int, padded: bool) -> Iterator[list[Window]]:
    batch: list[Window] = []
    total = longest = 0
    for window in windows:
        length = len(window.ids)
        tokens = max(longest, length) * (len(batch) + 1) if padded else total + length
        if batch and tokens > most_tokens:
            yield batch
            batch, total, longest = [], 0, 0
        batch.append(window)
        total, longest = total + length, max(longest, length)
    if batch:
        yield batch


@torch.no_grad()
def _score_batch(model: Any, kernels: KernelChoice, batch: Sequence[Window]) -> np.ndarray:
    """Each window's summed loss and count of right guesses."""
    sums = np.zeros((len(batch), 2))
    counts = [len(window.targets) for window in batch]
    if not (windows := [window for window in batch if len(window.targets)]):
        return sums
    targets = _joined([window.targets for window in windows]).to(model.device)
    score = _score_packed if kernels.fused_loss else _score_padded
    losses, guesses = score(model, kernels, windows, targets)
    per_token = torch.stack([losses, guesses == targets], 1).cpu().double().numpy()
    np.add.at(sums, np.repeat(np.arange(len(batch)), counts), per_token)
    return sums


def _score_packed(
    model: Any, kernels: KernelChoice, windows: Sequence[Window], targets: Tensor
) -> tuple[Tensor, Tensor]:
    """End to end with no padding, and with the head only where there is a target."""
    lengths = [len(window.ids) - 1 for window in windows]  # the last token predicts nothing
    ids = _joined([window.ids[:-1] for window in windows]).to(model.device)
    positions = _joined([np.arange(length) for length in lengths])
    is_scored = _joined([window.mask[1:] for window in windows]).bool()
    # Rows of their own need no variable-length kernel, which a GPU lacks in fp32.
    shape = (len(windows), -1) if len(set(lengths)) == 1 else (1, -1)
    positions, is_scored = (each.view(shape).to(model.device) for each in (positions, is_scored))
    scored = final_hidden(model, kernels, ids.view(shape), positions, wanted=is_scored)[0]
    return head_scores(scored, model.get_output_embeddings().weight, targets, kernels.matmul)


def _score_padded(
    model: Any, kernels: KernelChoice, windows: Sequence[Window], targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Any causal model. It never looks right, so padding there needs no mask."""
    ids = pad_sequence([_joined([window.ids[:-1]]) for window in windows], batch_first=True)
    rows = model(input_ids=ids.to(model.device), use_cache=False).logits
    scored = [_scored_rows(row, w) for row, w in zip(rows, windows, strict=True)]
    losses = [
        F.cross_entropy(logits.float(), wanted, reduction="none")
        for logits, wanted in zip(scored, targets.split(list(map(len, scored))), strict=True)
    ]
    return torch.cat(losses), torch.cat([logits.argmax(-1) for logits in scored])


def _scored_rows(logits: Tensor, window: Window) -> Tensor:
    rows = logits[window.context - 1 : len(window.ids) - 1]
    if window.is_target is None:
        return rows  # no copy of the logits
    return rows[torch.from_numpy(window.mask[window.context :]).to(rows.device)]


def _joined(runs: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(runs, dtype=np.int64))
