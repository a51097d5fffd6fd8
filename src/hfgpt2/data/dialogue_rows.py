"""The dialogues of a table or JSON file, one for each row."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from hfgpt2.data.conversations import (
    Dialogue,
    EmptyAnswer,
    RowShape,
    find_shape,
    holds_messages,
    is_transcript_name,
    unknown_shape,
)
from hfgpt2.data.read.columns import matching
from hfgpt2.data.read.json_files import whole_characters
from hfgpt2.data.read.rows import TABLE_KINDS, Row, Wanted, read_rows
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.errors import UserError


class Shape(Protocol):
    def describe(self) -> str: ...

    def read(self, row: Mapping[str, object], place: str, *, needs_answer: bool) -> Dialogue: ...


@dataclass(frozen=True)
class DialogueReader:
    encoding: str
    prompt_column: str | None = None
    completion_column: str | None = None
    needs_answer: bool = True  # without, a row may be a prompt alone, also in a `text` column

    def first_row(self, source: DataFile) -> Row | None:
        """What is no table has none, and its own reader reports faults."""
        if source.kind in TABLE_KINDS:
            with suppress(UserError):
                return next(self._rows(source, Tally(), streamed=True), None)
        return None

    def holds_dialogue(self, row: Row) -> bool:
        """A column named `conversation` may also hold plain text."""
        texts = (name for name in row.cells if is_transcript_name(name))
        plain = {name for name in texts if not holds_messages(row.cells[name])}
        return self.knows(name for name in row.cells if name not in plain)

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
        tally = Tally()
        yield from self._dialogues(source, tally, streamed=False)
        tally.report(source.name)

    def answered(self, source: DataFile, tally: Tally, *, streamed: bool) -> Iterator[Dialogue]:
        """Rows with an empty answer are left out, and counted in `tally`."""
        return (row for row in self._dialogues(source, tally, streamed=streamed) if row.answers)

    def _dialogues(self, source: DataFile, tally: Tally, *, streamed: bool) -> Iterator[Dialogue]:
        shapes, empty = dict[tuple[str, ...], Shape](), ""
        for row in self._rows(source, tally, streamed=streamed):
            if (names := tuple(row.cells)) not in shapes:  # JSON rows need not have the same keys
                if not (shape := self._shape(list(names), row.place)):
                    raise unknown_shape(names, row.place)
                tally.shapes[shape.describe()] += 1
                shapes[names] = shape
            try:
                dialogue = shapes[names].read(row.cells, row.place, needs_answer=self.needs_answer)
            except EmptyAnswer as error:
                dialogue = Dialogue("", (), row.place)
                empty = empty or f"rows with no answer (the first: {error.cause})"
                tally.skipped[empty] += 1
            if dialogue.unanswered:
                tally.skipped["turns after a conversation's last answer"] += dialogue.unanswered
            prompt = dialogue.prompt
            texts = [prompt] if isinstance(prompt, str) else [turn.content for turn in prompt]
            whole_characters("".join([*texts, *dialogue.answers]), row.place)
            yield dialogue

    def _shape(self, names: list[str], place: str) -> Shape | None:
        shape = find_shape(
            names, place, self.prompt_column, self.completion_column, needs_answer=self.needs_answer
        )
        if self.needs_answer:
            return shape
        if not shape and (texts := matching(names, "text")):
            return RowShape(names[texts[0]])
        return shape

    def _rows(self, source: DataFile, tally: Tally, *, streamed: bool) -> Iterator[Row]:
        wanted = Wanted(self.knows, is_row=self._is_one_row)
        for row in read_rows(source, wanted, self.encoding, tally, streamed=streamed):
            is_bare_list = len(row.cells) == 1 and isinstance(cell := row.cells.get("text"), list)
            yield (
                Row({"messages": cell}, row.place) if is_bare_list and holds_messages(cell) else row
            )

    def _is_one_row(self, value: object) -> bool:
        """Rather than {"text": [...]}, or a table by columns, as pandas writes it."""
        if not isinstance(value, dict) or all(isinstance(cell, dict) for cell in value.values()):
            return False
        return self.knows(name for name in value if name != "text")
