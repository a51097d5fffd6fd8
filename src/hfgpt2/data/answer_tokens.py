"""A dialogue's ids and targets, such that what is learned is exactly what will be generated.

Before each answer stand the very ids that generation feeds for its prompt. The targets are the
answer's tokens and the one token that ends it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Literal

import numpy as np

from hfgpt2.data.chat_templates import ChatTemplate, Turn, no_end_token, use_template
from hfgpt2.data.conversations import Dialogue, Message
from hfgpt2.data.read.long_texts import clipped
from hfgpt2.data.store.encoder import Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Lost = Literal["turns", "prompt", "answer"]
Messages = tuple[Message, ...]

_MANY_TURNS = 64  # beyond these, old turns are dropped before the rest is tokenized
_PROMPT_SHARE_OF_A_CUT_ANSWER = 4  # a quarter of the row, or the answer would follow from nothing


@dataclass(frozen=True)
class AnswerTokens:
    """One sequence, to be attended to apart from all others."""

    ids: np.ndarray
    is_target: np.ndarray
    """Whether each id is predicted from those before it. The first never is."""
    row: int
    """The dialogue's index. It has a sequence for each reference, and more where a later prompt
    spells an earlier turn in other tokens than it was generated in."""
    answer_start: int
    """Where the last answer begins."""
    lost: Lost | None = None
    """The dearest part that was cut, if the row was too long."""


class AnswerEncoder:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: ChatTemplate | None = None
    ) -> None:
        """Without a `template`, the first conversation puts the default one on a tokenizer that
        has none. Plain prompts never do."""
        self._tokenizer, self._template = tokenizer, template
        self.encoder = Encoder(tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        return self._template or use_template(self._tokenizer)

    def prompt_ids(
        self, dialogue: Dialogue, max_length: int | None = None
    ) -> tuple[list[int], int]:
        """What generation feeds, and how many old messages were left out to come within
        `max_length`. The last question stays, even if it is longer than that."""
        if isinstance(dialogue.prompt, str):
            return self._begun(self.encoder.reference(dialogue.prompt)), 0

        def encode(messages: Messages) -> list[int]:
            return self.encoder.reference(self.template.prompt_text(messages, dialogue.place))

        messages = self._tidied(dialogue.prompt, max_length)
        ids = encode(messages)
        if max_length is None or len(ids) <= max_length:
            return ids, 0
        recent = _recent(messages, lambda kept: len(encode(kept)) <= max_length)
        return encode(recent), len(messages) - len(recent)

    def encode(
        self, dialogues: Sequence[Dialogue], max_length: int, *, train_on_prompt: bool = False
    ) -> list[AnswerTokens]:
        """Sequences of at most `max_length` ids, in order. Give some hundred dialogues a call."""
        examples = [
            (row, dialogue, answer)
            for row, dialogue in enumerate(dialogues)
            for answer in dialogue.answers
        ]
        laid_out = [self._turns(*each[1:], max_length, shortens=False) for each in examples]
        texts = [
            text
            for (_, dialogue, _), (turns, _) in zip(examples, laid_out, strict=True)
            for text in self._texts(turns, dialogue.is_chat)
        ]
        tokenized = iter(self.encoder.reference_batch(texts))
        found = []
        for (row, dialogue, answer), (turns, lost) in zip(examples, laid_out, strict=True):
            own = self._sequences(row, turns, tokenized, dialogue.is_chat, train_on_prompt)
            if len(own[-1].ids) > max_length and dialogue.is_chat and len(dialogue.prompt) > 1:
                turns, lost = self._turns(dialogue, answer, max_length, shortens=True)
                again = iter(self.encoder.reference_batch(self._texts(turns, True)))
                own = self._sequences(row, turns, again, True, train_on_prompt)
            found += [self._cut(each, max_length, lost) for each in own]
        return found

    def marked(self, tokens: AnswerTokens, before: str = "[[", after: str = "]]") -> str:
        """The sequence as text, with its learned parts marked."""
        text, shown = "", ""
        ends = np.cumsum([len(list(run)) for _, run in groupby(tokens.is_target)])
        for end in ends:  # decoded from the start, as some tokenizers drop a first space
            new = self.encoder.decode(tokens.ids[:end])[len(text) :]
            text += new
            shown += before + new + after if tokens.is_target[end - 1] else new
        return shown

    def _turns(
        self, dialogue: Dialogue, answer: str, max_length: int, *, shortens: bool
    ) -> tuple[list[Turn], Lost | None]:
        answer = clipped(answer, max_length, self.encoder.reference)
        answer = answer.removesuffix(self._end(dialogue.is_chat)[0])  # users often append it
        if isinstance(dialogue.prompt, str):
            prompt = clipped(dialogue.prompt, max_length, self.encoder.reference, end=True)
            return [Turn(prompt, answer)], None
        last, place = Message("assistant", answer, learned=True), dialogue.place

        def fits(messages: Messages) -> bool:
            turns = [self.template.last_turn([*messages, last], place)]
            tokenized = iter(self.encoder.reference_batch(self._texts(turns, True)))
            return len(self._sequences(0, turns, tokenized, True, False)[0].ids) <= max_length

        kept = messages = self._tidied(dialogue.prompt, max_length)
        if shortens or len(messages) > _MANY_TURNS:
            kept = _recent(messages, fits)
        lost: Lost | None = "turns" if len(kept) < len(messages) else None
        return self.template.turns([*kept, last], place), lost

    def _tidied(self, messages: Messages, max_length: int | None) -> Messages:
        tidied = []
        for role, content, learned in messages:
            if role == "assistant":
                content = content.removesuffix(self.template.end_text)
            if max_length:
                content = clipped(content, max_length, self.encoder.reference, end=True)
            tidied.append(Message(role, content, learned))
        return tuple(tidied)

    def _end(self, is_chat: bool) -> tuple[str, int]:
        if is_chat:
            return self.template.end_text, self.template.end_id
        if self.encoder.end_text is None or self.encoder.end_id is None:
            raise no_end_token()
        return self.encoder.end_text, self.encoder.end_id

    def _texts(self, turns: Sequence[Turn], is_chat: bool) -> list[str]:
        """Each lead, alone and with its answer. No token reaches across an end token, so these
        pieces have the ids that they have within the whole conversation."""
        end = self._end(is_chat)[0]
        return [text for turn in turns for text in (turn.lead, turn.lead + turn.answer + end)]

    def _sequences(
        self,
        row: int,
        turns: Sequence[Turn],
        tokenized: Iterator[list[int]],
        is_chat: bool,
        train_on_prompt: bool,
    ) -> list[AnswerTokens]:
        """This takes the ids of `_texts` from `tokenized`."""
        end_id = self._end(is_chat)[1]
        sequences: list[tuple[list[int], list[bool], int]] = []
        history: list[int] = []  # the turns so far, as the next prompt spells them
        was_respelled = False
        for turn in turns:
            lead, whole = next(tokenized), next(tokenized)
            if turn.continues:
                lead, whole = lead[1:], whole[1:]
            else:
                history = []
            is_respelled = whole[: len(lead)] != lead or whole[-1] != end_id
            answer = (
                [*self._continuing(turn.answer), end_id] if is_respelled else whole[len(lead) :]
            )
            lead = lead if is_chat else self._begun(lead)
            if turn.continues and not was_respelled:
                ids, mask, _ = sequences.pop()
                mask += [train_on_prompt] * len(lead)
                ids += lead
            else:
                ids = history + lead
                # What an earlier sequence has taught is not taught again.
                taught = len(history) or (_shared(sequences[-1][0], ids) if sequences else 1)
                mask = [train_on_prompt and n >= max(taught, 1) for n in range(len(ids))]
            start = len(ids)
            ids += answer
            mask += [True] * len(answer)
            sequences.append((ids, mask, start))
            history += whole
            was_respelled = is_respelled
        return [
            AnswerTokens(np.array(ids, self.encoder.dtype), np.array(mask, bool), row, start)
            for ids, mask, start in sequences
        ]

    def _continuing(self, answer: str) -> list[int]:
        """An answer whose first token would merge with its prompt's last. Tokenized alone, it
        would gain a first space from a SentencePiece tokenizer."""
        decode = self.encoder.decode
        for text in (self.encoder.end_text or "", "\n"):
            anchor, whole = self.encoder.reference_batch([text, text + answer])
            if whole[: len(anchor)] == anchor and decode(whole) == decode(anchor) + answer:
                return whole[len(anchor) :]
        return self.encoder.reference(answer)

    def _begun(self, ids: list[int]) -> list[int]:
        """As for any text. Before a document, training has put the end-of-text token."""
        begin = self.encoder.begin_ids
        return (ids if ids[: len(begin)] == begin else begin + ids) or [self._end(False)[1]]

    def _cut(self, tokens: AnswerTokens, max_length: int, lost: Lost | None) -> AnswerTokens:
        """The prompt loses its beginning; if that cannot be enough, the answer loses its end."""
        length, start = len(tokens.ids), tokens.answer_start
        if length <= max_length:
            return replace(tokens, lost=lost) if lost else tokens
        room, lost = max_length - (length - start), "prompt"
        if room < 1:
            room, lost = min(start, max(1, max_length // _PROMPT_SHARE_OF_A_CUT_ANSWER)), "answer"
        kept = np.arange(start - room, start - room + max_length)
        begin = self.encoder.begin_ids
        is_target = tokens.is_target[kept]
        is_target[0] = False
        if len(begin) < room < start and tokens.ids[: len(begin)].tolist() == begin:
            kept[: len(begin)], is_target[: len(begin) + 1] = range(len(begin)), False
        return AnswerTokens(tokens.ids[kept], is_target, tokens.row, room, lost)


def _recent(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """The system prompt and as many whole exchanges as fit, but at least the last."""
    system = messages[:1] if messages[0].role == "system" else ()
    starts = [n for n, message in enumerate(messages) if message.role == "user" or n == len(system)]
    if not starts:
        return messages
    first = bisect_left(starts[:-1], True, key=lambda start: fits(system + messages[start:]))
    return system + messages[starts[first] :]


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
