"""Rows of a chosen and a rejected answer, each as a `Dialogue` with those two answers in order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from os.path import commonprefix

from hfgpt2.data.conversations import (
    Dialogue,
    EmptyAnswer,
    RowShape,
    cell_of,
    find_shape,
    holds_messages,
    is_transcript_name,
    read_messages,
)
from hfgpt2.data.dialogue_rows import DialogueReader
from hfgpt2.data.read.columns import listed, matching
from hfgpt2.errors import UserError

SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class PairShape:
    prompt: RowShape | None  # None where each answer comes with its prompt

    def describe(self) -> str:
        return ", ".join(map(repr, [self.prompt.prompt, *SIDES] if self.prompt else SIDES))

    def read(self, row: Mapping[str, object], place: str, *, needs_answer: bool = True) -> Dialogue:
        cells = [cell_of(row, side) for side in SIDES]
        for side, cell in zip(SIDES, cells, strict=True):
            if cell is None or (isinstance(cell, str) and not cell.strip()) or cell == []:
                raise EmptyAnswer(f"{place}: {side!r} is empty. Write an answer, or drop the row.")
        chosen, rejected = cells
        if holds_messages(chosen) != holds_messages(rejected):
            raise UserError(
                f"{place}: one answer is text, and the other messages. Make both alike."
            )
        if not (self.prompt or holds_messages(chosen)):
            return _after_shared_beginning(chosen, rejected, place)
        first, second = (self._side(row, side, place) for side in SIDES)
        if first.prompt != second.prompt:
            raise UserError(
                f"{place}: 'chosen' and 'rejected' differ before their last answers, so they do "
                "not answer one prompt. Correct the row, or drop it."
            )
        return replace(first, answers=(*first.answers, *second.answers))

    def _side(self, row: Mapping[str, object], side: str, place: str) -> Dialogue:
        """Only the last answer is compared, so all before it is context."""
        if self.prompt and not self._repeats_prompt(row, side, place):
            shape = replace(self.prompt, answer=side)
        else:
            shape = RowShape(side, is_transcript=True)
            if len(read_messages(cell_of(row, side), place)) == 1:
                raise UserError(
                    f"{place}: {side!r} is one message, with no prompt before it. Add a column "
                    "'prompt', or name yours with --prompt_column."
                )
        dialogue = shape.read(row, place)
        if len(dialogue.answers) > 1:
            raise UserError(f"{place}: {side!r} is a list of texts. Give one answer, or messages.")
        if isinstance(dialogue.prompt, str):
            return dialogue
        context = tuple(turn._replace(learned=False) for turn in dialogue.prompt)
        return replace(dialogue, prompt=context)

    def _repeats_prompt(self, row: Mapping[str, object], side: str, place: str) -> bool:
        """Whether the answer is a whole transcript, of which the prompt's column is a copy."""
        assert self.prompt is not None
        if not holds_messages(cell := cell_of(row, side)):
            return False
        turns, prompt = read_messages(cell, place), cell_of(row, self.prompt.prompt)
        if not holds_messages(prompt):
            return any(turn.role == "user" for turn in turns)
        asked = read_messages(prompt, place)
        return len(turns) > 1 and (turns[0] == asked[0] or turns[-2] == asked[-1])


def _after_shared_beginning(chosen: object, rejected: object, place: str) -> Dialogue:
    """The prompt ends with a whole word, and leaves both answers something."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        raise UserError(f"{place}: 'chosen' and 'rejected' hold no text. Give text, or messages.")
    shared = commonprefix([chosen.rstrip(), rejected.rstrip()])  # noqa: RUF071
    last_space = next((at for at in reversed(range(len(shared))) if shared[at].isspace()), 0)
    end = len(shared[:last_space].rstrip())
    return Dialogue(chosen[:end], (chosen[end:], rejected[end:]), place)


def has_pairs(columns: list[str]) -> bool:
    return all(matching(columns, side) for side in SIDES)


class PairReader(DialogueReader):
    def knows(self, columns: Iterable[str]) -> bool:
        return has_pairs(list(columns))

    def _shape(self, names: list[str], place: str) -> PairShape:
        if not has_pairs(names):
            raise UserError(
                f"{place}: its columns are {listed(names)}, and --task dpo needs 'chosen' and "
                "'rejected'. Give the better and the worse answer those names."
            )
        # Beside a prompt, `messages` is only the chosen transcript once more.
        plain = [name for name in names if not is_transcript_name(name)]
        shapes = (
            find_shape(each, place, self.prompt_column, needs_answer=False)
            for each in ([names] if self.prompt_column else [plain, names])
        )
        return PairShape(next(filter(None, shapes), None))
