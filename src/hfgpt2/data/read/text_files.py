"""Text and FASTA files, read in fragments of bounded size."""

import codecs
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import BinaryIO, TextIO

from hfgpt2.data.read.sources import DataFile, decompressed
from hfgpt2.errors import UserError
from hfgpt2.settings import limits
from hfgpt2.settings.data import DataSettings

logger = logging.getLogger(__name__)

READ_CHARACTERS = 1 << 16
FASTA_WIDTH = 60
_FASTA_COMMENTS = (";", "#")
# Besides letters: a stop, the marks of a gap or an unknown, and those between a complex's chains.
_NO_RESIDUE = re.compile(r"[^A-Za-z*.~?:/\s-]")

# With this as `errors`, a byte that cannot be decoded becomes a lone surrogate, in any encoding.
MARK_BAD_BYTES = "hfgpt2.mark"
_BAD_BYTE = re.compile("[\udc00-\udcff]")
_SHOWN_BEFORE = 20

# Some text, and whether its document ends with it.
Fragment = tuple[str, bool]


@dataclass
class Tally:
    """What reading found, for the report."""

    documents: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    markers: Counter[str] = field(default_factory=Counter)  # those that the tokenizer lacks
    columns: Counter[str] = field(default_factory=Counter)  # those chosen without being named
    shapes: Counter[str] = field(default_factory=Counter)  # the columns of prompts and answers

    def report(self, name: str) -> None:
        for shape in self.shapes:
            logger.info("%s: reading %s.", name, shape)
        for column in self.columns:
            logger.info("%s: reading the column %r. --text_column picks another.", name, column)
        for what, count in self.skipped.items():
            logger.warning("%s: skipped %s: %s.", name, what, f"{count:,}")


def decoded(raw: BinaryIO, source: DataFile, encoding: str, errors: str = "strict") -> TextIO:
    return io.TextIOWrapper(decompressed(raw, source.compression), encoding, errors)


class Opener:
    """Opens a file, as often as its format needs, and knows how far it has been read."""

    def __init__(self, source: DataFile, encoding: str) -> None:
        self.source, self.encoding = source, encoding
        self._raw: BinaryIO | None = None

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw else 0

    @contextmanager
    def binary(self) -> Iterator[BinaryIO]:
        with self.source.open() as raw:
            outer, self._raw = self._raw, raw  # a TSV is read ahead while it is open
            try:
                yield raw
            finally:
                self._raw = outer

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        with self.binary() as raw, decoded(raw, self.source, self.encoding) as text:
            yield text


@contextmanager
def reading_text(source: DataFile, encoding: str) -> Iterator[None]:
    """Gives a failure to read or decode this source its message."""
    with source.reading():
        try:
            yield
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError) and source.kind not in ("parquet", "arrow"):
                _find_bad_byte(source, encoding)
            raise not_text(source.name, encoding, getattr(error, "reason", error)) from error


def not_text(place: str, encoding: str, cause: object) -> UserError:
    return UserError(
        f"{place}: it is not {encoding} text ({cause}). Name its encoding with --encoding, such "
        "as cp1252, gb18030 or utf-16."
    )


def refuse_bad_byte(text: str, name: str, first_line: int, encoding: str) -> None:
    """For text that was decoded with MARK_BAD_BYTES."""
    if bad := _BAD_BYTE.search(text):
        *lines, before = text[: bad.start()].split("\n")
        where = f"after {before[-_SHOWN_BEFORE:]!r}" if before else "at the line's start"
        cause = f"byte {ord(bad[0]) - 0xDC00:#04x} {where}"
        raise not_text(f"{name}, line {first_line + len(lines)}", encoding, cause)


def _find_bad_byte(source: DataFile, encoding: str) -> None:
    """By reading again, since the decoder's error counts from the start of its buffer."""
    line, before = 1, ""
    with (
        suppress(UnicodeError),
        source.open() as raw,
        decoded(raw, source, encoding, MARK_BAD_BYTES) as text,
    ):
        while part := text.read(READ_CHARACTERS):
            refuse_bad_byte(before + part, source.name, line, encoding)
            line += part.count("\n")
            before = (before + part).rpartition("\n")[2][-_SHOWN_BEFORE:]


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error(MARK_BAD_BYTES, _mark)


def read_parts(text: TextIO, name: str, *, lines: bool, limit: int = -1) -> Iterator[str]:
    """Lines, or runs of characters, of at most `limit` and without a byte-order mark."""
    read = text.readline if lines else text.read
    part = read(limit)
    if part.count("\0") > len(part) / 4:
        raise UserError(
            f"{name}: this is binary data or UTF-16. For the latter, add --encoding utf-16-le."
        )
    yield part.removeprefix("\ufeff")
    while part := read(limit):
        yield part


def read_lines(text: TextIO, name: str) -> Iterator[str]:
    """Whole lines, up to the limit of a row."""
    most = limits.MOST_ROW_CHARACTERS
    first = next(read_parts(text, name, lines=True, limit=most + 2))
    rest = iter(partial(text.readline, most + 2), "") if first else ()
    for number, line in enumerate(chain([first], rest), 1):
        if len(line) > most and len(line.removesuffix("\n")) > most:
            raise limits.too_long(f"{name}, line {number}")
        yield line


def read_text(text: TextIO, name: str, settings: DataSettings) -> Iterator[Fragment]:
    by_line = settings.line_by_line
    in_document = False
    for part in read_parts(text, name, lines=by_line, limit=READ_CHARACTERS):
        ends = by_line and part.endswith("\n")
        in_document = not ends
        yield part.replace("\n", "") if ends or not settings.keep_linebreaks else part, ends
    if in_document:
        yield "", True


def read_fasta(text: TextIO, name: str, marker: str, tally: Tally) -> Iterator[Fragment]:
    """ProtGPT2's format: the marker in place of each header, and 60 residues a line."""
    headers = records = 0
    waiting = ""  # the marker, until its record proves to have residues
    residues = ""
    for number, line in enumerate(read_lines(text, name), 1):
        line = line.removeprefix("\ufeff").strip()  # joined files keep their byte-order marks
        if line.startswith(">"):
            if residues:
                yield residues + "\n", False
            headers, waiting, residues = headers + 1, marker + "\n", ""
        elif line and not line.startswith(_FASTA_COMMENTS):
            if not headers:
                raise UserError(
                    f"{name}, line {number}: FASTA starts with a > header. If this is in "
                    "ProtGPT2's format already, add --input_format text."
                )
            if stray := _NO_RESIDUE.search(line):
                fix = "Start the header on a new line" if stray[0] == ">" else "Remove it"
                raise UserError(f"{name}, line {number}: {stray[0]!r} is no residue. {fix}.")
            if waiting:
                yield waiting, False
                records, waiting = records + 1, ""
            residues += "".join(line.split()).upper()
            whole = len(residues) - len(residues) % FASTA_WIDTH
            for start in range(0, whole, FASTA_WIDTH):
                yield residues[start : start + FASTA_WIDTH] + "\n", False
            residues = residues[whole:]
    yield residues and residues + "\n", True
    tally.documents += max(records - 1, 0)  # the file itself counts as one
    tally.skipped += Counter({"records without a sequence": headers - records})


def fasta_ids(source: DataFile, encoding: str) -> Iterator[str]:
    """The first word of the header of each record that `read_fasta` keeps."""
    waiting = None
    with reading_text(source, encoding), Opener(source, encoding).text() as text:
        for line in read_lines(text, source.name):
            line = line.removeprefix("\ufeff").strip()
            if line.startswith(">"):
                waiting = "".join(line[1:].split()[:1])
            elif waiting is not None and line and not line.startswith(_FASTA_COMMENTS):
                yield waiting
                waiting = None
