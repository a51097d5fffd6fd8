"""Continue prompts: the one way to text for `generate`, for training's sample and for `compare`."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hfgpt2.data.conversations import Dialogue
from hfgpt2.data.read.documents import encode_long
from hfgpt2.data.read.long_texts import clipped
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.inference import gpu_engine, native_engine
from hfgpt2.inference.chatting import Chat, Prompt
from hfgpt2.inference.continuation import Continuation, Rules
from hfgpt2.inference.gpu_engine import GpuEngine
from hfgpt2.inference.native_engine import NativeEngine
from hfgpt2.inference.sampling import Sampler
from hfgpt2.inference.stock_engine import StockEngine
from hfgpt2.models.heads import Head, head_of
from hfgpt2.models.serving import Served, load_served
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands.generation import (
    DEFAULT_TEMPERATURE,
    DecodingSettings,
    SamplingSettings,
)
from hfgpt2.settings.commands.serving import ServingSettings

log = logging.getLogger(__name__)

Engine = GpuEngine | NativeEngine | StockEngine

_DECODER_PAYS_FROM_WIDTH = 256  # for one short sample
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


@dataclass(frozen=True)
class Generation:
    text: str
    """The continuation alone."""
    new_tokens: int
    seconds: float
    first_token_seconds: float


def generate_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    *,
    max_new_tokens: int,
    seed: int,
    temperature: float = DEFAULT_TEMPERATURE,
    stop_at_end: bool = True,
    synced: bool = False,
    fused_kernels: bool = True,
    chat: Chat | None = None,
) -> Generation:
    """Sample one continuation; temperature 0 is greedy. ZeRO-3's ranks all call it, `synced`."""
    sampling = SamplingSettings(
        max_new_tokens=max_new_tokens,
        min_new_tokens=0 if stop_at_end else max_new_tokens,
        temperature=temperature,
        seed=seed % 2**64,
    )
    engine: Engine = StockEngine(model, batch_size=1, synced=synced)
    if fused_kernels and getattr(model.config, "hidden_size", 0) >= _DECODER_PAYS_FROM_WIDTH:
        form = native_engine.weight_format(model, int8=False)
        is_gpu = model.device.type == "cuda"
        if reason := gpu_engine.obstacle(model) if is_gpu else native_engine.obstacle(model, form):
            log.info("Sampling with Transformers, not with hfgpt2's faster decoder: %s.", reason)
        elif is_gpu:
            engine = GpuEngine(model, batch_size=1, compiles=False)
        else:
            engine = NativeEngine(model, form, batch_size=1)
    generator = Generator(engine, model, tokenizer, sampling, chat)
    row = generator.start(prompt)
    with _evaluating(model):
        generator.run([row])
    return Generation(row.text, len(row.ids), row.seconds, row.first_token_seconds)


def writing_class(served: Served) -> type:
    if served.config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    if head_of(served.config) != Head.CAUSAL:
        raise UserError(
            f"{served.source}: this model fills in or classifies text, and cannot write it. Name "
            "a causal model such as gpt2; for a classifier, see `hfgpt2 predict`."
        )
    return AutoModelForCausalLM


def check_decoding(config: Any, decoding: DecodingSettings, device: Any, slices: int) -> None:
    """Refuse what only the C decoder can do, before the weights are read."""
    _require_decoder(decoding, _ruled_out(decoding, slices))
    if decoding.quantize != "none" or decoding.prompt_lookup_num_tokens:
        _require_decoder(decoding, native_engine.config_obstacle(config, device))


def choose_engine(
    model: Any, decoding: DecodingSettings, slices: int = 1, *, beams: bool = False
) -> Engine:
    batch_size = decoding.per_device_eval_batch_size
    form = native_engine.weight_format(model, decoding.quantize == "int8")
    reason = _ruled_out(decoding, slices) or native_engine.obstacle(model, form)
    _require_decoder(decoding, reason)
    if not reason:
        guesses = decoding.prompt_lookup_num_tokens
        return NativeEngine(model, form, batch_size=batch_size, guesses=guesses)
    is_gpu = model.device.type == "cuda"
    if is_gpu and beams:
        reason = "it has no beam search"
    elif is_gpu and not (reason := _ruled_out(decoding, slices) or gpu_engine.obstacle(model)):
        return GpuEngine(model, batch_size=batch_size, compiles=decoding.torch_compile)
    if decoding.fused_kernels:
        log.info("Generating with Transformers, not with hfgpt2's faster decoder: %s.", reason)
    if decoding.torch_compile:
        log.warning("--torch_compile has no effect: it is for the GPU decoder.")
    return StockEngine(model, batch_size=batch_size)


def load_generator(
    served: Served,
    sampling: SamplingSettings,
    decoding: DecodingSettings,
    serving: ServingSettings,
    ranks: Ranks,
    chat: Chat | None,
) -> "Generator":
    """The stock model is freed on return, if the C decoder has made its own copy."""
    check_decoding(served.config, decoding, ranks.device, ranks.slices)
    model = load_served(served, serving, ranks, writing_class(served))
    engine = choose_engine(model, decoding, ranks.slices, beams=sampling.num_beams > 1)
    generator = Generator(engine, model, served.tokenizer, sampling, chat)
    log.info("Running on %s.", generator.describe())
    return generator


def _ruled_out(decoding: DecodingSettings, slices: int) -> str | None:
    if not decoding.fused_kernels:
        return "--fused_kernels false turns it off"
    return "--mp_size splits the model" if slices > 1 else None


def _require_decoder(decoding: DecodingSettings, obstacle: str | None) -> None:
    for name in ("quantize", "prompt_lookup_num_tokens"):
        if obstacle and getattr(decoding, name) != getattr(DecodingSettings, name):
            raise UserError(
                f"--{name}: it needs the C decoder, but {obstacle}. Leave the flag out."
            )


class Generator:
    """An engine, a tokenizer and the sampling flags. It does not keep the model alive."""

    def __init__(
        self,
        engine: Engine,
        model: Any,
        tokenizer: Any,
        sampling: SamplingSettings,
        chat: Chat | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        """It answers conversations only if it is given a `chat`."""
        config = model.config
        self.engine, self._chat = engine, chat
        self.encoder = encoder or (chat.encoder.encoder if chat else Encoder(tokenizer))
        self.beams = sampling.num_beams
        self._has_encoder: bool = config.is_encoder_decoder
        self._positions: int | None = getattr(config, "max_position_embeddings", None)
        self._seed = sampling.seed or 0
        self._noted: set[str] = set()
        self.temperature = sampling.temperature_for(is_encoder_decoder=self._has_encoder)
        vocabulary = config.get_text_config().vocab_size
        self._sampler = Sampler(
            sampling, self.temperature, known=self.encoder.size, vocabulary=vocabulary
        )
        is_fixed = self._has_encoder or self.beams > 1
        if is_fixed and sampling.max_new_tokens > (self._positions or math.inf):
            which = "an encoder-decoder model" if self._has_encoder else "beam search"
            raise UserError(
                f"--max_new_tokens: the model has only {self._positions} positions, and {which} "
                "cannot slide its window. Give that or fewer."
            )
        ends, stops = _end_ids(model, tokenizer, self.encoder), sampling.stop_strings
        self._rules = Rules(
            tokenizer,
            ends=ends.union(chat.encoder.template.stop_ids if chat else ()),
            stop_strings=(*map(_unescaped, stops), *(chat.stop_strings if chat else ())),
            max_new_tokens=sampling.max_new_tokens,
            positions=None if self._has_encoder else self._positions,
            start_id=self.encoder.start_id,
        )

    def describe(self) -> str:
        if self.temperature:
            return f"{self.engine.name}; temperature {self.temperature:g}, --seed {self._seed}"
        return f"{self.engine.name}; {f'{self.beams} beams' if self.beams > 1 else 'greedy'}"

    def reseed(self, seed: int) -> None:
        """Begin anew, as if it had just been made."""
        self._seed = seed
        self._noted.clear()

    def start(self, prompt: Prompt, number: int = 0, copy: int = 0) -> Continuation:
        """The seed, the prompt's number and the copy's decide what is drawn."""
        seed = [self._seed, number, copy]
        if isinstance(prompt, Dialogue):
            row = self._answer_to(prompt, seed)
        elif self._has_encoder:
            row = self._decoding_of(prompt, number, seed)
        else:
            if self._positions:  # the window slides past the rest
                prompt = clipped(prompt, self._positions, self.encoder.reference, end=True)
            row = self._continuation_of(self._encode(prompt) or [self._start_id()], seed)
        row.copy = copy
        return row

    def _answer_to(self, dialogue: Dialogue, seed: list[int]) -> Continuation:
        assert self._chat
        room = self._positions
        if room:  # Leave some for the answer: a slide would lose the system prompt.
            room -= min(self._rules.max_new_tokens, room // 4)
        ids, dropped = self._chat.encoder.prompt_ids(dialogue, room)
        if dropped:
            self._note(
                "a conversation has outgrown the model's %d positions, so it no longer sees the "
                "oldest turns.",
                self._positions,
            )
        row = self._continuation_of(ids, seed)
        row.drops_first_space = self._chat.encoder.template.opens_with_space
        return row

    def _continuation_of(self, ids: list[int], seed: list[int]) -> Continuation:
        if self.beams > 1 and self._positions:
            room = self._positions - self._rules.max_new_tokens + 1
            if len(ids) > room:
                self._note(
                    "beam search cannot slide the window, so of a long prompt it sees only the "
                    "last %d tokens. A lower --max_new_tokens leaves room for more.",
                    room,
                )
            ids = self._rules.last(ids, room)
        return Continuation(self._rules, ids, seed)

    def _decoding_of(self, prompt: str, number: int, seed: list[int]) -> Continuation:
        seen = clipped(prompt, self._positions or len(prompt), self.encoder.reference)
        source = self._rules.tokenizer(seen, verbose=False)["input_ids"]
        if len(source) > (self._positions or math.inf):
            raise UserError(
                f"prompt {number + 1} has {'over ' * (seen != prompt)}{len(source):,} tokens, and "
                f"the model's encoder only {self._positions:,} positions. Shorten it."
            )
        row = Continuation(self._rules, [], seed, source)
        if not prompt.strip():  # An empty line in gives an empty line out.
            row.finish = "end"
        return row

    def expect(self, texts: int) -> None:
        """So many are still to be written, in all the runs to come."""
        if isinstance(self.engine, GpuEngine):
            self.engine.texts_ahead = texts

    @torch.no_grad()
    def run(self, rows: Sequence[Continuation], on_step: Callable[[], None] = lambda: None) -> None:
        write = self.engine.search if self.beams > 1 else self.engine.run
        write([row for row in rows if not row.finish], self._sampler, on_step)
        if any(row.slides for row in rows):
            self._note(
                "the text outgrew the model's %d positions, so the window slid: each time that it "
                "was full, the model went on from the last %d tokens.",
                self._positions,
                self._rules.kept_positions,
            )

    @torch.no_grad()
    def perplexity(self, text: str) -> float:
        """Per token after the first, in windows as long as the model's positions."""
        ids = self._encode(text)
        size = self._positions or len(ids)
        windows = (ids[first : first + size + 1] for first in range(0, len(ids) - 1, size))
        return math.exp(
            sum(self.engine.loss(own[:-1], own[1:]) for own in windows) / (len(ids) - 1)
        )

    def _note(self, message: str, *figures: object) -> None:
        if message not in self._noted:
            self._noted.add(message)
            log.warning(message, *figures)

    def _encode(self, text: str) -> list[int]:
        """As training does: after the tokenizer's begin-of-text token, and with no end."""
        ids = encode_long(self.encoder, text).tolist()
        begin = self.encoder.begin_ids
        return ids if ids[: len(begin)] == begin else begin + ids

    def _start_id(self) -> int:
        # In training, the end-of-text token is what comes before a document.
        for start in (self.encoder.end_id, self._rules.tokenizer.bos_token_id):
            if start is not None:
                return start
        raise UserError("--prompt: it is empty, and the tokenizer has no start token. Give text.")


def _end_ids(model: Any, tokenizer: Any, encoder: Encoder) -> frozenset[int]:
    listed = model.generation_config.eos_token_id
    ends = listed if isinstance(listed, list) else [listed]
    # A config may keep GPT-2's 50256 beside a tokenizer in which that is an ordinary token.
    special = [end for end in ends if end in tokenizer.added_tokens_decoder]
    return frozenset(end for end in (encoder.end_id, *special) if end is not None)


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    """Evaluation mode, with each module's own mode put back after."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
