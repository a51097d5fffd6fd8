"""`hfgpt2 chat`: a conversation in the terminal."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from tqdm import tqdm

from hfgpt2.data.conversations import Dialogue, Message
from hfgpt2.errors import UserError
from hfgpt2.inference.chatting import chat_defaults, open_chat
from hfgpt2.inference.generation import load_generator, writing_class
from hfgpt2.inference.outputs import PlainText, Result
from hfgpt2.inference.rounds import Rounds
from hfgpt2.models.serving import find_served, serving_ranks
from hfgpt2.parallel.tensor_slices import check_launch, check_splittable
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.generation import (
    ChatSettings,
    DecodingSettings,
    SamplingSettings,
    check_beams,
)
from hfgpt2.settings.commands.serving import ServingSettings, read_translated
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import is_utf8
from hfgpt2.settings.sources.flags import build_section

logger = logging.getLogger(__name__)

_KEYS = "/clear starts anew, a line that ends in \\ goes on, and /exit or Ctrl-D ends."


def main(argv: list[str]) -> None:
    given = read_translated(usages.chat(), argv)
    chatting, decoding, serving = (
        build_section(ChatSettings, given),
        build_section(DecodingSettings, given),
        build_section(ServingSettings, given),
    )
    served = find_served(build_section(ModelSettings, given))
    sampling = build_section(SamplingSettings, chat_defaults(served, given) | given)
    check_beams(sampling, decoding)
    writing_class(served)
    check_splittable(served.config, serving.mp_size)
    check_launch(serving.mp_size)
    chat = open_chat(served, chatting)
    with serving_ranks(serving) as ranks:
        sampling = ranks.on_first(sampling.with_seed)
        generator = load_generator(served, sampling, decoding, serving, ranks, chat)
        conversation = _Conversation(chatting.system_prompt)
        rounds = Rounds(generator, ranks, conversation, tqdm(disable=True), None)
        if is_typed := sys.stdin.isatty():
            logger.info("Type a message. %s", _KEYS)
            with suppress(ImportError):
                importlib.import_module("readline")  # gives input() its editing keys
        while True:
            try:
                return rounds.run(conversation.questions(), copies=1, round_size=1)
            except KeyboardInterrupt:
                if not (is_typed and conversation.is_answering and ranks.world_size == 1):
                    raise
                conversation.drop_question()


class _Conversation(PlainText):
    """Gives each question with the turns before it, and takes its answer."""

    def __init__(self, system_prompt: str | None) -> None:
        super().__init__(sys.stdout, by_lines=False)
        self._system_prompt = system_prompt
        self._turns: list[Message] = []
        self._numbers = count(1)

    @property
    def is_answering(self) -> bool:
        return len(self._turns) % 2 == 1

    def questions(self) -> Iterator[Dialogue]:
        while (text := _typed_message()) is not None and text.strip() not in ("/exit", "/quit"):
            if text.strip() == "/clear":
                self._turns.clear()
                logger.info("The conversation starts anew.")
            elif text.strip() == "/help":
                logger.info(_KEYS)
            elif text.strip():
                self._turns.append(Message("user", text))
                place = f"message {next(self._numbers)}"
                yield Dialogue(tuple(self._turns), place=place).as_chat(self._system_prompt)

    def add(self, result: Result) -> None:
        super().add(result)
        self._turns.append(Message("assistant", result.generation.text))
        if result.is_truncated:
            logger.warning("the answer was cut at --max_new_tokens.")
        self._end_turn()

    def drop_question(self) -> None:
        del self._turns[-1]
        print()
        logger.info("Stopped. The model will not see that question or its answer.")
        self._end_turn()

    def _end_turn(self) -> None:
        print(flush=True)
        self._shown, self._gap = 0, ""


def _typed_message() -> str | None:
    """None at the end of the input."""
    lines: list[str] = []
    is_shown = sys.stdin.isatty() and sys.stdout.isatty()
    with suppress(EOFError):
        while not lines or lines[-1].endswith("\\"):
            try:
                line = input(("... " if lines else "> ") * is_shown)
            except UnicodeError:
                raise _not_text() from None
            if not is_utf8(line):
                raise _not_text()
            lines.append(line.removeprefix("\ufeff").removesuffix("\r"))
    if not lines and is_shown:
        print()
    return "\n".join(line.removesuffix("\\") for line in lines) if lines else None


def _not_text() -> UserError:
    return UserError(
        f"standard input: it is not {sys.stdin.encoding} text. Name its encoding in the variable "
        "PYTHONIOENCODING."
    )
