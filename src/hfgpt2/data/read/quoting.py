"""Spreadsheets quote the cells of a TSV, while in UER-py's files a quotation mark is text."""

import csv
import re
from collections.abc import Callable, Iterator

from hfgpt2.data.read.columns import matching

# Up to such a line, both readings give the same rows.
OPENS_QUOTATION = re.compile(r'(^|\t) *"')
_NEEDLESSLY_QUOTED = re.compile(r'(^|\t)"[^",;\t]+"(\t|$)')


def has_quoting(lines: Callable[[], Iterator[str]], is_whole: bool = True) -> bool:
    """`lines` begin with the header. Unless they are the whole file, they may end inside a cell."""
    try:
        for _ in csv.reader(lines(), delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        if is_whole or "end of data" not in str(error):
            return False
    rest = lines()
    header = next(rest)
    is_uer, is_raw = bool(matching(header.split("\t"), "text_a")), False
    if '"' in header or not ("\t" in header or is_uer):
        return True
    for line in rest:
        if "\t" in header and line.strip() and line.count("\t") != header.count("\t"):
            return True  # some cell holds a tab or a line break
        # Each line is a whole row, so a quotation left open would swallow the next one.
        is_raw = is_raw or any(map(_is_left_open, line.split("\t")))
        is_raw = is_raw or (is_uer and bool(_NEEDLESSLY_QUOTED.search(line)))
    return not is_raw


def _is_left_open(cell: str) -> bool:
    return cell.startswith('"') and cell.count('"') % 2 == 1
