"""Ids on disk or in memory, seen as one long sequence."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from hfgpt2.errors import RunError, UserError

SCAN_TOKENS = 1 << 23
CHECK_WHOLE_UP_TO_TOKENS = 1 << 27
_SAMPLES, SAMPLE_TOKENS = 256, 1 << 14


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int


def stamp_of(path: Path) -> Stamp:
    stat = path.stat()
    return Stamp(stat.st_ino, stat.st_size, stat.st_mtime_ns)


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    header_bytes: int
    count: int
    fingerprint: str = ""
    row_length: int | None = None
    vocab_size: int | None = None  # if set, every read is checked against it
    # Those under which the file had this fingerprint. With none, the file is not watched.
    stamps: set[Stamp] = field(default_factory=set, compare=False)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> np.ndarray:
        try:
            return self._read(span)
        finally:
            self._require_unchanged()  # which explains a failure to read it, too

    def _require_unchanged(self) -> None:
        if not self.stamps:
            return
        with suppress(OSError, RunError):
            if (stamp := stamp_of(self.path)) in self.stamps:
                return
            if stamp.size == min(self.stamps).size and self.content_digest() == self.fingerprint:
                self.stamps.add(stamp)  # it was only touched, or copied over
                return
        raise RunError(
            f"{self.path}: it was replaced, moved or cut while in use. Put it back as it was, and "
            "run the same command again."
        )

    def content_digest(self) -> str:
        """A large file is sampled, so that it starts as soon as a small one."""
        size, starts = SCAN_TOKENS, list(range(0, self.count, SCAN_TOKENS))
        if self.count > CHECK_WHOLE_UP_TO_TOKENS:
            size = SAMPLE_TOKENS
            starts = [max(self.count - size, 0) * i // (_SAMPLES - 1) for i in range(_SAMPLES)]
        hasher = xxhash.xxh3_128(f"{self.count} {self.row_length}".encode())
        for start in starts:
            hasher.update(self._read(slice(start, start + size)).data)
        return hasher.hexdigest()

    def _read(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.count)
        offset = self.header_bytes + start * self.dtype.itemsize
        try:
            # Mapped for this read alone: a lasting map would grow the process to the file's size.
            ids = np.array(np.memmap(str(self.path), self.dtype, "r", offset, (stop - start,)))
        except (OSError, ValueError) as error:
            raise RunError(
                f"{self.path}: it was moved or cut while in use ({error}). Put it back and run "
                "the same command again."
            ) from error
        if self.vocab_size is not None and (ids.max() >= self.vocab_size or ids.min() < 0):
            at = int(np.argmax((ids >= self.vocab_size) | (ids < 0)))
            raise UserError(
                f"{self.path}: token {start + at:,} has the id {ids[at]}, beyond the vocabulary of "
                f"{self.vocab_size:,}. Use the model and tokenizer that the file was made for."
            )
        return ids


class Tokens:
    """A stretch of several parts laid end to end. With a `row_length`, it is made of rows that
    have nothing to do with each other."""

    def __init__(
        self,
        parts: Sequence[TokenFile | np.ndarray],
        row_length: int | None = None,
        span: range | None = None,
    ) -> None:
        self.parts = parts
        self.row_length = row_length
        self._starts = list(accumulate(map(len, parts), initial=0))
        self.span = range(self._starts[-1]) if span is None else span

    def __len__(self) -> int:
        return len(self.span)

    def stretch(self, start: int, stop: int | None = None) -> "Tokens":
        return Tokens(self.parts, self.row_length, self.span[start:stop])

    def read(self, start: int, stop: int) -> np.ndarray:
        span = self.span[start:stop]
        found, at = [], span.start
        while at < span.stop:
            index = bisect_right(self._starts, at) - 1
            first = self._starts[index]
            found.append(self.parts[index][at - first : span.stop - first])
            at += len(found[-1])
        return found[0] if len(found) == 1 else np.concatenate(found or [np.zeros(0, int)])

    def scan(self) -> Iterator[tuple[int, np.ndarray]]:
        """All the ids, some megabytes at a time, each with its offset."""
        for start in range(0, len(self), SCAN_TOKENS):
            yield start, self.read(start, start + SCAN_TOKENS)
