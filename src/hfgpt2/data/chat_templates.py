"""Choose a chat template, and find from its output where answers begin and what ends them.

`answer_tokens.py` turns that into ids and masks. Nothing here needs `{% generation %}` marks."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateError

from hfgpt2.data.conversations import Message
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.settings.limits import check_settings_size
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.shipped import read_named_file, shipped

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

DEFAULT_TEMPLATE = "plain"
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_MARK = "\ue000answer\ue001"  # stands for an answer; private-use characters are in no template


def use_template(
    tokenizer: "PreTrainedTokenizerBase", name: str | None = None, *, may_add_tokens: bool = True
) -> "ChatTemplate":
    """Put `--chat_template` on the tokenizer, which saves it; without one, its own or the default.

    ChatML adds its two tokens where they are missing, so call this before sizing the model."""
    if name is None and tokenizer.chat_template:
        return ChatTemplate(tokenizer)
    if name is None:
        logger.info(
            "The tokenizer has no chat template, so turns are written as 'User: ...' and "
            "'Assistant: ...' (see --chat_template)."
        )
    source = _source(name, tokenizer)
    label = f"--chat_template {name or DEFAULT_TEMPLATE}"
    added = tokenizer.get_added_vocab()
    if missing := [token for token in _CHATML_TOKENS if token in source and token not in added]:
        if not may_add_tokens:
            raise UserError(
                f"{label}: it needs the token {missing[0]}, which this model lacks. Use the "
                "template that the model was trained with, or leave the flag out."
            )
        tokenizer.add_tokens(missing, special_tokens=True)
        logger.info("%s adds %s to the tokenizer.", label, " and ".join(missing))
    tokenizer.chat_template = source
    return ChatTemplate(tokenizer, label)


def _source(name: str | None, tokenizer: "PreTrainedTokenizerBase") -> str:
    known = shipped("chat_template")
    if name is None or (name in known and not user_path(name).is_file()):
        source = known[name or DEFAULT_TEMPLATE].read_text("utf-8")
        # Transformers adds no begin-of-text token to a chat, so the template must.
        begin = Encoder(tokenizer).begin_text
        return f"{{{{- {json.dumps(begin, ensure_ascii=False)} }}}}{source}" if begin else source
    content = read_named_file("chat_template", name)
    check_settings_size(len(content), f"--chat_template {name}")
    try:
        source = content.decode("utf-8-sig")
    except UnicodeError:
        raise UserError(f"--chat_template {name}: it is not UTF-8. Save it as that.") from None
    with suppress(ValueError, TypeError, KeyError, RecursionError):  # a tokenizer_config.json
        if isinstance(stored := json.loads(source)["chat_template"], str):
            source = stored
    if not source.strip():
        raise UserError(f"--chat_template {name}: it is empty. Name a Jinja template.")
    return source


class Turn(NamedTuple):
    """An answer as the template writes it, without its end token, and the text that leads to it."""

    lead: str
    answer: str
    continues: bool = False  # `lead` begins with the last turn's end token, and not at the start


class _Frame(NamedTuple):
    """What the template puts around the last answer."""

    before: str  # after the generation prompt
    after: str
    end_id: int
    tail: str  # from the end token on; or all that follows, if the template writes no end token


class ChatTemplate:
    """The template that is on the tokenizer."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", label: str = "the model's chat template"
    ) -> None:
        self.tokenizer, self._label = tokenizer, label

    def prompt_text(self, messages: Sequence[Message], place: str = "the prompt") -> str:
        return self._render(messages, place, is_prompt=True)

    @property
    def end_id(self) -> int:
        """The one token that ends an answer."""
        return self._frame.end_id

    @cached_property
    def end_text(self) -> str:
        return self.tokenizer.convert_ids_to_tokens(self.end_id)

    @property
    def opens_with_space(self) -> bool:
        """Whether a model writes white space first, which is no part of its answer."""
        return self._frame.before.isspace()

    @property
    def stop_ids(self) -> list[int]:
        ends = (self.end_id, self.tokenizer.eos_token_id)
        return list(dict.fromkeys(end for end in ends if end is not None))

    def add_stop_tokens(self, generation: "GenerationConfig") -> None:
        """So that Transformers' own `generate` stops where an answer ends."""
        own = generation.eos_token_id
        added = self.tokenizer.added_tokens_decoder
        others = [end for end in (own if isinstance(own, list) else [own]) if end in added]
        ends = list(dict.fromkeys([*self.stop_ids, *others]))
        generation.eos_token_id = ends if len(ends) > 1 else ends[0]
        if generation.pad_token_id is None:
            pad = self.tokenizer.pad_token_id
            generation.pad_token_id = ends[-1] if pad is None else pad

    def turns(self, messages: Sequence[Message], place: str) -> list[Turn]:
        """One for each learned message, of which the last message is one."""
        learned = [n for n, message in enumerate(messages) if message.learned and n]
        if len(learned) > 1 and self._only_appends:
            chained = self._chained(messages, learned, place)
            if chained:
                return chained
        return [self.last_turn(messages[: n + 1], place) for n in learned]

    def last_turn(self, messages: Sequence[Message], place: str) -> Turn:
        prompt, whole = self.prompt_text(messages[:-1], place), self._render(messages, place)
        if not (whole.startswith(prompt) and whole.endswith(self._frame.tail)):
            raise self._contradiction(place)
        return Turn(prompt, whole[len(prompt) : len(whole) - len(self._frame.tail)])

    def _chained(self, messages: Sequence[Message], learned: list[int], place: str) -> list[Turn]:
        """From two renderings, however many turns. Empty if the template rewrites these answers."""
        marked = list(messages)
        for n in learned:
            marked[n] = Message("assistant", _MARK)
        *leads, last = self._render(marked, place).split(_MARK)
        if len(leads) != len(learned):
            return []
        whole, frame = self._render(messages, place), self._frame
        answers = [messages[n].content for n in learned]
        for written in (answers, list(map(str.strip, answers))):
            if whole == "".join(map(str.__add__, leads, written)) + last:
                break
        else:
            return []
        turns = []
        for n, (lead, answer) in enumerate(zip(leads, written, strict=True)):
            opens = not n or lead.startswith(frame.after + self.end_text)
            if not (opens and lead.endswith(frame.before)):
                return []
            lead = lead.removeprefix(frame.after if n else "").removesuffix(frame.before)
            turns.append(Turn(lead, frame.before + answer + frame.after, continues=n > 0))
        return turns

    @cached_property
    def _only_appends(self) -> bool:
        """Whether a later turn leaves the earlier ones as they were. Qwen3's template does not,
        nor one that moves the system prompt to the last turn."""
        exchanges = [
            message
            for n in "123"
            for message in (Message("user", f"Q{n}"), Message("assistant", f"A{n}", True))
        ]
        tried = []
        for messages in (exchanges, [Message("system", "S"), *exchanges]):
            learned = [n for n, message in enumerate(messages) if message.learned]
            with suppress(UserError):  # some refuse a system prompt
                text, prompts = "", []
                for turn in self._chained(messages, learned, "a trial"):
                    prompts.append(Turn(text + turn.lead, turn.answer))
                    text += turn.lead + turn.answer
                tried.append(prompts == [self.last_turn(messages[: n + 1], "") for n in learned])
        return bool(tried) and all(tried)

    @cached_property
    def _frame(self) -> _Frame:
        question, place = [Message("user", "Q")], "a trial of one question"
        prompt = self.prompt_text(question, place)
        whole = self._render([*question, Message("assistant", _MARK)], place)
        head, mark, rest = whole.rpartition(_MARK)
        if not mark:
            raise UserError(
                f"{self._label}: it leaves the answers out. Give --chat_template a Jinja template "
                "that writes each of `messages`."
            )
        # A model can still chat where the two differ, so only `last_turn` refuses that.
        before = head[len(prompt) :] if head.startswith(prompt) else ""
        added = self.tokenizer.get_added_vocab()
        found = [(rest.find(text), -len(text), text) for text in added if text.strip()]
        if ends := [each for each in found if each[0] >= 0]:
            at, _, text = min(ends)
            return _Frame(before, rest[:at], added[text], rest[at:])
        if (end := Encoder(self.tokenizer).end_id) is None:
            raise no_end_token()
        return _Frame(before, "", end, rest)

    def _render(self, messages: Sequence[Message], place: str, *, is_prompt: bool = False) -> str:
        chat = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=is_prompt
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise UserError(
                f"{place}: {self._label} fails on it: {str(error).rstrip('.')}. Correct the "
                "messages, or name another template with --chat_template."
            ) from None

    def _contradiction(self, place: str) -> UserError:
        return UserError(
            f"{place}: {self._label} writes a finished answer after other text than it prompts "
            "for one with, so the model would not learn what it is later asked for. Name another "
            "template with --chat_template."
        )


def no_end_token() -> UserError:
    return UserError(
        "the tokenizer has no end-of-text token, so nothing could end an answer. Name one that "
        "has in --tokenizer_name."
    )
