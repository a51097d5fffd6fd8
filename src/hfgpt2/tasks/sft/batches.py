"""Rows become micro-batches. A batch size counts rows, so packing changes no loss or gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from transformers import PreTrainedConfig

from hfgpt2.data.corpus import RowSizes
from hfgpt2.data.order.blocks import Examples, MicroBatch
from hfgpt2.data.order.steps import IndexedData
from hfgpt2.data.store.row_tokens import MaskedRow, RowTokens
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.models.fast.choice import has_fast_path
from hfgpt2.settings.resolve import Settings

# Attention under a mask works on a whole line, which at this length costs less than padding.
_MASKED_LINE_TOKENS = 512
_FILLER = MaskedRow(np.zeros(2, np.int64), np.zeros(2, bool))


@dataclass(frozen=True)
class Layout:
    """How a micro-batch's rows are laid on the lines of its tensors."""

    packs: bool = True  # else each row has a line of its own, padded on the right
    line_tokens: int | None = None  # about so many on a line; None for all on one

    @classmethod
    def suiting(cls, settings: Settings, config: PreTrainedConfig) -> "Layout":
        kernels, is_gpu = settings.kernels, settings.device_type == "cuda"
        has_one_shape = kernels.torch_compile or (kernels.cuda_graphs and is_gpu)
        # Stock code may look across rows, and compiled code and graphs cannot change their shapes.
        if has_one_shape or not (has_fast_path(config) and kernels.fused_kernels):
            return cls(packs=False)
        has_flash = settings.precision == "bf16" and kernels.attention in ("flash", "flash_attn")
        takes_mask = kernels.attention == "eager" or (is_gpu and not has_flash)
        return cls(line_tokens=_MASKED_LINE_TOKENS if takes_mask else None)

    def largest(self, lengths: Sequence[int]) -> tuple[int, int]:
        """The most lines, and the longest, that rows no longer than these can take."""
        total, longest = sum(lengths), max(lengths)
        if not self.packs:
            return len(lengths), longest
        return self._line_count(lengths), min(total, (self.line_tokens or total) + longest)

    def sizes(self, records: np.ndarray) -> RowSizes:
        """Of the rows that have these records."""
        lengths, targets = (np.sort(records[key])[::-1] for key in ("length", "targets"))

        @cache
        def most_tokens(count: int) -> int:
            longest = lengths[:count].tolist()
            lines = self._lines(longest)
            return len(lines) * max(sum(longest[row] for row in line) for line in lines)

        mean = lengths.mean() if self.packs else lengths[0]
        return RowSizes(
            most_tokens,
            lambda count: int(targets[:count].sum()),
            float(mean),
            float(targets.mean()),
        )

    def collate(self, rows: Sequence[MaskedRow]) -> MicroBatch:
        rows = rows or [_FILLER]
        lines = [[rows[at] for at in line] for line in self._lines([len(row.ids) for row in rows])]
        width = max(sum(len(row.ids) for row in line) for line in lines)
        ids = np.zeros((len(lines), width), np.int64)
        labels, positions = np.full_like(ids, IGNORED), np.zeros_like(ids)
        for at, line in enumerate(lines):
            start = 0
            for row in line:
                span = at, slice(start, start := start + len(row.ids))
                ids[span], positions[span] = row.ids, np.arange(len(row.ids))
                labels[span] = np.where(row.is_target, ids[span], IGNORED)
            positions[at, start:] = np.arange(width - start)
        batch = {"input_ids": ids, "labels": labels}
        if self.packs:
            batch["position_ids"] = positions
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def flat_starts(self, lengths: Sequence[int]) -> list[int]:
        """Where rows of these lengths begin in their flattened batch."""
        lines, starts = self._lines(lengths), [0] * len(lengths)
        width = max(sum(lengths[row] for row in line) for line in lines)
        for at, line in enumerate(lines):
            start = at * width
            for row in line:
                starts[row], start = start, start + lengths[row]
        return starts

    def _line_count(self, lengths: Sequence[int]) -> int:
        return min(-(-sum(lengths) // self.line_tokens), len(lengths)) if self.line_tokens else 1

    def _lines(self, lengths: Sequence[int]) -> list[list[int]]:
        """Longest first, each row joins the shortest line, so that the lines come out even."""
        if not self.packs:
            return [[row] for row in range(len(lengths))]
        filled = [0] * self._line_count(lengths)
        lines: list[list[int]] = [[] for _ in filled]
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            at = filled.index(min(filled))
            lines[at].append(row)
            filled[at] += lengths[row]
        return lines


def count_tokens(batch: MicroBatch) -> int:
    """Without the padding, which begins after a line's last target."""
    is_target = batch["labels"] != IGNORED
    return int((is_target * torch.arange(1, is_target.shape[1] + 1)).amax(1).sum())


class AnswerRows(Examples[MaskedRow]):
    def __init__(self, rows: RowTokens, layout: Layout) -> None:
        self.rows, self.layout, self.count = rows, layout, len(rows)

    @classmethod
    def sizes(cls, records: np.ndarray, layout: Layout) -> RowSizes:
        return layout.sizes(records)

    def _read(self, index: int) -> MaskedRow:
        return self.rows[index]

    def collate(self, examples: Sequence[MaskedRow]) -> MicroBatch:
        return self.layout.collate(examples)


class AnswerData(IndexedData[MaskedRow]):
    def __init__(self, examples: AnswerRows) -> None:
        super().__init__(examples)
        self._lengths, self._layout = examples.rows.records["length"], examples.layout

    def largest_batch(self, micro_batch: int, block_size: int) -> tuple[int, int]:
        return self._layout.largest(np.sort(self._lengths)[-micro_batch:].tolist())
