"""The one reader of rows, from every format that has them: CSV, TSV, JSON, Parquet and Arrow.

Training, evaluation, prediction and prompts all come through here. A `Table` gives either whole
rows, for a caller that picks its own columns, or the text of one column.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from hfgpt2.data.read.arrow_files import ArrowFile, read_arrow
from hfgpt2.data.read.columns import SAMPLE_ROWS, is_blank
from hfgpt2.data.read.json_files import json_rows, read_json
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.tables import csv_rows, read_csv
from hfgpt2.data.read.text_files import Opener, Tally, reading_text
from hfgpt2.errors import UserError

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    cells: dict[str, object]  # by column; a blank line has none
    place: str  # the file and the line, for messages

    @property
    def is_empty(self) -> bool:
        return all(map(is_blank, self.cells.values()))


class Wanted(NamedTuple):
    """What a caller looks for, which settles what a file leaves open."""

    # Whether these are the names of its columns. That finds a header below a title.
    is_header: Callable[[Sequence[str]], bool]
    # The column or path with the text, which also names a JSON value that is no object.
    text_column: str | None = None
    # Whether a file's only JSON value is one row, and not an object around all the rows.
    is_row: Callable[[object], bool] = lambda _: False


@dataclass
class Table(ABC):
    file: Opener
    tally: Tally
    streamed: bool = False  # then it is never read far ahead
    # Once a row has been read: the header, with any repeats. JSON has none.
    header: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.file.source.name

    @abstractmethod
    def rows(self, wanted: Wanted) -> Iterator[Row]: ...

    @abstractmethod
    def texts(self, column: str | None) -> Iterator[str]:
        """From that column or path, else from the one that plainly holds the text."""


class _Csv(Table):
    def rows(self, wanted: Wanted) -> Iterator[Row]:
        delimiter, rows = csv_rows(
            self.file.text, self.name, wanted.is_header, self.tally, self.streamed
        )
        _, self.header = next(rows, (0, []))
        has_repeats = len(set(self.header)) < len(self.header)
        spanning = []
        for line, row in rows:
            if delimiter != "," and any("\n" in cell for cell in row):
                spanning.append(line)
            pairs = list(zip(self.header, row, strict=False))
            if has_repeats:  # an empty cell must not hide a full one of the same name
                pairs.sort(key=lambda pair: bool(pair[1]))
            yield Row(dict(pairs), f"{self.name}, line {line}")
        if spanning:
            logger.warning(
                "%s: rows whose quoted text spans several lines: %s, the first at line %d.",
                *(self.name, f"{len(spanning):,}", spanning[0]),
            )

    def texts(self, column: str | None) -> Iterator[str]:
        return read_csv(self.file.text, self.name, column, self.tally, self.streamed)


class _Json(Table):
    def rows(self, wanted: Wanted) -> Iterator[Row]:
        with self.file.text() as text:
            values = json_rows(text, self.name, wanted.text_column, wanted.is_row)
            first = list(islice(values, SAMPLE_ROWS))
            shares_lines = len({line for line, _ in first}) < len(first)  # as in an array
            for count, (line, value) in enumerate(chain(first, values), 1):
                cells = value if isinstance(value, dict) else {wanted.text_column or "text": value}
                place = f"row {count}" if shares_lines else f"line {line}"
                yield Row(cells, f"{self.name}, {place}")

    def texts(self, column: str | None) -> Iterator[str]:
        with self.file.text() as text:
            yield from read_json(text, self.name, column, self.tally)


class _Arrow(Table):
    def rows(self, wanted: Wanted) -> Iterator[Row]:
        with self.file.binary() as raw:
            file = ArrowFile(raw, self.file.source.kind)
            self.header = file.schema.names
            for count, row in enumerate(file.rows(), 1):
                yield Row(dict(zip(self.header, row, strict=True)), f"{self.name}, row {count}")

    def texts(self, column: str | None) -> Iterator[str]:
        with self.file.binary() as raw:
            yield from read_arrow(raw, self.file.source, column, self.tally)


TABLE_KINDS: dict[str, type[Table]] = {
    "csv": _Csv,
    "json": _Json,
    "parquet": _Arrow,
    "arrow": _Arrow,
}


def open_table(file: Opener, tally: Tally, *, streamed: bool = False) -> Table:
    """A text file counts as a CSV here, since UER-py's tables often end in .txt."""
    kind = "csv" if file.source.kind == "text" else file.source.kind
    if kind not in TABLE_KINDS:
        raise UserError(f"{file.source.name}: this is no table. Give a TSV, CSV or JSONL file.")
    return TABLE_KINDS[kind](file, tally, streamed)


def read_rows(
    source: DataFile, wanted: Wanted, encoding: str, tally: Tally, *, streamed: bool = False
) -> Iterator[Row]:
    """One at a time, without the empty ones, which are counted."""
    with reading_text(source, encoding):
        for row in open_table(Opener(source, encoding), tally, streamed=streamed).rows(wanted):
            if row.is_empty:
                tally.skipped["empty rows"] += 1
            else:
                yield row
