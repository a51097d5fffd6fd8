"""Rows of prompts and answers, in the shapes that users bring, as one typed `Dialogue`.

`find_shape` recognizes the shape from a row's columns, and `RowShape.read` reads each row."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from hfgpt2.data.read.columns import listed, matching
from hfgpt2.errors import UserError

Role = Literal["system", "user", "assistant"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
}
_TRANSCRIPTS = ("messages", "conversations", "conversation")
# Each prompt column, with the answer columns that usually go with it.
_PROMPTS = {
    "instruction": ("output", "response"),
    "prompt": ("completion",),
    "question": ("answer",),
}
_REFERENCES = ("references", "answers")
_ANSWERS = ("completion", "output", "response", "answer", *_REFERENCES)
_UNSUPPORTED_KEYS = ("tool_calls", "function_call", "reasoning_content")
_NO_WEIGHT = (0, "0", "0.0")  # the JSON reader keeps numbers as they were typed
_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class EmptyAnswer(UserError):
    """Public sets hold a few such rows, so a caller may skip the row and show the message."""

    @property
    def cause(self) -> str:
        """The message without its advice."""
        return str(self).rpartition(". ")[0]


class Message(NamedTuple):
    role: Role
    content: str
    learned: bool = False  # an earlier answer that is a target too


@dataclass(frozen=True)
class Dialogue:
    """A prompt, and what may answer it."""

    prompt: str | tuple[Message, ...]
    """Plain text, which its answer follows as it is; or all the turns before the last answer."""
    answers: tuple[str, ...] = ()
    """One, or several references, each of which is an example to train on."""
    place: str = "the prompt"
    unanswered: int = 0
    """How many turns after the last answer were left out, since nothing is learned from them."""

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def opening(self) -> str:
        """The prompt up to the user's first turn. Rows that share it are held out together."""
        if isinstance(self.prompt, str):
            return self.prompt
        first = next((n for n, turn in enumerate(self.prompt) if turn.role == "user"), 0)
        return "\n".join(turn.content for turn in self.prompt[: first + 1])

    def as_chat(self, system: str | None = None) -> "Dialogue":
        """Plain text becomes the user's turn. The row's own system prompt wins over `system`."""
        turns = (Message("user", self.prompt),) if isinstance(self.prompt, str) else self.prompt
        if system and not (turns and turns[0].role == "system"):
            turns = (Message("system", system), *turns)
        return replace(self, prompt=turns)


@dataclass(frozen=True)
class RowShape:
    """Which columns hold what."""

    prompt: str
    answer: str | None = None  # None where the last message is the answer, or there is none
    is_transcript: bool = False
    is_instruction: bool = False  # a string that is a user's turn, and not plain text

    def describe(self) -> str:
        return " and ".join(repr(name) for name in (self.prompt, self.answer) if name)

    def read(self, row: Mapping[str, object], place: str, *, needs_answer: bool = True) -> Dialogue:
        """Without `needs_answer`, a row may be a prompt alone."""
        prompt = self._prompt(row, place)
        answer = cell_of(row, self.answer) if self.answer else None
        if self.answer is None or holds_messages(answer):
            if isinstance(prompt, str) and answer is None:
                dialogue = Dialogue(prompt, (), place)
            else:
                turns = (Message("user", prompt),) if isinstance(prompt, str) else prompt
                turns += read_messages(answer, place) if answer else ()
                dialogue = _before_last_answer(turns, place, needs_answer)
        else:
            dialogue = Dialogue(prompt, _references(answer, self.answer, place), place)
        if needs_answer and not dialogue.answers:
            where = self.answer or self.prompt
            raise EmptyAnswer(
                f"{place}: the answer in {where!r} is empty. Write one, or drop the row."
            )
        if system := _text(
            cell_of(row, "system") or cell_of(row, "system_prompt"), "system", place
        ):
            dialogue = dialogue.as_chat(system) if system.strip() else dialogue
        return dialogue

    def _prompt(self, row: Mapping[str, object], place: str) -> str | tuple[Message, ...]:
        cell = cell_of(row, self.prompt)
        if self.is_transcript or holds_messages(cell):
            turns = read_messages(cell, place)
            is_context = self.answer is not None  # beside a completion, that alone is learned
            return tuple(turn._replace(learned=False) for turn in turns) if is_context else turns
        parts = [_text(cell, self.prompt, place)]
        if self.is_instruction:
            others = [
                name for name in ("input", "context") if not matching([self.answer or ""], name)
            ]
            parts += [_text(cell_of(row, name), name, place) for name in others]
        if not (text := "\n\n".join(part for part in parts if part.strip())):
            raise UserError(
                f"{place}: the prompt in {self.prompt!r} is empty. Write one, or drop the row."
            )
        history = _history(cell_of(row, "history"), place)
        return (*history, Message("user", text)) if history or self.is_instruction else text


def find_shape(
    columns: Iterable[str],
    place: str,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    *,
    needs_answer: bool = True,
) -> RowShape | None:
    """From a row or a header; None if it is no known shape. A `text` column plays no part here."""
    names = list(map(str, columns))

    def present(wanted: Iterable[str]) -> list[str]:
        return [names[at] for name in wanted for at in matching(names, name)[:1]]

    for flag, name in {"prompt": prompt_column, "completion": completion_column}.items():
        if name and not present([name]):
            raise UserError(
                f"{place}: no column is named {name!r}. Its columns are {listed(names)}. Pick one "
                f"with --{flag}_column."
            )
    prompts = present([prompt_column] if prompt_column else [*_TRANSCRIPTS, *_PROMPTS])
    if not prompts:
        if completion_column:
            raise unknown_shape(names, place)
        return None
    prompt = prompts[0]
    kind = next((name for name in (*_TRANSCRIPTS, *_PROMPTS) if matching([prompt], name)), "prompt")
    named = present([completion_column] if completion_column else [])
    if kind in _TRANSCRIPTS:
        answers = named or present(_REFERENCES)
        return RowShape(prompt, answers[0] if answers else None, is_transcript=True)
    answers = named or present(_PROMPTS[kind]) or present(_ANSWERS)
    answers = [name for name in answers if name != prompt]
    if len(answers) > 1 and needs_answer:
        raise UserError(
            f"{place}: each of {listed(answers)} could be the answer. Pick one with "
            "--completion_column."
        )
    if not answers and needs_answer and not prompt_column:
        return None
    return RowShape(prompt, answers[0] if answers else None, is_instruction=kind != "prompt")


def is_transcript_name(column: str) -> bool:
    return any(matching([column], name) for name in _TRANSCRIPTS)


def unknown_shape(columns: Iterable[str], place: str) -> UserError:
    names = list(columns)
    for_pairs = " For pairs of answers, add --task dpo." if matching(names, "rejected") else ""
    return UserError(
        f"{place}: its columns are {listed(names)}, and none is known as a prompt with its "
        "answer. Name them with --prompt_column and --completion_column, or call them prompt and "
        f"completion, instruction and output, question and answer, or messages.{for_pairs}"
    )


def read_messages(value: object, place: str) -> tuple[Message, ...]:
    """A list of `role` and `content`, or of ShareGPT's `from` and `value`."""
    value = _unpacked(value)
    if isinstance(value, Mapping):  # one message, or `datasets`' older form, with a list a key
        lists = [each for each in map(_as_list, value.values()) if isinstance(each, list)]
        is_by_key = len(lists) == len(value) and len(set(map(len, lists))) == 1
        rows = zip(*lists, strict=True)
        value = [dict(zip(value, row, strict=True)) for row in rows] if is_by_key else [value]
    if not (isinstance(value, list) and value):
        raise _misplaced(value, "a list of messages, each with a role and content", place)
    return tuple(_message(each, f"{place}, message {n}") for n, each in enumerate(value, 1))


def _message(item: object, place: str) -> Message:
    if not isinstance(item, Mapping):
        raise _misplaced(item, "an object with a role and content", place)
    name = cell_of(item, "role") or cell_of(item, "from")
    if not (role := _ROLES.get(str(name).strip().casefold())):
        cause = "it has no role" if name is None else f"the role {str(name)[:40]!r} is unknown"
        raise UserError(f"{place}: {cause}. Use system, user (or human) or assistant (or gpt).")
    for key in _UNSUPPORTED_KEYS:
        if _as_list(item.get(key)):
            raise UserError(f"{place}: {key!r} is not supported. Put its text in the content.")
    content = cell_of(item, "content")
    content = cell_of(item, "value") if content is None else content
    if content is None and role != "assistant":
        raise UserError(f"{place}: it has no content. Put its text under content (or value).")
    parts = content if isinstance(content, list) else [content]
    texts = (
        p["text"] if isinstance(p, Mapping) and p.get("text") is not None else p for p in parts
    )
    text = "".join(_text(each, "content", place) for each in texts)
    # As in OpenAI's files, a weight of 0 makes an answer context alone.
    return Message(role, text, role == "assistant" and item.get("weight") not in _NO_WEIGHT)


def _before_last_answer(turns: tuple[Message, ...], place: str, needs_answer: bool) -> Dialogue:
    if not needs_answer:
        if turns[-1].role != "assistant" or len(turns) == 1:
            return Dialogue(turns, (), place)
        return Dialogue(turns[:-1], _references(turns[-1].content, "content", place), place)
    # A greeting that opens the conversation answers nothing, and would never be generated.
    turns = (turns[0]._replace(learned=False), *turns[1:])
    learned = [n for n, turn in enumerate(turns) if turn.learned]
    if not learned:
        raise EmptyAnswer(f"{place}: no assistant answers in it. Add an answer, or drop the row.")
    for n in learned:
        if not turns[n].content.strip():
            raise EmptyAnswer(
                f"{place}, message {n + 1}: the answer is empty. Write one, or drop the row."
            )
    last = learned[-1]
    return Dialogue(turns[:last], (turns[last].content,), place, len(turns) - last - 1)


def _history(value: object, place: str) -> tuple[Message, ...]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    if not (pairs := _unpacked(value)):
        return ()
    if holds_messages(pairs):
        turns = read_messages(pairs, place)
    else:
        pairs = list(map(_as_list, pairs)) if isinstance(pairs, list) else [pairs]
        messages = []
        for pair in pairs:
            if not (isinstance(pair, list) and len(pair) == 2):
                raise _misplaced(pair, "a pair of a question and its answer in 'history'", place)
            messages += [{"role": "user", "content": pair[0]}]
            messages += [{"role": "assistant", "content": pair[1]}]
        turns = read_messages(messages, place)
    if any(turn.learned and not turn.content.strip() for turn in turns):
        raise EmptyAnswer(f"{place}: an answer in 'history' is empty. Write one, or drop the row.")
    return turns


def _references(value: object, column: str, place: str) -> tuple[str, ...]:
    if any(matching([column], name) for name in _REFERENCES):
        value = _unpacked(value)
    if isinstance(value, Mapping) and "text" in value:  # as in SQuAD
        value = _as_list(value["text"])
    texts = (_text(each, column, place) for each in (value if isinstance(value, list) else [value]))
    return tuple(text for text in texts if text.strip())


def cell_of(row: Mapping[str, object], name: str) -> object:
    if name not in row:
        key = _spelled(tuple(row), name)
        return None if key is None else cell_of(row, key)
    value = row[name]
    return None if isinstance(value, float) and value != value else _as_list(value)  # pandas' NaN


@lru_cache(maxsize=256)
def _spelled(keys: tuple[str, ...], name: str) -> str | None:
    found = matching(list(map(str, keys)), name)
    return keys[found[0]] if found else None


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, tuple | np.ndarray) else value


def _text(value: object, column: str, place: str) -> str:
    if isinstance(value, str | None):
        return value or ""
    if isinstance(value, int | float | np.number):
        return str(value)
    raise _misplaced(value, f"text in {column!r}", place)


def holds_messages(value: object) -> bool:
    if isinstance(value, str):
        return bool(_SAVED_MESSAGES.match(value)) and isinstance(_unpacked(value), list)
    first = value[0] if isinstance(value, Sequence) and value else value
    return (
        isinstance(first, Mapping)
        and (cell_of(first, "role") or cell_of(first, "from")) is not None
    )


def _unpacked(value: object) -> object:
    """A CSV holds a list as its JSON or, from pandas, as Python writes it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return _as_list(parse(value.strip()))
    return _as_list(value)


def _misplaced(value: object, wanted: str, place: str) -> UserError:
    shown = json.dumps(value, default=str, skipkeys=True)[:40]
    return UserError(f"{place}: found {shown} in place of {wanted}. Correct the row.")
