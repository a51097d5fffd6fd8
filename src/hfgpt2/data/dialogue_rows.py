"""The dialogues of a table or JSON file, one for each row."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from hfgpt2.data.conversations import Dialogue, EmptyAnswer, RowShape, find_shape, unknown_shape
from hfgpt2.data.read.columns import matching
from hfgpt2.data.read.json_files import whole_characters
from hfgpt2.data.read.rows import TABLE_KINDS, Row, Wanted, read_rows
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DialogueReader:
    encoding: str
    prompt_column: str | None = None
    completion_column: str | None = None
    needs_answer: bool = True  # without, a row may be a prompt alone, also in a `text` column

    def columns(self, source: DataFile) -> list[str]:
        """Those of the first row. What is no table has none, and its own reader reports faults."""
        if source.kind in TABLE_KINDS:
            with suppress(UserError):
                for row in self._rows(source, Tally()):
                    return list(row.cells)
        return []

    def knows(self, columns: Iterable[str]) -> bool:
        """Whether these hold a prompt, even if `read` will need a flag to tell the rest."""
        names = list(columns)
        if self.prompt_column:
            return bool(matching(names, self.prompt_column))
        try:
            return self._shape(names, "") is not None
        except UserError:
            return find_shape(names, "", needs_answer=False) is not None

    def read(self, source: DataFile) -> Iterator[Dialogue]:
        """A row with an empty answer is given with none, and named in a note at the end."""
        tally, shapes = Tally(), dict[tuple[str, ...], RowShape]()
        empty, first_empty = 0, ""
        for row in self._rows(source, tally):
            if (names := tuple(row.cells)) not in shapes:  # JSON rows need not have the same keys
                if not (shape := self._shape(list(names), row.place)):
                    raise unknown_shape(names, row.place)
                if not shapes:
                    logger.info("%s: reading %s.", source.name, shape.describe())
                shapes[names] = shape
            try:
                dialogue = shapes[names].read(row.cells, row.place, needs_answer=self.needs_answer)
            except EmptyAnswer as error:
                dialogue = Dialogue("", (), row.place)
                empty, first_empty = empty + 1, first_empty or str(error)
            prompt = dialogue.prompt
            texts = [prompt] if isinstance(prompt, str) else [turn.content for turn in prompt]
            whole_characters("".join([*texts, *dialogue.answers]), row.place)
            yield dialogue
        tally.report(source.name)
        if empty:
            logger.warning("rows skipped for an empty answer: %s. %s", f"{empty:,}", first_empty)

    def _shape(self, names: list[str], place: str) -> RowShape | None:
        shape = find_shape(
            names, place, self.prompt_column, self.completion_column, needs_answer=self.needs_answer
        )
        if self.needs_answer:
            return shape
        if not shape and (texts := matching(names, "text")):
            return RowShape(names[texts[0]])
        return shape

    def _rows(self, source: DataFile, tally: Tally) -> Iterator[Row]:
        return read_rows(source, Wanted(self.knows, is_row=self._is_one_row), self.encoding, tally)

    def _is_one_row(self, value: object) -> bool:
        """Rather than {"text": [...]}, or a table by columns, as pandas writes it."""
        if not isinstance(value, dict) or all(isinstance(cell, dict) for cell in value.values()):
            return False
        return self.knows(name for name in value if name != "text")
