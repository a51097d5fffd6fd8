"""Sources become documents, and documents become pieces small enough to tokenize."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from hfgpt2.data.read.rows import TABLE_KINDS, open_table
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import (
    Fragment,
    Opener,
    Tally,
    read_fasta,
    read_text,
    reading_text,
)
from hfgpt2.data.store.encoder import Encoder, Piece
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings

PIECE_CHARACTERS = 1 << 17
_TRIES = 8
_LONGEST_OVERLAP = 8
_MARKER = re.compile(r"<\|[^\s|<>]{1,40}\|>")
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=[^\W\d_])(?=[^\w|])")  # never inside a marker


class Reader:
    def __init__(
        self, settings: DataSettings, end_of_text: str | None, tally: Tally | None = None
    ) -> None:
        self.settings = settings
        self.end_of_text = end_of_text
        self.tally = tally or Tally()
        self._file: Opener | None = None
        self._finished_bytes = 0

    @property
    def bytes_read(self) -> int:
        with suppress(ValueError):  # closed already
            return self._finished_bytes + (self._file.bytes_read if self._file else 0)
        return self._finished_bytes

    def has_rows(self, source: DataFile) -> bool:
        return self.settings.line_by_line if source.kind == "text" else source.kind != "fasta"

    def fragments(self, source: DataFile) -> Iterator[Fragment]:
        self._file = Opener(source, self.settings.encoding)
        with reading_text(source, self.settings.encoding):
            yield from self._read(self._file)
        self._file = None
        self._finished_bytes += source.size

    def _read(self, file: Opener) -> Iterator[Fragment]:
        source, settings = file.source, self.settings
        if source.kind in TABLE_KINDS:
            table = open_table(file, self.tally, streamed=settings.streaming)
            yield from ((text, True) for text in table.texts(settings.text_column))
            return
        with file.text() as text:
            if source.kind == "fasta":
                yield from read_fasta(text, source.name, self.require_end(source), self.tally)
            else:
                yield from read_text(text, source.name, settings)

    def require_end(self, source: DataFile) -> str:
        if self.end_of_text is None:
            raise UserError(
                f"{source.name}: its documents need an end-of-text token between them, and the "
                "tokenizer has none. Set eos_token in its tokenizer_config.json."
            )
        return self.end_of_text


def needs_end(following: DataFile | None) -> bool:
    """Whether a whole text takes an end-of-text token before this source. FASTA brings its own."""
    return following is not None and following.kind != "fasta"


def read_pieces(
    reader: Reader,
    source: DataFile,
    encoder: Encoder,
    *,
    more_follows: bool,
    size: int | None = None,
) -> Iterator[Piece]:
    """A row ends in one end-of-text token. A whole text does so only if other input follows."""
    size = size or PIECE_CHARACTERS
    tally, has_rows = reader.tally, reader.has_rows(source)
    end_of_text = reader.require_end(source) if has_rows or more_follows else None
    parts: list[str] = []
    length, overlap, limit, first = 0, "", size, True

    def piece(text: str, last: bool) -> Piece:
        if "<|" in text:
            tally.markers.update(m for m in _MARKER.findall(text) if m not in encoder.vocabulary)
        skip = len(encoder.reference(overlap)) if overlap else 0
        starts = first and not (encoder.begin_text and text.startswith(encoder.begin_text))
        return Piece(overlap + text, skip, starts, last and end_of_text is not None)

    for fragment, ends in reader.fragments(source):
        parts.append(fragment)
        length += len(fragment)
        if not ends and length < limit + 2 * encoder.reach:
            continue
        text, start = "".join(parts), 0
        if ends and end_of_text:
            text = _without_end(text, end_of_text)
        while len(text) - start >= limit + 2 * encoder.reach:
            cut = _find_cut(encoder, overlap, text[start : start + limit + 2 * encoder.reach])
            if cut is None:
                limit *= 2
                continue
            yield piece(text[start : start + cut[0]], last=False)
            start, overlap, limit, first = start + cut[0], cut[1], size, False
        text = text[start:]
        if not ends:
            parts, length = [text], len(text)
            continue
        if first and (not text or text.isspace()):
            tally.skipped["empty rows" if has_rows else "empty files"] += 1
        else:
            tally.documents += 1
            yield piece(text, last=True)
        parts, length, overlap, limit, first = [], 0, "", size, True


def _without_end(text: str, end_of_text: str) -> str:
    stop = len(text)
    while (at := text.rfind(end_of_text, 0, stop)) >= 0:
        if text[at + len(end_of_text) : stop].strip():
            break
        stop = at
    return text[:stop]


def encode_long(encoder: Encoder, text: str) -> np.ndarray:
    """As `encoder.reference`, which needs 200 times a text's size, but a piece at a time."""
    runs, start, overlap, limit = [], 0, "", PIECE_CHARACTERS

    def add(stop: int) -> None:
        skip = len(encoder.reference(overlap)) if overlap else 0
        runs.append(np.array(encoder.reference(overlap + text[start:stop])[skip:], np.int32))

    while len(text) - start >= limit + 2 * encoder.reach:
        if cut := _find_cut(encoder, overlap, text[start : start + limit + 2 * encoder.reach]):
            add(start + cut[0])
            start, overlap, limit = start + cut[0], cut[1], PIECE_CHARACTERS
        else:
            limit *= 2
    add(len(text))
    return np.concatenate(runs)


def _find_cut(encoder: Encoder, overlap: str, text: str) -> tuple[int, str] | None:
    """A place near the end where the tokenizer itself gives the same ids cut as whole, and the
    overlap that the next piece needs for that: some tokenizers treat a text's start specially."""
    reach = encoder.reach
    for cut, in_word in _candidates(encoder, overlap, text):
        if not in_word and encoder.always_parts(text[cut - 1 : cut + 1]):
            return cut, ""
        near, right = text[max(cut - reach, 0) : cut], text[cut : cut + reach]
        # Inside a word, such as a genome, the merges may depend on all that came before.
        left = overlap + text[:cut] if in_word else near
        encode = encoder.encode_text if in_word else encoder.reference
        before, whole = encode(left), encode(left + right)
        if whole[: len(before)] != before:
            continue
        for size in range(_LONGEST_OVERLAP + 1):
            lead = near[len(near) - size :]
            after = encoder.reference(lead + right)[len(encoder.reference(lead)) if lead else 0 :]
            if before + after == whole:
                return cut, lead
    return None


def _candidates(encoder: Encoder, overlap: str, text: str) -> Iterator[tuple[int, bool]]:
    """Places to cut, and whether each may be inside a word."""
    last = len(text) - encoder.reach
    word_ends = _WORD_END.finditer(text, max(last - 4 * encoder.reach, 1), last)
    yield from ((end.start(), False) for end in islice(word_ends, _TRIES))
    starts = (start - len(overlap) for start in reversed(encoder.token_starts(overlap + text)))
    yield from islice(((cut, True) for cut in starts if 0 < cut <= last), _TRIES)
