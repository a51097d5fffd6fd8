"""CSV and TSV: the header, the delimiter and the quoting, as found in the file."""

import csv
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import TextIO

from hfgpt2.compat import error_messages
from hfgpt2.data.read.columns import (
    SAMPLE_ROWS,
    NoTextColumn,
    choose_column,
    is_blank,
    is_prose,
    listed,
    matching,
    refuse_other_text,
)
from hfgpt2.data.read.text_files import Tally, read_lines
from hfgpt2.errors import UserError
from hfgpt2.settings import limits
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

LOOKAHEAD_CHARACTERS = 1 << 22
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text
_LONGEST_HEADER = 1 << 16
_MOST_TITLES = 8
# Up to such a line, both readings give the same rows.
_OPENS_QUOTATION = re.compile(r'(^|\t) *"')
_NEEDLESSLY_QUOTED = re.compile(r'(^|\t)"[^",;\t]+"(\t|$)')

NumberedCells = tuple[int, list[str]]  # a row with its line


def read_csv(
    reopen: Callable[[], AbstractContextManager[TextIO]],
    name: str,
    wanted: str | None,
    tally: Tally,
    streamed: bool = False,
) -> Iterator[str]:
    delimiter, rows = csv_rows(
        reopen, name, lambda cells: bool(matching(cells, wanted)), tally, streamed
    )
    table = ((line, row) for line, row in rows if row)
    if not (header := next(table, (0, []))[1]):
        return
    sample = list(islice(table, SAMPLE_ROWS))
    cells = [[row[at] for _, row in sample] for at in range(len(header))]
    is_named = bool(matching(header, wanted))
    if not wanted and not is_named and not all(map(_is_column_name, header)):
        raise UserError(
            f"{name}: the first line, {delimiter.join(header)[:60]!r}, is no header. Add one that "
            "names a column text, or pick a column with --text_column."
        )
    with_prose = [at for at, own in enumerate(cells) if any(map(is_prose, own))]
    column = choose_column(name, header, with_prose, wanted, tally)
    unseen = [at for at, own in enumerate(cells) if not is_named and all(map(is_blank, own))]
    for line, row in chain(sample, table):
        if others := {header[at]: row[at] for at in unseen if row[at]}:
            refuse_other_text(f"{name}, line {line}", header[column], row[column], others)
        yield row[column]


def csv_rows(
    reopen: Callable[[], AbstractContextManager[TextIO]],
    name: str,
    is_header: Callable[[list[str]], bool],
    tally: Tally,
    streamed: bool = False,
) -> tuple[str, Iterator[NumberedCells]]:
    """The delimiter, and each row from the header on with its line. A blank line has no cells.
    If it is `streamed`, the file is never read far ahead."""
    csv.field_size_limit(limits.MOST_ROW_CHARACTERS)
    with reopen() as text:
        head = [line[:_LONGEST_HEADER] for line in islice(read_lines(text, name), SAMPLE_ROWS)]
    if not "".join(head).strip():
        return _NO_DELIMITER, iter(())
    above, delimiter = _find_header(head, is_header, name)
    if titles := sum(bool(line.strip(_DELIMITERS + ' "\n')) for line in head[:above]):
        tally.skipped["lines above the header"] += titles

    def lines() -> Iterator[str]:
        with reopen() as text:
            yield from islice(read_lines(text, name), above, None)

    is_named_tsv = bool(re.search(r"\.(tsv|txt)(\.\w+)?$", name, re.IGNORECASE))
    parser = _Parser(name, delimiter, delimiter + " " in head[above], above + 1)
    if delimiter == "\t" or (delimiter == _NO_DELIMITER and is_named_tsv):
        return delimiter, _tsv_rows(parser, lines, streamed)
    return delimiter, parser.rows(lines(), quoted=True)


def is_table(lines: Sequence[str], delimiter: str, *, ragged: bool = False) -> bool:
    """Whether these lines are a header of several cells, and rows that are as wide. If `ragged`,
    they may lack cells at their end, and a few may be footers."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    widths = [len(row) for row in reader if any(row)]
    if len(widths) > 2 and len(lines) >= SAMPLE_ROWS - _MOST_TITLES:
        widths.pop()  # the sample may end inside it
    if len(widths) < 2 or widths[0] < 2:
        return False
    if not ragged:
        return len(set(widths)) == 1
    return max(widths) == widths[0] and sum(width > 1 for width in widths) >= 0.75 * len(widths)


def _is_column_name(cell: str) -> bool:
    return not cell or bool(re.fullmatch(r"[^\W\d][\w.-]{0,39}", cell.strip()))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _widest(line: str) -> str:
    return max(_NO_DELIMITER + _DELIMITERS, key=lambda mark: len(_cells(line, mark)))


def _width(line: str, delimiter: str) -> int:
    return sum(map(bool, _cells(line, delimiter)))


def _find_header(
    head: list[str], is_header: Callable[[list[str]], bool], name: str
) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    below = _header_below_titles(head, ragged=False)
    if below and is_header(_cells(head[below[0]], below[1])):
        return below  # although the title may be a column's name too
    for index, line in enumerate(head):
        for delimiter in (_NO_DELIMITER, _widest(line), *_DELIMITERS):
            if is_header(_cells(line, delimiter)):
                # A line as wide as this one is no title: then the word is data.
                most = max(_width(line, delimiter) - 1, 1)
                if all(_width(title, delimiter) <= most for title in head[:index]):
                    return index, delimiter
        if line.count('"') % 2:  # what follows is inside a cell
            break
    index = next((i for i, line in enumerate(head) if line.strip(_DELIMITERS + " \n")), 0)
    if below := _header_below_titles(head, ragged=True):
        title = head[index].strip()
        raise NoTextColumn(
            f"{name}: line {below[0] + 1} may be a header below a title. Its columns are "
            f"{listed(_cells(head[below[0]], below[1]))}. Pick one with --text_column or, if each "
            f"whole line is a text, pick {title[:80]!r}.",
            title,
        )
    return index, _widest(head[index])


def _header_below_titles(head: list[str], *, ragged: bool) -> tuple[int, str] | None:
    """The first line of several cells, if lines of one cell stand above it, and a table below."""
    has_title = False
    for index, line in enumerate(head[: _MOST_TITLES + 1]):
        delimiter = _widest(line)
        width = _width(line, delimiter)
        # pandas leaves the name of its index empty.
        if width > 1 or (width and has_title and line.startswith(delimiter)):
            is_found = has_title and is_table(head[index:], delimiter, ragged=ragged)
            return (index, delimiter) if is_found else None
        if line.count('"') % 2:
            break
        has_title = has_title or bool(width and line.strip())
    return None


class _MisplacedQuotation(UserError):
    pass


class _Parser:
    """Gives rows that are all as wide as the header, blank lines apart."""

    def __init__(self, name: str, delimiter: str, skips_spaces: bool, line: int) -> None:
        self.name, self.line = name, line  # that of the next row
        self._delimiter, self._skips_spaces, self._width = delimiter, skips_spaces, 0

    def rows(self, lines: Iterator[str], *, quoted: bool) -> Iterator[NumberedCells]:
        reader = csv.reader(
            lines,
            delimiter=self._delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=self._skips_spaces,
            strict=True,
        )
        first = self.line
        try:
            for row in reader:
                width = self._width = self._width or len(row)
                if any(row[width:]):
                    raise csv.Error(f"{counted(len(row), 'cell')} under a header of {width}")
                yield self.line, row and row + [""] * (width - len(row))
                self.line = first + reader.line_num
        except csv.Error as error:
            place = f"{self.name}, line {self.line}"
            if error_messages.is_cell_too_long(error):
                raise limits.too_long(place) from error
            fix = 'Put such a cell in quotation marks, and write " inside it as "".'
            if error_messages.is_misplaced_quotation(error):
                cause = "a quotation mark is out of place"
                raise _MisplacedQuotation(f"{place}: {cause}. {fix}") from error
            raise UserError(f"{place}: {error}. {fix}") from error


def _tsv_rows(
    parser: _Parser, lines: Callable[[], Iterator[str]], streamed: bool
) -> Iterator[NumberedCells]:
    """Whether quotation marks are text is settled only once a cell begins with one: by the whole
    file or, in a stream, by the lines that follow."""
    rest, header_line = lines(), parser.line
    header = next(rest)
    ahead: list[str] = []

    def unquoted() -> Iterator[str]:
        for line in chain([header], rest):
            if '"' in line and _OPENS_QUOTATION.search(line):
                ahead.append(line)
                return
            yield line

    yield from parser.rows(unquoted(), quoted=False)
    if not ahead:
        return
    if not streamed:
        yield from parser.rows(chain(ahead, rest), quoted=_has_quoting(lines))
        return
    size = 0
    while size < LOOKAHEAD_CHARACTERS and (line := next(rest, "")):
        ahead.append(line)
        size += len(line)
    seen = ahead if parser.line == header_line else [header, *ahead]
    quoted = _has_quoting(lambda: iter(seen), is_whole=size < LOOKAHEAD_CHARACTERS)
    try:
        yield from parser.rows(chain(ahead, rest), quoted=quoted)
    except _MisplacedQuotation:
        logger.warning(
            "%s, line %d: a quotation mark is out of place, so from here on they are all text.",
            *(parser.name, parser.line),
        )
        yield from parser.rows(islice(lines(), parser.line - header_line, None), quoted=False)


def _has_quoting(lines: Callable[[], Iterator[str]], is_whole: bool = True) -> bool:
    """Spreadsheets quote the cells of a TSV, while in UER-py's files a quotation mark is text.
    `lines` begin with the header. Unless they are the whole file, they may end inside a cell."""
    try:
        for _ in csv.reader(lines(), delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        if is_whole or not error_messages.ends_inside_cell(error):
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
