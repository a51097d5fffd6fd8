"""What `hfgpt2.load` returns: one loaded model that generates, chats and scores."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Unpack, cast

from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hfgpt2.data.conversations import Dialogue, read_messages
from hfgpt2.data.scored import text_windows, window_size
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.inference.chatting import Chat, Prompt, as_prompts, chat_defaults, has_chats, open_chat
from hfgpt2.inference.figures import sums_by_item
from hfgpt2.inference.generation import Engine, Generator, choose_engine, writing_class
from hfgpt2.inference.keywords import (
    ChatKeywords,
    GenerateKeywords,
    LoadKeywords,
    Score,
    ScoreKeywords,
)
from hfgpt2.inference.rounds import write_all
from hfgpt2.inference.scoring import checked_kernels, score_windows
from hfgpt2.models.configs import require_causal
from hfgpt2.models.fast import layers
from hfgpt2.models.fast.apply import apply_kernels
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.serving import find_served, load_served, own_process
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands.evaluation import EvaluationSettings
from hfgpt2.settings.commands.generation import (
    ChatSettings,
    DecodingSettings,
    PromptSettings,
    SamplingSettings,
    check_beams,
)
from hfgpt2.settings.commands.serving import ServingSettings, from_keywords
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import is_utf8

_GENERATING = (PromptSettings, SamplingSettings, DecodingSettings, ChatSettings)
_SECONDS_BEFORE_A_BAR = 2
# A decoder has one set of buffers, and each call borrows the process's environment.
_ONE_CALL_AT_A_TIME = threading.Lock()


def load(model_name_or_path: str | os.PathLike[str], **flags: Unpack[LoadKeywords]) -> "Model":
    """Load a Hub model, a model folder, a run's output folder, a checkpoint or an adapter.

    Raises:
        UserError: where the command line would exit with 2. Its message names the flag.
    """
    if not isinstance(model_name_or_path, str | os.PathLike):
        kind = type(model_name_or_path).__name__
        raise UserError(f"load: expected a Hub name or a folder, got a {kind}.")
    named, serving = from_keywords(flags, LoadKeywords, ModelSettings, ServingSettings)
    return Model(replace(named, model_name_or_path=os.fspath(model_name_or_path)), serving)


class Model:
    """Made by `hfgpt2.load`. Keywords are the flags of `hfgpt2 generate` and `hfgpt2 eval`."""

    def __init__(self, named: ModelSettings, serving: ServingSettings) -> None:
        self._serving = serving
        with self._running() as ranks:
            self._served = find_served(named)
            self._model = load_served(self._served, serving, ranks, writing_class(self._served))
        self._encoder = Encoder(self.tokenizer)
        # Each is kept for the next call, with the flags that it was made for.
        self._engine: tuple[object, Engine] | None = None
        self._generator: tuple[object, Generator] | None = None
        self._chats: dict[str | None, Chat] = {}
        self._kernels: dict[KernelSettings, KernelChoice] = {}

    @property
    def model(self) -> PreTrainedModel:
        """The stock Transformers model. Do not change its weights: the C decoder has a copy."""
        return self._model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._served.tokenizer

    def __repr__(self) -> str:
        return f"<hfgpt2 model {self._served.source.name} on {self._model.device}>"

    def generate(
        self, prompts: str | Iterable[str], **flags: Unpack[GenerateKeywords]
    ) -> list[str]:
        """The continuation of each prompt, in order; `num_return_sequences` of each, in a row."""
        return self._write(_texts(prompts, "prompts"), flags, GenerateKeywords)

    def chat(
        self, messages: str | Sequence[Mapping[str, object]], **flags: Unpack[ChatKeywords]
    ) -> str:
        """The answer to a question, or to a list of `role` and `content` that ends in one."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        turns = read_messages(messages, "messages")
        _texts([turn.content for turn in turns], "messages")
        if turns[-1].role == "assistant":
            raise UserError("messages: the last is the assistant's. Add the user's next turn.")
        dialogue = Dialogue(turns, place="messages")
        return self._write(
            [dialogue], {**chat_defaults(self._served, flags), **flags}, ChatKeywords
        )[0]

    def score(self, texts: str | Iterable[str], **flags: Unpack[ScoreKeywords]) -> list[Score]:
        """The figures of `hfgpt2 eval --per_document` for each text, in order."""
        sections = EvaluationSettings, DataSettings, KernelSettings
        how, data, speed = from_keywords(flags, ScoreKeywords, *sections)
        config, listed = self._served.config, _texts(texts)
        require_causal(config, self._served.source)
        size = window_size(how, data, config)
        windows = text_windows(listed, how, self._encoder, size)
        with self._running() as ranks, self._scoring(speed, ranks) as kernels:
            batch_tokens = how.batch_size(ranks.device.type) * size
            scores = score_windows(self._model, kernels, windows, batch_tokens, ranks)
            vocab_size = config.get_text_config().vocab_size
            items = sums_by_item(scores, self.tokenizer, vocab_size, whole_words=how.last_word)
            bar = tqdm(items, "scoring", len(listed), leave=False, delay=_SECONDS_BEFORE_A_BAR)
            return [cast(Score, sums.figures()) for _, sums in bar]

    @contextmanager
    def _running(self) -> Iterator[Ranks]:
        with _ONE_CALL_AT_A_TIME, own_process(self._serving) as ranks:
            yield ranks

    @contextmanager
    def _scoring(self, speed: KernelSettings, ranks: Ranks) -> Iterator[KernelChoice]:
        """The fast path comes off again, since the decoders take a stock model."""
        if speed not in self._kernels:
            self._kernels[speed] = checked_kernels(self._model, speed, ranks)
        try:
            apply_kernels(self._model, self._kernels[speed])
            yield self._kernels[speed]
        finally:
            layers.uninstall(self._model)

    def _write(
        self, given: Sequence[Prompt], flags: Mapping[str, object], keywords: type
    ) -> list[str]:
        texts, sampling, decoding, chatting = from_keywords(flags, keywords, *_GENERATING)
        check_beams(sampling, decoding, texts.num_return_sequences)
        if not (prompts := list(as_prompts(given, chatting, self._served))):
            return []
        with self._running() as ranks:
            chat = self._chat(chatting) if has_chats(prompts, chatting) else None
            generator = self._generator_for(sampling, decoding, chat)
            generator.reseed(sampling.with_seed().seed or 0)
            total = len(prompts) * texts.num_return_sequences
            with tqdm(total=total, unit="text", leave=False, delay=_SECONDS_BEFORE_A_BAR) as bar:
                results = write_all(
                    generator, prompts, decoding, ranks, bar, copies=texts.num_return_sequences
                )
        return [result.generation.text for result in results]

    def _chat(self, settings: ChatSettings) -> Chat:
        if settings.chat_template not in self._chats:
            self._chats[settings.chat_template] = open_chat(self._served, settings)
        return self._chats[settings.chat_template]

    def _generator_for(
        self, sampling: SamplingSettings, decoding: DecodingSettings, chat: Chat | None
    ) -> Generator:
        """The C decoder's copy of the weights and the GPU decoder's graph outlast the call."""
        beams = sampling.num_beams > 1
        engine_flags = decoding, beams and self._model.device.type == "cuda"
        if not self._engine or self._engine[0] != engine_flags:
            self._engine = self._generator = None  # There may be no room for two.
            self._engine = engine_flags, choose_engine(self._model, decoding, beams=beams)
        flags = replace(sampling, seed=None), chat
        if not self._generator or self._generator[0] != flags:
            made = Generator(
                self._engine[1], self._model, self.tokenizer, sampling, chat, self._encoder
            )
            self._generator = flags, made
        return self._generator[1]


def _texts(given: str | Iterable[str], name: str = "texts") -> list[str]:
    if isinstance(given, Mapping) or hasattr(given, "columns") or not isinstance(given, Iterable):
        raise UserError(f"{name}: expected strings, got a {type(given).__name__}. Give a list.")
    texts = [given] if isinstance(given, str) else list(given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"{name}[{index}]: expected a string, got a {type(text).__name__}.")
        if not is_utf8(text):
            raise UserError(f"{name}[{index}]: it holds a lone surrogate, which is no text.")
    return texts
