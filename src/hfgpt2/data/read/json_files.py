"""JSON and JSON Lines, a value at a time, so that a large array needs little memory.

`json` parses each value. ijson gives no line numbers, refuses NaN, and changes numbers and broken
characters, all of which the messages and the labels depend on.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from hfgpt2.compat.error_messages import ends_inside_string
from hfgpt2.data.read.columns import (
    SAMPLE_ROWS,
    choose_column,
    is_blank,
    is_prose,
    joined_text,
    matching,
    nested_paths,
    no_text_at,
    refuse_other_text,
    steps_of,
    values_at,
)
from hfgpt2.data.read.text_files import READ_CHARACTERS, Tally, read_parts
from hfgpt2.errors import UserError
from hfgpt2.settings import limits

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_OPENS_LIST = re.compile(r'(?<!\\)"\s*:\s*\[')
_ARRAY_A_LINE = re.compile(r"\[.*\][ \t]*\n\s*\[")  # as in chats that are bare lists of messages
_ROWS_IN_A_WRAPPER = 4  # an object around all the rows may be as large as so many of the largest
_DECODER = json.JSONDecoder(
    parse_int=str,  # numbers stay as they were typed
    parse_float=str,
    parse_constant=lambda word: None if word == "NaN" else word,  # Python's missing value
)


def read_json(text: TextIO, name: str, wanted: str | None, tally: Tally) -> Iterator[str]:
    values = (row for _, row in json_rows(text, name, wanted))
    sample = list(islice(values, SAMPLE_ROWS))
    objects = [row for row in sample if isinstance(row, dict)]
    keys = list(dict.fromkeys(key for row in objects for key in row))
    column, filled = wanted or "text", None
    steps = steps_of(column)
    is_path = bool(wanted and not matching(keys, wanted) and values_at(objects, steps))
    if objects and not is_path:
        with_prose = [i for i, key in enumerate(keys) if any(is_prose(o.get(key)) for o in objects)]
        is_named = bool(matching(keys, wanted))
        nested = [] if is_named else nested_paths(objects)
        column = keys[choose_column(name, keys, with_prose, wanted, tally, nested)]
        if not is_named:
            filled = {key for row in objects for key in row if not is_blank(row[key])}
    for number, cell in enumerate(chain(sample, values), 1):
        place = f"{name}, row {number}"
        if isinstance(cell, dict):
            if filled and (others := {key: cell[key] for key in cell if key not in filled}):
                refuse_other_text(place, column, _loosely(cell, column), others)
            found = values_at(cell, steps) if is_path else _cell_in(cell, column)
            if not found:
                tally.skipped[f"rows with no {column!r}"] += 1
                continue
            cell = joined_text(values_at(found, []), column, place) if wanted else found[0]
        elif isinstance(cell, list):  # a chat may be a bare list of messages
            messages = [item for item in cell if isinstance(item, dict)]
            if not (
                wanted and (found := values_at(messages if steps == ["text"] else cell, steps))
            ):
                raise no_text_at(cell, "", place)
            cell = joined_text(found, column, place)
        if not isinstance(cell, str | None):
            raise no_text_at(cell, column, place)
        yield whole_characters(cell or "", place)


def json_rows(
    text: TextIO, name: str, wanted: str | None, is_row: Callable[[object], bool] = lambda _: False
) -> Iterator[tuple[int, Any]]:
    """Each row with the line on which it, or the object that wraps it, begins. `is_row` tells a
    file's only row from such an object."""
    values = _values(text, name)
    first = list(islice(values, 2))
    may_wrap = len(first) == 1 and not is_row(first[0][1])
    if may_wrap and (inner := _wrapped_rows(first[0][1], wanted, name)):
        return ((first[0][0], row) for row in inner)
    return chain(first, values)


def whole_characters(cell: str, place: str) -> str:
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place}: {error.object[error.start]!a} is half a character. Remove it."
        ) from error
    return cell


def _cell_in(row: dict[str, object], column: str) -> list[object]:
    """The one cell of that name, or none."""
    if column in row:
        return [row[column]]
    return [list(row.values())[at] for at in matching(list(row), column)[:1]]


def _loosely(row: dict[str, object], column: str) -> object:
    return next(iter(_cell_in(row, column)), None)


def _is_numbered(cell: object) -> bool:
    return isinstance(cell, dict) and bool(cell) and all(map(str.isdecimal, cell))


def _wrapped_rows(value: object, wanted: str | None, name: str) -> list[object] | None:
    """The rows in {"data": [...]} or {"text": [...]}, or numbered, as pandas writes them."""
    if not isinstance(value, dict):
        return None
    if _is_numbered(value):
        return list(value.values())
    if value and all(map(_is_numbered, value.values())):
        numbers = dict.fromkeys(number for column in value.values() for number in column)
        return [{key: column.get(number) for key, column in value.items()} for number in numbers]
    if (cell := _loosely(value, wanted or "text")) is not None:
        return cell if isinstance(cell, list) else None
    lists = {key: cell for key, cell in value.items() if isinstance(cell, list) and cell}
    if wanted and values_at(value, steps := steps_of(wanted)):  # a path from the very top
        found = matching(list(lists), steps[0])
        is_one_row = ".jsonl" in name.lower() or any(s.lstrip("-").isdigit() for s in steps[1:2])
        if not found or is_one_row:
            return None
        key, rows = list(lists.items())[found[0]]
        return [{key: row} for row in rows]
    if len(lists) != 1:
        return None
    (rows,) = lists.values()
    if not isinstance(rows[0], dict):
        return None
    if wanted or matching(list(rows[0]), None):
        return rows
    # The list may be a detail of one row, whose text stands beside it.
    beside = {key: cell for key, cell in value.items() if key not in lists}
    inside = sum(len(json.dumps(row)) for row in rows[:SAMPLE_ROWS])
    return rows if len(json.dumps(beside)) < inside else None


def _values(text: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """The file's values or, if it is one array, the elements, each with its line."""
    parts = read_parts(text, name, lines=False, limit=READ_CHARACTERS)
    buffer, at, lines_before = "", 0, 0
    line, counted = 1, 0  # the line of one place in the buffer
    started = in_array = False

    def place() -> str:
        return f"{name}, line {line + buffer.count(chr(10), counted, at)}"

    def most() -> int:
        may_wrap = not started and _OPENS_LIST.search(buffer, at, at + READ_CHARACTERS)
        return limits.MOST_ROW_CHARACTERS * (_ROWS_IN_A_WRAPPER if may_wrap else 1)

    def check_size(characters: int) -> None:
        if characters > most():
            raise limits.too_long(place())

    def read_more() -> bool:
        nonlocal buffer, at, lines_before, line, counted
        # Doubling keeps the time linear in the size of one huge value.
        held = len(buffer) - at
        check_size(held)
        more = "".join(islice(parts, 4 + min(held, most() - held) // READ_CHARACTERS))
        if more:
            lines_before += buffer.count("\n", 0, at)
            buffer, at = buffer[at:] + more, 0
            line, counted = lines_before + 1, 0
        return bool(more)

    while True:
        at = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        if at == len(buffer):
            if read_more():
                continue
            if in_array:
                raise UserError(f"{name}: the JSON array is cut off. Copy the file again.")
            return
        started = started or bool(_ARRAY_A_LINE.match(buffer, at))
        if buffer[at] == ("]" if in_array else "[") and (in_array or not started):
            at, in_array, started = at + 1, not in_array, True
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except RecursionError:
            raise limits.too_deep(place()) from None
        except json.JSONDecodeError as error:
            at_the_end = ends_inside_string(error) or error.pos > len(buffer) - 16
            if at_the_end and read_more():
                continue
            raise UserError(
                f"{name}, line {lines_before + error.lineno}: broken JSON "
                f"({error.msg.removesuffix(' at')}). Mend or remove that row."
            ) from error
        line, counted = line + buffer.count("\n", counted, at), at
        if end - at > limits.MOST_LEVELS:
            check_size(end - at)
            if buffer.count("[", at, end) + buffer.count("{", at, end) > limits.MOST_LEVELS:
                limits.check_nesting(value, place())
        at, started = end, True
        yield line, value
