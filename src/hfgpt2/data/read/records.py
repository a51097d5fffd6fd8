"""The rows of a file to classify: a text, perhaps a second one, perhaps a label."""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from hfgpt2.data.read.arrow_files import ArrowTable
from hfgpt2.data.read.columns import (
    SAMPLE_ROWS,
    choose_column,
    is_blank,
    is_prose,
    joined_text,
    listed,
    matching,
    nested_paths,
    refuse_other_text,
    steps_of,
    values_at,
)
from hfgpt2.data.read.json_files import json_rows, whole_characters
from hfgpt2.data.read.sources import Source
from hfgpt2.data.read.tables import csv_rows, is_table
from hfgpt2.data.read.text_files import Tally, decoded, read_lines, reading_text
from hfgpt2.errors import UserError
from hfgpt2.settings.limits import check_row_size

logger = logging.getLogger(__name__)

_MOST_LATER_KEYS = 100

# The header, and each row's number and cells. A blank line has none.
Table = tuple[list[str], list[tuple[int, list[Any]]]]


@dataclass(frozen=True)
class Columns:
    """The names that flags give. None stands for the usual ones."""

    text: str | None = None
    pair: str | None = None
    label: str | None = None

    def texts(self, header: Sequence[str]) -> list[int]:
        if self.text:
            return matching(header, self.text)
        return matching(header, "text") or matching(header, "text_a")

    def labels(self, header: Sequence[str]) -> list[int]:
        if self.label:
            return matching(header, self.label)
        return matching(header, "label") or matching(header, "labels")

    def is_header(self, cells: Sequence[str]) -> bool:
        return bool(self.texts(cells) or self.labels(cells))


class Record(NamedTuple):
    text: str
    pair: str | None
    label: str | None
    place: str  # the file and the line, for messages


class Unlabelled(UserError):
    """The file has no column of labels."""


def read_records(
    sources: Sequence[Source], columns: Columns, encoding: str, *, labelled: bool
) -> list[Record]:
    """Without `labelled`, labels are not read and an empty row is a row like any other."""
    records: list[Record] = []
    for source in sources:
        tally = Tally()
        with reading_text(source, encoding):
            table = _read_table(source, columns, encoding, tally, labelled)
        found = list(_records(source, table, columns, tally, labelled)) if table[1] else []
        if not found:
            raise UserError(f"{source.name}: it has no rows. Name a file with a header and rows.")
        if records and (found[0].pair is None) != (records[0].pair is None):
            raise UserError(
                f"{source.name} and {sources[0].name}: only one of them holds pairs of texts. "
                "Give files with the same columns."
            )
        if labelled and not any(record.text for record in found):
            raise UserError(
                f"{source.name}: every row's text is empty. Pick another column with --text_column."
            )
        tally.report(source.name)
        if empty := sum(not (record.text or record.pair) for record in found):
            logger.warning("%s: rows with no text, which are kept: %s.", source.name, f"{empty:,}")
        records += found
    return records


def _read_table(
    source: Source, columns: Columns, encoding: str, tally: Tally, labelled: bool
) -> Table:
    @contextmanager
    def reopen() -> Iterator[TextIO]:
        with source.open() as raw, decoded(raw, source, encoding) as text:
            yield text

    if source.kind in ("parquet", "arrow"):
        return _with_paths(_arrow_table(source), columns, source.name)
    if source.kind == "json":
        with reopen() as text:
            table = _json_table(json_rows(text, source.name, columns.text), columns)
        return _with_paths(table, columns, source.name)
    if source.kind not in ("csv", "text"):
        raise UserError(f"{source.name}: this is no table. Give a TSV, CSV or JSONL file.")
    if source.kind == "text" and not labelled:
        with reopen() as text:
            lines = [line for line in read_lines(text, source.name) if line]
        if lines and not _has_header(lines[:SAMPLE_ROWS], columns):
            return [columns.text or "text"], [(at, [line]) for at, line in enumerate(lines, 1)]
    delimiter, rows = csv_rows(reopen, source.name, columns.is_header, tally)
    _, header = next(rows, (0, []))
    body = list(rows)
    if delimiter != "," and (long := [at for at, row in body if "\n" in "".join(row)]):
        logger.warning(
            "%s: rows whose quoted text spans several lines: %s, the first at line %d.",
            *(source.name, f"{len(long):,}", long[0]),
        )
    return header, body


def _has_header(lines: list[str], columns: Columns) -> bool:
    """In a text file. A sentence may have the word "text" between commas too."""
    first = next((line for line in lines if line.strip()), "").strip()
    cells = first.split("\t")
    if columns.texts(cells) or (len(cells) > 1 and columns.labels(cells)):
        return True
    for at, line in enumerate(lines):
        is_first = line.strip() == first
        for mark in "\t,;" if is_first else "\t":
            is_bare = is_first and not re.search(rf"{mark}\s", first)
            if columns.texts(line.split(mark)) and (is_bare or is_table(lines[at:], mark)):
                return True
    return False


def _json_table(rows: Iterator[tuple[int, Any]], columns: Columns) -> Table:
    objects = [
        (line, row if isinstance(row, dict) else {columns.text or "text": row})
        for line, row in rows
    ]
    # Every row may have keys of its own, too many to give each a column.
    first = dict.fromkeys(key for _, row in objects[:SAMPLE_ROWS] for key in row)
    later = list(dict.fromkeys(key for _, row in objects for key in row if key not in first))
    wanted = columns.texts(later) + columns.labels(later)
    wanted += matching(later, columns.pair or "text_b")
    for path in filter(None, (columns.text, columns.pair, columns.label)):
        wanted += matching(later, path.partition(".")[0])
    header = list(dict.fromkeys([*first, *(later[at] for at in wanted), *later[:_MOST_LATER_KEYS]]))
    return header, [(line, [row.get(key) for key in header]) for line, row in objects]


def _arrow_table(source: Source) -> Table:
    with source.open() as raw:
        table = ArrowTable(raw, source.kind)
        return table.schema.names, list(enumerate(map(list, table.rows()), 1))


def _with_paths(table: Table, columns: Columns, name: str) -> Table:
    """With a column for each flag that leads into an object or a list."""
    header, rows = table
    for path in filter(None, (columns.text, columns.pair, columns.label)):
        named = matching(header, path)
        steps = [header[named[0]]] if named else steps_of(path)
        if named and not any(isinstance(row[named[0]], list) for _, row in rows):
            continue
        found = [values_at(dict(zip(header, row, strict=True)), steps) for _, row in rows]
        if not any(found):
            continue
        at = named[0] if named else len(header)
        header[at : at + 1] = [path]
        for count, ((_, row), values) in enumerate(zip(rows, found, strict=True), 1):
            if path != columns.label:
                values = [joined_text(values, path, f"{name}, row {count}")]
            row[at : at + 1] = values if len(values) == 1 else [values or None]
    return header, rows


def _records(
    source: Source, table: Table, columns: Columns, tally: Tally, labelled: bool
) -> Iterator[Record]:
    header, rows = table
    text, pair, label = _choose_columns(source, table, columns, tally, labelled)
    unit = "row" if source.kind in ("parquet", "arrow") else "line"
    shares_lines = len({number for number, _ in rows}) < len(rows)  # as in a JSON array
    for count, (number, row) in enumerate(rows, 1):
        place = f"{source.name}, row {count}" if shares_lines else f"{source.name}, {unit} {number}"
        is_empty = all(cell is None or not str(cell).strip() for cell in row)
        # In a table of one column, a blank line is how an empty text is written.
        if is_empty and (labelled or (not row and len(header) > 1)):
            tally.skipped["empty rows" if labelled else "blank lines"] += 1
            continue
        cells = row or [""]
        yield Record(
            _cell(cells[text], place),
            None if pair is None else _cell(cells[pair], place),
            None if label is None else _cell(cells[label], place),
            place,
        )


def _choose_columns(
    source: Source, table: Table, columns: Columns, tally: Tally, labelled: bool
) -> tuple[int, int | None, int | None]:
    header, rows = table
    names = listed(header)

    def only(found: list[int], name: str, flag: str, needed: bool) -> int | None:
        if len(found) == 1 or not (found or needed):
            return found[0] if found else None
        cause = "several columns are" if found else "no column is"
        error = Unlabelled if flag == "--label_column" and not found else UserError
        first_rows = (dict(zip(header, row, strict=False)) for _, row in rows[:SAMPLE_ROWS])
        paths = listed(nested_paths(first_rows))
        raise error(
            f"{source.name}: {cause} named {name!r}. Its columns are {names}"
            f"{paths and f', with nested text at {paths}'}. Pick one with {flag}, or add a header."
        )

    labels, pairs = columns.labels(header), matching(header, columns.pair or "text_b")
    label = only(labels, columns.label or "label", "--label_column", True) if labelled else None
    pair = only(pairs, columns.pair or "text_b", "--text_pair_column", bool(columns.pair))
    text = only(columns.texts(header), columns.text or "text", "--text_column", bool(columns.text))
    if text is None:
        # Were the first line a text, taking it for a header would shift every prediction.
        may_guess = source.kind not in ("csv", "text") or labels or "sentence" in header
        sample = [row for _, row in islice(rows, SAMPLE_ROWS) if row] if may_guess else []
        others = [at for at in range(len(header)) if at not in chain(labels, pairs)]
        with_prose = [at for at in others if any(is_prose(row[at]) for row in sample)]
        nested = nested_paths({header[at]: row[at] for at in others} for row in sample)
        text = choose_column(source.name, header, with_prose, None, tally, nested)
        unseen = [at for at in others if all(is_blank(row[at]) for row in sample)]
        for count, row in enumerate((row for _, row in rows if row and unseen), 1):
            cells = {header[at]: row[at] for at in unseen}
            refuse_other_text(f"{source.name}, row {count}", header[text], row[text], cells)
    if text == label or (columns.pair and pair in (text, label)):
        raise UserError(f"{source.name}: two flags name the same column. Its columns are {names}.")
    return text, None if pair == text else pair, label


def _cell(value: Any, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise UserError(
            f"{place}: found {str(value)[:40]!r} in place of a text or a label. Give one value."
        )
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    check_row_size(len(value), place)
    return whole_characters(value, place).strip()
