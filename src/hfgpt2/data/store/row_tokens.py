"""Ids with a loss mask and row borders.

NAME holds the ids end to end, like any token file. NAME.mask has a byte for each, 1 where the id is
a target, and NAME.rows a record for each row."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from hfgpt2.data.store.cache import beside, digest, writing_whole
from hfgpt2.data.store.tokens import TokenFile, Tokens, stamp_of
from hfgpt2.errors import UserError

COMPANIONS = MASK, ROWS = (".mask", ".rows")
RECORD = np.dtype([("length", "<i4"), ("targets", "<i4"), ("group", "<i8"), ("cut", "u1")])


class MaskedRow(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray  # whether each id is predicted from those before it
    group: int = 0  # rows of one group are held out together
    cut: int = 0  # the task's code for what a row lost by being too long
    number: int = 0  # its place among the rows that it was read from

    @property
    def record(self) -> tuple[int, int, int, int]:
        return len(self.ids), int(self.is_target.sum()), self.group, self.cut


@dataclass(frozen=True)
class RowTokens:
    ids: Tokens
    mask: Tokens
    records: np.ndarray
    starts: np.ndarray
    content: str = ""  # a digest of the files

    @classmethod
    def of(cls, rows: Sequence[MaskedRow]) -> "RowTokens":
        """In memory."""
        ids, mask = Tokens([row.ids for row in rows]), Tokens([row.is_target for row in rows])
        records = np.array([row.record for row in rows], RECORD)
        return cls(ids, mask, records, _starts(records))

    @classmethod
    def beside(cls, files: Sequence[TokenFile]) -> "RowTokens":
        """The rows of these files of ids, one file after another."""
        masks, tables = zip(*map(_companions, files), strict=True)
        records = np.concatenate(tables)
        content = digest([part.fingerprint for part in (*files, *masks)])
        return cls(Tokens(files), Tokens(masks), records, _starts(records), content)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> MaskedRow:
        length, _, group, cut = self.records[index].tolist()
        span = (start := int(self.starts[index])), start + length
        is_target = self.mask.read(*span).astype(bool)
        return MaskedRow(self.ids.read(*span), is_target, group, cut, index)

    def select(self, which: np.ndarray | slice) -> "RowTokens":
        return replace(self, records=self.records[which], starts=self.starts[which])

    @property
    def fingerprint(self) -> str:
        chosen = self.starts.tobytes() + self.records.tobytes()
        return digest(self.content, xxhash.xxh3_128_hexdigest(chosen))


def write_rows(path: Path, rows: Iterable[MaskedRow], dtype: np.dtype) -> None:
    """Hold the path's lock, and write what vouches for the three files afterwards."""
    with ExitStack() as stack:
        ids, mask, records = (
            stack.enter_context(writing_whole(beside(path, ending))) for ending in ("", *COMPANIONS)
        )
        for row in rows:
            ids.write(row.ids.astype(dtype, copy=False).tobytes())
            mask.write(row.is_target.tobytes())
            records.write(np.array(row.record, RECORD).tobytes())


def is_whole(path: Path, tokens: int, rows: int, dtype: np.dtype) -> bool:
    sizes = {"": tokens * dtype.itemsize, MASK: tokens, ROWS: rows * RECORD.itemsize}
    files = {beside(path, ending): size for ending, size in sizes.items()}
    return all(file.exists() and file.stat().st_size == size for file, size in files.items())


def _companions(file: TokenFile) -> tuple[TokenFile, np.ndarray]:
    path, table = beside(file.path, MASK), beside(file.path, ROWS)
    records = np.fromfile(table, RECORD) if table.exists() else np.zeros(0, RECORD)
    is_covered = records["length"].sum(dtype=np.int64) == file.count
    if not (is_covered and is_whole(file.path, file.count, len(records), file.dtype)):
        raise UserError(
            f"{file.path}: {path.name} or {table.name} beside it is missing or cut off. Copy them "
            "too, or run hfgpt2 prepare again."
        )
    mask = TokenFile(path, np.dtype("u1"), 0, file.count)
    return replace(mask, fingerprint=mask.content_digest(), stamps={stamp_of(path)}), records


def _starts(records: np.ndarray) -> np.ndarray:
    return records["length"].cumsum(dtype=np.int64) - records["length"]
