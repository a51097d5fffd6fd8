"""Rows that a program holds, stored as JSON Lines so that the one reader of files reads them."""

import datetime
import decimal
import io
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from hfgpt2.data.store.cache import DataCache, file_digest, writing_whole
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings

logger = logging.getLogger(__name__)

_Cells: TypeAlias = Mapping[str, object]
# A datasets.Dataset iterates over dicts, and a bare conversation is a list of them.
PythonRows: TypeAlias = Iterable[str | _Cells | Sequence[_Cells]] | pd.DataFrame

_LONGEST_STEM = 40
_WRITTEN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)


def check_rows(name: str, rows: object) -> None:
    """Python would iterate over some of these, and give characters, keys or a random order."""
    if isinstance(rows, str | bytes | os.PathLike):
        flag = name.replace("_data", "_file")
        fix = f"Give a path as {flag}, or put a text in a list"
    elif isinstance(rows, Mapping):
        fix = "Pick one split, as in data['train'], or make a DataFrame of these columns"
    elif isinstance(rows, Set):
        fix = "Its order changes from run to run, so sort it"
    elif not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        fix = "Give strings, dicts, a DataFrame or a datasets.Dataset"
    else:
        return
    raise UserError(f"{name}: expected rows, got a {type(rows).__name__}. {fix}.")


def stored_rows(
    name: str, rows: PythonRows, settings: DataSettings, cache: DataCache, source: str = ""
) -> Path:
    """The file is named after its content, and its `source` in a mixture. Line N holds row N."""
    stem = re.sub(r"\W+", "_", source)[:_LONGEST_STEM] or name
    name = f"{name}[{source!r}]" if source else name
    if settings.input_format not in ("auto", "json"):
        raise UserError(
            f"--input_format {settings.input_format}: {name} holds rows, and needs no format. "
            "Leave the flag out, or set it to auto."
        )
    with tempfile.TemporaryFile(dir=cache.folder) as draft:
        text = io.TextIOWrapper(draft, settings.encoding, newline="\n")  # as it will be read
        text.writelines(_lines(name, rows, settings.text_column or "text"))
        text.detach()
        draft.seek(0)
        with cache.entry(f"{stem}.{file_digest(draft)}.jsonl") as path:
            if not path.exists():
                draft.seek(0)
                with writing_whole(path) as file:
                    shutil.copyfileobj(draft, file)
    return path


def _lines(name: str, rows: PythonRows, text_column: str) -> Iterator[str]:
    number = 0
    for number, row in enumerate(_records(name, rows), 1):
        if number == 1 and isinstance(row, str) and os.path.isfile(row):  # noqa: PTH113
            flag = name.partition("[")[0].replace("_data", "_file")
            logger.warning("%s: %r is taken as text. To read that file, use %s.", name, row, flag)
        try:
            yield json.dumps(_as_object(row, text_column), default=_as_json) + "\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{name}, row {number}: {error}.") from None
    if not number:
        raise UserError(f"{name}: it has no rows. If it is a generator, it may be used up.")


def _records(name: str, rows: PythonRows) -> Iterable[object]:
    if not isinstance(rows, pd.DataFrame):
        return rows
    if rows.columns.has_duplicates:
        repeated = rows.columns[rows.columns.duplicated()][0]
        raise UserError(f"{name}: several columns are named {repeated!r}. Rename or drop one.")
    columns = list(map(str, rows.columns))
    cells = rows.itertuples(index=False, name=None)
    return (dict(zip(columns, map(_none_if_missing, row), strict=True)) for row in cells)


def _as_object(row: object, text_column: str) -> object:
    row = _none_if_missing(row)
    if isinstance(row, str | None):
        return {text_column: row}
    if isinstance(row, Mapping):
        return row
    if isinstance(row, list | tuple) and all(isinstance(turn, Mapping) for turn in row):
        return {"messages": row}
    raise TypeError(
        f"expected a string, a dict or a list of messages, got a {type(row).__name__}. Name the "
        "columns, as in {'text': ..., 'label': ...}"
    )


def _none_if_missing(cell: object) -> object:
    return None if pd.api.types.is_scalar(cell) and pd.isna(cell) else cell


def _as_json(cell: object) -> object:
    if _none_if_missing(cell) is None:
        return None
    if isinstance(cell, Mapping):
        return dict(cell)
    if isinstance(cell, _WRITTEN_AS_TEXT):
        return str(cell)
    if hasattr(cell, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return cell.tolist()
    raise TypeError(f"it holds a {type(cell).__name__}. Make that text, or remove its column")
