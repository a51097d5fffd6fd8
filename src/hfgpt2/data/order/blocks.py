"""Examples by index, and the plainest ones: blocks that are cut from a long run of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch

from hfgpt2.data.store.tokens import Tokens
from hfgpt2.kernels.loss import IGNORED

# The runs of ids in one sequence. Under isolated packing, each is a document.
Block = list[np.ndarray]
MicroBatch = dict[str, torch.Tensor]


E = TypeVar("E")


class Examples(ABC, Generic[E]):
    """What a task learns from or is scored on, by index. An example is a few arrays or numbers."""

    count: int
    longest: int | None = None  # a bound that the data sets, whatever the block size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> E:
        if not 0 <= index < self.count:
            raise IndexError(index)
        return self._read(index)

    @abstractmethod
    def _read(self, index: int) -> E: ...

    @abstractmethod
    def collate(self, examples: Sequence[E]) -> MicroBatch:
        """No examples give a filler with no targets, so that every rank takes part in a step."""

    def count_targets(self, batch: MicroBatch) -> int:
        """What the loss is a mean over."""
        return count_next_tokens(batch)

    def batch(self, indices: Sequence[int]) -> MicroBatch:
        return self.collate([self[index] for index in indices])

    def limit(self, count: int | None) -> None:
        self.count = min(self.count, count or self.count)


class Blocks(Examples[Block]):
    isolated = False
    skipped_tokens = 0  # those that could be no target and precede none

    def collate(self, examples: Sequence[Block]) -> MicroBatch:
        return collate(examples, self.isolated)


def count_next_tokens(batch: MicroBatch) -> int:
    """Nothing precedes a line's first label, so that one is no target."""
    return int(np.count_nonzero(batch["labels"].numpy()[:, 1:] != IGNORED))


def collate(blocks: Sequence[Block], isolated: bool) -> MicroBatch:
    """Padded to the longest."""
    length = max((sum(map(len, block)) for block in blocks), default=2)
    ids = np.zeros((max(len(blocks), 1), length), np.int64)
    labels = np.full_like(ids, IGNORED)
    positions = np.tile(np.arange(length, dtype=np.int64), (len(ids), 1))
    for row, block in enumerate(blocks):
        start = 0
        for run in block:
            stop = start + len(run)
            ids[row, start:stop] = labels[row, start:stop] = run
            if isolated:
                labels[row, start] = IGNORED
                positions[row, stop:] -= len(run)
            start = stop
    batch = {"input_ids": ids, "labels": labels} | ({"position_ids": positions} if isolated else {})
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def read_sequence(tokens: Tokens, start: int, stop: int, start_id: int | None) -> np.ndarray:
    """A start token takes the place of the first token, which is no target in any case."""
    if start_id is None:
        return tokens.read(start, stop)
    return np.concatenate([[start_id], tokens.read(start + 1, stop)])


class Concatenated(Blocks):
    """Consecutive blocks; the last is short."""

    def __init__(self, tokens: Tokens, block_size: int, start_id: int | None = None) -> None:
        self._tokens, self._size, self._start_id = tokens, block_size, start_id
        self.longest = len(tokens)
        self.count = -(-len(tokens) // block_size) if len(tokens) > 1 else 0
        self.skipped_tokens = 0 if self.count else len(tokens)

    def _read(self, index: int) -> Block:
        span = self._border(index), self._border(index + 1)
        return [read_sequence(self._tokens, *span, self._start_id)]

    def _border(self, index: int) -> int:
        # One token alone has nothing to predict, so such a last block takes another.
        border = index * self._size
        return border - 1 if border == len(self._tokens) - 1 else border


class RowBlocks(Blocks):
    """Blocks that stay inside their row."""

    def __init__(
        self, tokens: Tokens, row_length: int, block_size: int, start_id: int | None = None
    ) -> None:
        self._start_id = start_id
        self._tokens, self._row_length, self._size = tokens, row_length, block_size
        rows, self.longest = len(tokens) // row_length, row_length
        self._per_row = -(-(row_length - 1) // block_size)
        self.count = rows * self._per_row
        self.skipped_tokens = rows if row_length % block_size == 1 else 0

    def _read(self, index: int) -> Block:
        row, place = divmod(index, self._per_row)
        start = row * self._row_length + place * self._size
        stop = min(start + self._size, (row + 1) * self._row_length)
        return [read_sequence(self._tokens, start, stop, self._start_id)]
