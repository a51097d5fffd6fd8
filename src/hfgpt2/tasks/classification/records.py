"""The rows of a file to classify: a text, perhaps a second one, perhaps a label."""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from hfgpt2.data.read.json_files import whole_characters
from hfgpt2.data.read.rows import Row, Wanted, open_table
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.tables import is_table
from hfgpt2.data.read.text_files import Opener, Tally, read_lines, reading_text
from hfgpt2.errors import UserError
from hfgpt2.settings.limits import check_row_size

logger = logging.getLogger(__name__)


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
    sources: Sequence[DataFile], columns: Columns, encoding: str, *, labelled: bool
) -> list[Record]:
    """Without `labelled`, labels are not read and an empty row is a row like any other."""
    records: list[Record] = []
    for source in sources:
        tally = Tally()
        with reading_text(source, encoding):
            header, rows = _header_and_rows(Opener(source, encoding), columns, tally, labelled)
        found = list(_records(source, header, rows, columns, tally, labelled)) if rows else []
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


def _header_and_rows(
    file: Opener, columns: Columns, tally: Tally, labelled: bool
) -> tuple[list[str], list[Row]]:
    name, kind = file.source.name, file.source.kind
    if kind == "text" and not labelled:
        with file.text() as text:
            lines = [line for line in read_lines(text, name) if line]
        if lines and not _has_header(lines[:SAMPLE_ROWS], columns):
            column = columns.text or "text"
            numbered = enumerate(lines, 1)
            return [column], [Row({column: line}, f"{name}, line {at}") for at, line in numbered]
    table = open_table(file, tally)
    rows = list(table.rows(Wanted(columns.is_header, columns.text)))
    header = table.header or list(dict.fromkeys(key for row in rows for key in row.cells))
    if kind not in ("csv", "text"):
        for path in filter(None, (columns.text, columns.pair, columns.label)):
            _add_path(header, rows, path, is_label=path == columns.label)
    return header, rows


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


def _add_path(header: list[str], rows: list[Row], path: str, *, is_label: bool) -> None:
    """As a column of its own, if it leads into an object or a list."""
    named = matching(header, path)
    steps = [header[named[0]]] if named else steps_of(path)
    if named and not any(isinstance(row.cells.get(steps[0]), list) for row in rows):
        return
    found = [values_at(row.cells, steps) for row in rows]
    if not any(found):
        return
    at = named[0] if named else len(header)
    header[at : at + 1] = [path]
    for row, values in zip(rows, found, strict=True):
        if not is_label:
            values = [joined_text(values, path, row.place)]
        row.cells[path] = values[0] if len(values) == 1 else values or None


def _records(
    source: DataFile,
    header: list[str],
    rows: list[Row],
    columns: Columns,
    tally: Tally,
    labelled: bool,
) -> Iterator[Record]:
    chosen = _choose_columns(source, header, rows, columns, tally, labelled)
    text, pair, label = (None if at is None else header[at] for at in chosen)
    # In a table of one column, a blank line is how an empty text is written.
    skips_blank_lines = source.kind in ("csv", "text") and len(header) > 1
    for row in rows:
        cells, place = row
        if row.is_empty and (labelled or (skips_blank_lines and not cells)):
            tally.skipped["empty rows" if labelled else "blank lines"] += 1
            continue
        yield Record(
            _cell(cells.get(text or ""), place),
            None if pair is None else _cell(cells.get(pair), place),
            None if label is None else _cell(cells.get(label), place),
            place,
        )


def _choose_columns(
    source: DataFile,
    header: list[str],
    rows: list[Row],
    columns: Columns,
    tally: Tally,
    labelled: bool,
) -> tuple[int, int | None, int | None]:
    names, first_rows = listed(header), [row.cells for row in rows[:SAMPLE_ROWS]]

    def only(found: list[int], name: str, flag: str, needed: bool) -> int | None:
        if len(found) == 1 or not (found or needed):
            return found[0] if found else None
        cause = "several columns are" if found else "no column is"
        error = Unlabelled if flag == "--label_column" and not found else UserError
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
        others = set(header) - {header[at] for at in (*labels, *pairs)}
        sample = [_among(others, cells) for cells in first_rows] if may_guess else []
        text = _sole_text(source.name, header, sample, tally)
        unseen = others - {key for cells in sample for key in cells if not is_blank(cells[key])}
        for count, (cells, _) in enumerate((row for row in rows if row.cells and unseen), 1):
            place, own = f"{source.name}, row {count}", cells.get(header[text])
            refuse_other_text(place, header[text], own, _among(unseen, cells))
    if text == label or (columns.pair and pair in (text, label)):
        raise UserError(f"{source.name}: two flags name the same column. Its columns are {names}.")
    return text, None if pair == text else pair, label


def _among(columns: set[str], cells: dict[str, object]) -> dict[str, object]:
    return {key: cell for key, cell in cells.items() if key in columns}


def _sole_text(name: str, header: list[str], sample: list[dict[str, object]], tally: Tally) -> int:
    has_prose = {key for cells in sample for key in cells if is_prose(cells[key])}
    with_prose = [at for at, key in enumerate(header) if key in has_prose]
    return choose_column(name, header, with_prose, None, tally, nested_paths(sample))


def _cell(value: object, place: str) -> str:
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
