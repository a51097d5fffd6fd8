"""Rows of text to score one by one. They are read in place, and keep their numbers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hfgpt2.data.inspection import inspect_sources
from hfgpt2.data.order.windows import SHOWN_CHARACTERS, Document, Window
from hfgpt2.data.read.documents import Reader, encode_long
from hfgpt2.data.read.long_texts import clipped
from hfgpt2.data.read.sources import TOKEN_KINDS, DataFile
from hfgpt2.data.splits import names_of, no_text, report_findings
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


class ScoredRow(NamedTuple):
    number: int  # over all the files
    place: str  # for messages
    text: str


class ScoredRows:
    def __init__(
        self, sources: Sequence[DataFile], settings: DataSettings, encoder: Encoder
    ) -> None:
        self._sources, self._settings, self._encoder = sources, settings, encoder
        self._reader = Reader(settings, encoder.end_text)
        self.exist = bool(sources) and all(
            source.kind not in TOKEN_KINDS and self._reader.has_rows(source) for source in sources
        )

    def __iter__(self) -> Iterator[ScoredRow]:
        self._reader = Reader(self._settings, self._encoder.end_text)
        number = 0
        for source in self._sources:
            before = number
            for text in self._texts(source):
                number += 1
                yield ScoredRow(number, f"{source.name}, row {number - before}", text)

    def _texts(self, source: DataFile) -> Iterator[str]:
        """A row that the reader skips, for it has no such column, is an empty one here."""
        skipped, parts = self._reader.tally.skipped, []
        given = _rows_skipped(skipped)
        for part, ends in self._reader.fragments(source):
            parts.append(part)
            if ends:
                missing = _rows_skipped(skipped)
                yield from [""] * (missing - given)
                yield text if (text := "".join(parts)).strip() else ""
                given, parts = missing, []
        yield from [""] * (_rows_skipped(skipped) - given)

    def count(self) -> int:
        """Read them all once, so that a broken row shows before the long work."""
        inspect_sources(self._sources, self._settings, self._encoder, may_download=True)
        count = empty = 0
        for row in self:
            count, empty = row.number, empty + (not row.text)
        if count == empty:
            raise no_text(self._sources)
        report_findings(names_of(self._sources), self._reader.tally)
        logger.info("Validation data: %s.", counted(count, "row"))
        if empty:
            logger.warning("rows that are empty, and get no score: %s.", f"{empty:,}")
        return count

    def documents(self) -> Iterator[Document]:
        return documents_of(self, self._encoder)


def documents_of(rows: Iterable[ScoredRow], encoder: Encoder) -> Iterator[Document]:
    for number, _, text in rows:
        yield Document(number, text[:SHOWN_CHARACTERS], Tokens([encode_long(encoder, text)]))


def _rows_skipped(skipped: dict[str, int]) -> int:
    return sum(count for what, count in skipped.items() if what.startswith("rows"))


def last_word_windows(
    rows: ScoredRows, encoder: Encoder, size: int
) -> tuple[int, Iterator[Window]]:
    """The count of rows, all checked, and a window for each."""
    return rows.count(), last_words_of(rows, encoder, size)


def last_words_of(rows: Iterable[ScoredRow], encoder: Encoder, size: int) -> Iterator[Window]:
    """This goes through the rows twice, and the first time at once."""
    if long := sum(len(_last_word(row, encoder, size).ids) > size for row in rows):
        logger.warning("rows of which only the last %d tokens are seen: %s.", size, f"{long:,}")
    windows = (_last_word(row, encoder, size) for row in rows)
    return (
        Window(w.ids[-size:], w.context - max(len(w.ids) - size, 0), w.item, w.text)
        for w in windows
    )


def _last_word(row: ScoredRow, encoder: Encoder, size: int) -> Window:
    """Split and tokenized as lm-evaluation-harness does, whose figures are the published ones."""
    if not row.text:
        return Window(np.zeros(1, np.int64), 1, row.number)
    text = clipped(row.text.rstrip(), size, encoder.reference, end=True)
    context = encoder.reference(text.rpartition(" ")[0].rstrip())
    word = encoder.reference(text)[len(context) :]
    if not context or not word:
        raise UserError(
            f"{row.place}: --last_word needs some text, a space and a word, and this is "
            f"{text[:SHOWN_CHARACTERS]!r}. Mend or remove that row."
        )
    if len(word) >= size:
        raise UserError(
            f"{row.place}: its last word has {len(word)} tokens, too many for a window of {size}. "
            "Remove that row, or raise --block_size."
        )
    ids = np.array(encoder.begin_ids + context + word, np.int64)
    return Window(ids, len(ids) - len(word), row.number, row.text.rstrip()[:SHOWN_CHARACTERS])
