"""Where texts go, in the order of their prompts: a terminal, JSON Lines or FASTA."""

import json
import re
from typing import NamedTuple, TextIO

from hfgpt2.inference.chatting import Prompt
from hfgpt2.inference.generation import Generation
from hfgpt2.inference.proteins import Protein, write_fasta

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNSAFE_IN_A_LINE = re.compile(r"[\x80-\x9f\u2028\u2029]")  # Some readers end a line at these.


class Result(NamedTuple):
    prompt: Prompt
    generation: Generation
    is_truncated: bool
    protein: Protein | None = None


class Output:
    """Keeps the results. The others write them."""

    def __init__(self) -> None:
        self.results: list[Result] = []

    def show(self, prompt: Prompt, text: str) -> None:
        """The next result, as far as it has come."""

    def add(self, result: Result) -> None:
        self.results.append(result)

    def close(self) -> None:
        pass


class PlainText(Output):
    """Each prompt with its continuation, or a chat's answer alone, then an empty line; or else one
    line out for each in."""

    def __init__(self, file: TextIO, *, by_lines: bool) -> None:
        self._file, self._by_lines = file, by_lines
        self._shown = 0
        self._gap = ""

    def show(self, prompt: Prompt, text: str) -> None:
        lead = self._gap + (prompt if isinstance(prompt, str) else "")
        whole = re.sub(r"[\r\n]", " ", text) if self._by_lines else lead + text
        new, self._shown = whole[self._shown :], len(whole)
        self._file.write(_CONTROLS.sub(" ", new) if self._file.isatty() else new)
        self._file.flush()

    def add(self, result: Result) -> None:
        self.show(result.prompt, result.generation.text)
        print(file=self._file, flush=True)
        self._shown, self._gap = 0, "\n"


class JsonLines(Output):
    def __init__(self, file: TextIO) -> None:
        self._file, self._is_utf8 = file, str(file.encoding).lower() == "utf-8"

    def add(self, result: Result) -> None:
        line = json.dumps(record(result), ensure_ascii=not self._is_utf8)
        line = _UNSAFE_IN_A_LINE.sub(lambda found: json.dumps(found[0])[1:-1], line)
        print(line, file=self._file, flush=True)


class Fasta(Output):
    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file = file

    def close(self) -> None:
        write_fasta([result.protein for result in self.results if result.protein], self._file)


def record(result: Result) -> dict[str, object]:
    return {"prompt": as_json(result.prompt), "text": result.generation.text}


def as_json(prompt: Prompt) -> str | list[dict[str, str]]:
    """A string, unless there is more than the user's one turn."""
    turns = prompt if isinstance(prompt, str) else prompt.prompt
    if isinstance(turns, str):
        return turns
    if [turn.role for turn in turns] == ["user"]:
        return turns[0].content
    return [{"role": turn.role, "content": turn.content} for turn in turns]
