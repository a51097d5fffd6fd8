"""One text as it grows: its tokens, what the model sees of them, and where it ends."""

import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

_CONTEXT_TOKENS = 4


@dataclass(frozen=True)
class Rules:
    """What all the texts of a run share."""

    tokenizer: Any
    ends: frozenset[int]
    stop_strings: tuple[str, ...]
    max_new_tokens: int
    positions: int | None  # None where the window never slides
    start_id: int | None = None  # it stays first in a window that has lost its beginning

    def last(self, ids: list[int], count: int) -> list[int]:
        keeps_start = 1 < count < len(ids) and ids[0] == self.start_id
        return [ids[0], *ids[1 - count :]] if keeps_start else ids[-count:]

    @property
    def kept_positions(self) -> int:
        """After a slide. The window is read anew each time, so it moves by more than a token."""
        return max(1, (self.positions or 0) * 3 // 4)

    def has_stopped(self, ids: list[int]) -> bool:
        """Whether the last of these new tokens has completed a stop string."""
        if not self.stop_strings:
            return False
        most_tokens = max(len(stop.encode()) for stop in self.stop_strings) + _CONTEXT_TOKENS
        text = self.tokenizer.decode(ids[-most_tokens:], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self.stop_strings)


class Continuation:
    def __init__(
        self, rules: Rules, prompt: list[int], seed: list[int], source: list[int] | None = None
    ) -> None:
        """`source` is for an encoder, whose decoder has no prompt."""
        self.rules = rules
        self.source = source
        self.window = list(prompt)
        self.ids: list[int] = []
        self.text = ""
        self.finish: Literal["end", "stop", "length"] | None = None
        self.slides = 0
        self.copy = 0  # which of its prompt's texts it is
        self.drops_first_space = False  # the one that a chat template puts before an answer
        # A stream of its own, so that the batch and the number of ranks do not change the text.
        self.random = np.random.default_rng(seed)
        self.began: float | None = None
        self.first_token_seconds = self.seconds = 0.0
        self._context = prompt[-_CONTEXT_TOKENS:]
        self._unwritten: list[int] = []
        self._slide()

    @property
    def remaining(self) -> int:
        return self.rules.max_new_tokens - len(self.ids)

    @property
    def settled_text(self) -> str:
        """The text, without an end that may yet turn out to begin a stop string."""
        text, stops = self.text, () if self.finish else self.rules.stop_strings
        sizes = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(sizes, default=0)]

    def begin(self) -> None:
        """Start its clock, if that is not running yet."""
        self.began = self.began or time.perf_counter()

    def add(self, token: int) -> None:
        self.ids.append(token)
        if token in self.rules.ends:
            self.finish = "end"
        else:
            self._unwritten.append(token)
            self.finish = None if self.remaining else "length"
        self._write()
        if not self.finish:
            self.window.append(token)
            self._slide()
        self.seconds = time.perf_counter() - (self.began or 0)
        self.first_token_seconds = self.first_token_seconds or self.seconds

    def _slide(self) -> None:
        if self.rules.positions and len(self.window) > self.rules.positions:
            self.window[:] = self.rules.last(self.window, self.rules.kept_positions)
            self.slides += 1

    def _write(self) -> None:
        # Decoded apart, a token would lose its first space with some tokenizers.
        before, whole = (
            self.rules.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._context, self._context + self._unwritten)
        )
        new = whole[len(before) :]
        if self.drops_first_space and not self.text:
            new = new.lstrip()
        # The next token may bring the rest of a character.
        whole_characters = new if self.finish else new.rstrip("\ufffd")
        stops, text = self.rules.stop_strings, self.text + whole_characters
        found = (text.find(stop, max(len(self.text) - len(stop), 0)) for stop in stops)
        if starts := [start for start in found if start >= 0]:
            self.text, self.finish = text[: min(starts)], "stop"
        elif whole_characters == new:
            self.text = text
            self._context = (self._context + self._unwritten)[-_CONTEXT_TOKENS:]
            self._unwritten = []
