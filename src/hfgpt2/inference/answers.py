"""`hfgpt2 eval` on rows of prompts and answers: the loss on the answers, and the model's own."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from tqdm import tqdm
from transformers import PreTrainedModel

from hfgpt2.data.answer_tokens import AnswerEncoder
from hfgpt2.data.conversations import Dialogue
from hfgpt2.data.order.windows import SHOWN_CHARACTERS, Window
from hfgpt2.data.scored import Scored
from hfgpt2.inference.chatting import Prompt, in_form, open_chat
from hfgpt2.inference.generation import Generator, choose_engine
from hfgpt2.inference.metrics import Figures, Metrics
from hfgpt2.inference.rounds import write_all
from hfgpt2.models.serving import Served
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands.generation import ChatSettings, DecodingSettings, SamplingSettings
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_LOST = {"turns": "old turns", "prompt": "the prompt's start", "answer": "the answer's end"}


class Answers:
    """The rows in the form that the model is asked in. One with no answer keeps its number."""

    def __init__(self, rows: Sequence[Dialogue], settings: ChatSettings, served: Served) -> None:
        self._rows = [in_form(row, settings, served) if row.answers else row for row in rows]
        has_chats = any(row.is_chat for row in self._rows)
        if served.tokenizer.chat_template and settings.chat is None and not has_chats:
            logger.warning(
                "this model has a chat template, and these prompts are plain text. If it learned "
                "such rows with --chat_template, add --chat; --chat false hides this note."
            )
        self._chat = open_chat(served, settings) if has_chats else None
        self._tokenizer = served.tokenizer
        self._encoder = self._chat.encoder if self._chat else AnswerEncoder(served.tokenizer)
        # Rows with one prompt are its several references.
        self._references: dict[Prompt, list[str]] = {}
        self._written: dict[Prompt, str] = {}
        end = self._chat.encoder.template.end_text if self._chat else self._encoder.encoder.end_text
        for row in filter(lambda row: row.answers, self._rows):
            own = self._references.setdefault(_prompt_of(row), [])
            own += [answer.rstrip().removesuffix(end or "") for answer in row.answers]

    def scored(self, size: int) -> Scored:
        """The sequences and targets of `--task sft`."""
        method = "each answer and its end token, after its prompt"
        if self._chat:
            method += " in the chat template"
        return Scored(self._windows(size), len(self._rows), size, method)

    def metrics(self, names: Sequence[str], *, trust_remote_code: bool) -> Metrics:
        references = list(self._references.values())
        return Metrics(names, references, trust_remote_code=trust_remote_code)

    def write(
        self,
        model: PreTrainedModel,
        sampling: SamplingSettings,
        decoding: DecodingSettings,
        metrics: Metrics,
        ranks: Ranks,
    ) -> Figures:
        """Answer each prompt once, greedily unless a flag asks otherwise, and score the answers."""
        sampling = replace(
            ranks.on_first(sampling.with_seed), temperature=sampling.asked_temperature
        )
        engine = choose_engine(model, decoding, ranks.slices, beams=sampling.num_beams > 1)
        generator = Generator(engine, model, self._tokenizer, sampling, self._chat)
        prompts = list(self._references)
        logger.info("Answering %s on %s.", counted(len(prompts), "prompt"), generator.describe())
        hidden = not ranks.is_first or None
        with tqdm(desc="answering", total=len(prompts), leave=False, disable=hidden) as progress:
            results = write_all(generator, prompts, decoding, ranks, progress)
        texts = [result.generation.text for result in results]
        self._written = dict(zip(prompts, texts, strict=False))
        if cut := sum(result.is_truncated for result in results):
            logger.warning("answers that were cut at --max_new_tokens: %d of %d.", cut, len(texts))
        return {
            "metrics": ranks.on_first(lambda: metrics.figures(texts)),
            "answers": len(prompts),
            "references": sum(map(len, self._references.values())),
            "truncated_answers": cut,
            "decoding": generator.describe(),
        }

    def written_for(self, number: int) -> Figures:
        """What `write` gave the row of this number, for the list of `--per_document`."""
        row = self._rows[number - 1]
        return {"answer": self._written.get(_prompt_of(row))} if self._written else {}

    def _windows(self, size: int) -> Iterator[Window]:
        lost: Counter[str] = Counter()
        for first in range(0, len(self._rows), _ROWS_AT_ONCE):
            rows = self._rows[first : first + _ROWS_AT_ONCE]
            encoded = groupby(self._encoder.encode(rows, size), lambda tokens: tokens.row)
            sequences = {index: list(own) for index, own in encoded}
            for index, row in enumerate(rows):
                number, own = first + index + 1, sequences.get(index, [])
                text = row.prompt if isinstance(row.prompt, str) else row.prompt[-1].content
                lost.update({_LOST[tokens.lost] for tokens in own if tokens.lost})
                for tokens in own:
                    ids = tokens.ids.astype(np.int64)
                    yield Window(ids, 1, number, text[:SHOWN_CHARACTERS], tokens.is_target)
                if not own:
                    yield Window(np.zeros(1, np.int64), 1, number)
        for what, count in lost.items():
            logger.warning("rows over %d tokens whose loss leaves out %s: %d.", size, what, count)


def _prompt_of(row: Dialogue) -> Prompt:
    if isinstance(row.prompt, str):
        return row.prompt
    return Dialogue(tuple(turn._replace(learned=False) for turn in row.prompt))
