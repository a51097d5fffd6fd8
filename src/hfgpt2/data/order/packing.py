"""Whole documents packed into blocks by best fit, longest first."""

from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hfgpt2.data.order.blocks import Block, Blocks, read_sequence
from hfgpt2.data.store.cache import DataCache, beside, digest, writing_whole
from hfgpt2.data.store.tokens import TokenFile, Tokens

_INT = np.dtype("<i8")


class Isolated(Blocks):
    """`runs` holds a start and a length for each document, block after block. `borders` holds
    the number of runs before each block and after the last, and then the tokens skipped."""

    isolated = True

    def __init__(
        self,
        tokens: Tokens,
        runs: TokenFile | np.ndarray,
        borders: TokenFile | np.ndarray,
        start_id: int | None = None,
    ) -> None:
        self._tokens, self._runs, self._borders, self._start_id = tokens, runs, borders, start_id
        self.count, self.longest = len(borders) - 2, len(tokens)
        self.skipped_tokens = int(borders[-1:][0])

    def _read(self, index: int) -> Block:
        first, last = self._borders[index : index + 2].tolist()
        runs = self._runs[2 * first : 2 * last].reshape(-1, 2).tolist()
        return [read_sequence(self._tokens, at, at + size, self._start_id) for at, size in runs]


def pack_in_memory(
    tokens: Tokens, block_size: int, end_id: int | None, start_id: int | None = None
) -> Isolated:
    runs, borders = BytesIO(), BytesIO()
    _write_plan(tokens, block_size, end_id, start_id, runs, borders)
    own_runs, own_borders = (np.frombuffer(part.getvalue(), _INT) for part in (runs, borders))
    return Isolated(tokens, own_runs, own_borders, start_id)


def pack_cached(
    tokens: Tokens,
    block_size: int,
    end_id: int | None,
    fingerprint: str,
    cache: DataCache,
    start_id: int | None = None,
) -> Isolated:
    marks = [end_id] if start_id is None else [end_id, start_id]
    with cache.entry(f"packing-{digest(fingerprint, block_size, *marks)}.runs") as runs:
        borders = beside(runs, ".borders")
        if not (cache.is_fresh(runs) and borders.exists()):
            with writing_whole(runs) as runs_file, writing_whole(borders) as borders_file:
                _write_plan(tokens, block_size, end_id, start_id, runs_file, borders_file)
    return Isolated(tokens, _mapped(runs), _mapped(borders), start_id)


def _mapped(path: Path) -> TokenFile:
    return TokenFile(path, _INT, 0, path.stat().st_size // _INT.itemsize)


def _write_plan(
    tokens: Tokens,
    block_size: int,
    end_id: int | None,
    start_id: int | None,
    runs: BinaryIO,
    borders: BinaryIO,
) -> None:
    """Some million tokens at a time, which wastes hardly more room and keeps memory flat."""
    runs_before, packed_tokens = 0, 0
    borders.write(np.zeros(1, _INT).tobytes())
    for some_borders in document_borders(tokens, end_id):
        starts, stops = some_borders[:-1], some_borders[1:]
        if start_id is not None and len(starts):
            # A document that lacks a start token gets room for one.
            lacks = (_first_tokens(tokens, starts) != start_id) & (stops - starts > 1)
            starts, packed_tokens = starts - lacks, packed_tokens - int(lacks.sum())
        starts, lengths = _split_long(starts, stops, block_size)
        block_of = best_fit(lengths, block_size)
        order = np.argsort(block_of, kind="stable")
        runs.write(np.stack([starts, lengths], 1)[order].astype(_INT).tobytes())
        borders.write((runs_before + np.bincount(block_of).cumsum()).astype(_INT).tobytes())
        runs_before += len(lengths)
        packed_tokens += int(lengths.sum())
    borders.write(np.array([len(tokens) - packed_tokens], _INT).tobytes())


def document_borders(tokens: Tokens, end_id: int | None) -> Iterator[np.ndarray]:
    """Rising offsets; each array starts where the one before ended."""
    last = 0
    for offset, ids in tokens.scan():
        is_end = ids == end_id if end_id is not None else np.zeros(len(ids), bool)
        if width := tokens.row_length:
            is_end[(-offset - 1) % width :: width] = True
        if offset + len(ids) == len(tokens):
            is_end[-1] = True
        borders = np.concatenate([[last], offset + 1 + np.flatnonzero(is_end)])
        last = int(borders[-1])
        yield borders


def _first_tokens(tokens: Tokens, starts: np.ndarray) -> np.ndarray:
    """The first document is read apart, since it may be of any length."""
    first, others = int(starts[0]), starts[1:]
    found = [tokens.read(first, first + 1)]
    if len(others):
        found.append(tokens.read(int(others[0]), int(others[-1]) + 1)[others - others[0]])
    return np.concatenate(found)


def _split_long(
    starts: np.ndarray, stops: np.ndarray, block_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of runs of 2 to `block_size` tokens."""
    sizes = stops - starts
    counts = np.where(sizes > 1, -(-sizes // block_size), 0)
    place = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(starts, counts) + place * block_size
    lengths = np.minimum(np.repeat(stops, counts) - starts, block_size)
    # One token left over has nothing to predict, so it takes another from the run before.
    lone = np.flatnonzero(lengths == 1)
    starts[lone] -= 1
    lengths[lone] += 1
    lengths[lone - 1] -= 1
    return starts, lengths


def best_fit(lengths: np.ndarray, block_size: int) -> np.ndarray:
    """The block of each run: longest first, each goes where it leaves the least room."""
    with_room: dict[int, list[int]] = {}
    rooms = 0  # bit n is set while some block has room for exactly n
    block_of = np.zeros(len(lengths), int)
    blocks = 0
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if enough := rooms >> length:
            room = length + (enough & -enough).bit_length() - 1
            block = with_room[room].pop()
            if not with_room[room]:
                rooms ^= 1 << room
        else:
            block, room, blocks = blocks, block_size, blocks + 1
        block_of[index] = block
        with_room.setdefault(room - length, []).append(block)
        rooms |= 1 << (room - length)
    # Blocks were opened longest first. Number them by their first run instead, so that the first
    # few are a fair sample.
    _, first_run = np.unique(block_of, return_index=True)
    return np.argsort(np.argsort(first_run))[block_of]
