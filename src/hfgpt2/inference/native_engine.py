"""Run GPT-2 or GPT-Neo on the C decoder."""

from collections.abc import Callable, Sequence
from itertools import accumulate, islice
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgpt2.inference.beams import Search, by_prompt
from hfgpt2.inference.continuation import Continuation
from hfgpt2.inference.sampling import Sampler
from hfgpt2.kernels.native.decoding import library
from hfgpt2.kernels.native.decoding.decoder import (
    TOKENS_AT_ONCE,
    BlockWeights,
    Cache,
    Decoder,
    Reading,
)
from hfgpt2.kernels.native.decoding.packing import Format

_CLASS_NAMES = ("GPT2LMHeadModel", "GPTNeoForCausalLM")
TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_MATCHED_TOKENS = (3, 2)


def config_obstacle(config: Any, device: torch.device) -> str | None:
    """Why the C decoder cannot run a model of this config, or None if it can."""
    if reason := _family_obstacle(config):
        return reason
    if config.activation_function not in TANH_GELUS:
        return f"this model's activation is {config.activation_function}, not gelu_new"
    if device.type != "cpu":
        return "this runs on a GPU, without --use_cpu"
    return library.obstacle()


def obstacle(model: Any, form: Format) -> str | None:
    """The same for a loaded model, whose weights the decoder would read past its own code."""
    if reason := layers_obstacle(model) or config_obstacle(model.config, model.device):
        return reason
    if model.lm_head.bias is not None:
        return "the head has a bias"
    if model.num_parameters() * form.dtype.itemsize > 0.8 * psutil.virtual_memory().available:
        return "a second copy of the weights would not fit in the free memory"
    return None


def layers_obstacle(model: Any) -> str | None:
    """Why this is no whole, stock GPT-2 or GPT-Neo, or None if it is one."""
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        return "ZeRO-3 has split the weights"
    if reason := _family_obstacle(model.config):
        return reason
    if type(model).__name__ not in _CLASS_NAMES:
        return f"{type(model).__name__} is not a stock language model"
    for kind in map(type, model.modules()):
        if (package := kind.__module__.partition(".")[0]) not in ("torch", "transformers"):
            return f"the model has layers from {package}"
    return None


def _family_obstacle(config: Any) -> str | None:
    if config.model_type not in ("gpt2", "gpt_neo"):
        return f"this model is {config.model_type}, not GPT-2 or GPT-Neo"
    return None


def weight_format(model: Any, int8: bool) -> Format:
    return Format.INT8 if int8 else Format.BF16 if model.dtype == torch.bfloat16 else Format.FP32


def _linear(layer: Any) -> tuple[Tensor, Tensor | None]:
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias


def _block_weights(block: Any, config: Any) -> BlockWeights:
    window = config.max_position_embeddings
    if config.model_type == "gpt2":
        linears, scale = (
            [_linear(block.attn.c_attn), _linear(block.attn.c_proj)],
            block.attn.scaling,
        )
    else:
        layer = block.attn.attention
        joined = torch.cat([layer.q_proj.weight, layer.k_proj.weight, layer.v_proj.weight])
        linears, scale = [(joined, None), _linear(layer.out_proj)], 1.0
        window = config.window_size if layer.attention_type == "local" else window
    linears += [_linear(block.mlp.c_fc), _linear(block.mlp.c_proj)]
    return BlockWeights(block.ln_1, block.ln_2, linears, window, scale)


def decoder_of(model: Any, form: Format) -> Decoder:
    trunk = model.transformer
    return Decoder(
        tokens=trunk.wte.weight,
        positions=trunk.wpe.weight,
        blocks=(_block_weights(block, model.config) for block in trunk.h),
        final_norm=trunk.ln_f,
        head=model.lm_head.weight,
        heads=model.config.num_attention_heads,
        form=form,
    )


class NativeEngine:
    def __init__(self, model: Any, form: Format, *, batch_size: int, guesses: int = 0) -> None:
        self.name = f"the C decoder, {form.name.lower()} weights"
        self.decoder = decoder_of(model, form)
        self._batch_size, self._guesses = batch_size, guesses

    def run(
        self, rows: Sequence[Continuation], sampler: Sampler, on_step: Callable[[], None]
    ) -> None:
        """Write each row to its end. One that ends gives its place in the batch to the next."""
        waiting = iter(rows)
        caches: dict[Continuation, Cache] = {}
        while True:
            for row in islice(waiting, self._batch_size - len(caches)):
                row.begin()
                caches[row] = self._first_cache(row, caches)
            if not caches:
                return
            self._step(caches, sampler)
            caches = {row: cache for row, cache in caches.items() if not row.finish}
            on_step()

    def search(
        self, rows: Sequence[Continuation], sampler: Sampler, on_step: Callable[[], None]
    ) -> None:
        """The same by beam search. The batch size counts prompts, each with a cache a beam."""
        waiting = iter(by_prompt(rows))
        caches: dict[Search, list[Cache]] = {}
        while True:
            for copies in islice(waiting, self._batch_size - len(caches)):
                for row in copies:
                    row.begin()
                caches[Search(copies, sampler)] = [self._first_cache(copies[0], {})]
            if not caches:
                return
            readings = [
                Reading(cache, beam.ids[-1:] or search.prompt)
                for search, own in caches.items()
                for beam, cache in zip(search.beams, own, strict=True)
            ]
            logits = self.decoder.logits(self.decoder.read(readings))
            parts = logits.split([len(own) for own in caches.values()])
            for search, part in zip(caches, parts, strict=True):
                search.advance(part)
            caches = {s: _inherited(own, s) for s, own in caches.items() if s.beams}
            on_step()

    def loss(self, inputs: list[int], targets: list[int]) -> float:
        """The sum over the targets, with the arithmetic that decoding uses."""
        cache = self.decoder.new_cache(len(inputs))
        states = self.decoder.read([Reading(cache, inputs, len(inputs))]).split(TOKENS_AT_ONCE)
        parts = zip(states, torch.tensor(targets).split(TOKENS_AT_ONCE), strict=True)
        return sum(
            F.cross_entropy(self.decoder.logits(part), own, reduction="sum").item()
            for part, own in parts
        )

    def _first_cache(self, row: Continuation, caches: dict[Continuation, Cache]) -> Cache:
        """Texts with one prompt read it once."""
        for other, cache in caches.items():
            if (
                not other.slides
                and other.window[: len(other.window) - len(other.ids)] == row.window
            ):
                if not cache.length and len(row.window) > 1:
                    self.decoder.read([Reading(cache, row.window[:-1], 0)])
                return cache.copy(len(row.window) - 1)
        needed = len(row.window) + row.remaining - 1
        return self.decoder.new_cache(min(needed, row.rules.positions or needed))

    def _step(self, caches: dict[Continuation, Cache], sampler: Sampler) -> None:
        rows, slides = list(caches), [row.slides for row in caches]
        guesses = [
            _guess(row.window, min(self._guesses, cache.capacity - len(row.window)))
            for row, cache in caches.items()
        ]
        readings = [
            Reading(cache, row.window[cache.length :] + guess, 1 + len(guess))
            for (row, cache), guess in zip(caches.items(), guesses, strict=True)
        ]
        keep = sampler.logits_needed(rows, ahead=max(map(len, guesses)))
        logits = self.decoder.logits(self.decoder.read(readings), keep)

        # A guess that proves right has had its own logits computed already.
        starts = [0, *accumulate(reading.wanted for reading in readings)]
        going, ahead = list(range(len(rows))), 0
        while going:
            own = logits[[starts[i] + ahead for i in going]] if any(guesses) else logits
            for i, token in zip(going, sampler.choose([rows[i] for i in going], own), strict=True):
                rows[i].add(token)
            going = [
                i
                for i in going
                if guesses[i][ahead : ahead + 1] == rows[i].ids[-1:] and not rows[i].finish
            ]
            ahead += 1
        for row, earlier_slides in zip(rows, slides, strict=True):
            caches[row].length = len(row.window) - 1 if row.slides == earlier_slides else 0


def _inherited(caches: list[Cache], search: Search) -> list[Cache]:
    """A beam's first child takes its cache, and the others copy it over those of dead beams."""
    parents = [beam.parent for beam in search.beams]
    spare = [cache for index, cache in enumerate(caches) if index not in parents]
    inherited = []
    for index, parent in enumerate(parents):
        cache = caches[parent]
        if parents.index(parent) == index:
            inherited.append(cache)
        elif spare:
            inherited.append(spare.pop())
            inherited[-1].memory.copy_(cache.memory)
        else:
            inherited.append(cache.copy(cache.length))
    return inherited


def _guess(ids: list[int], count: int) -> list[int]:
    """What followed the last few tokens when they last appeared."""
    for size in _MATCHED_TOKENS if count > 0 else ():
        for end in range(len(ids) - 1, size - 1, -1):
            if ids[end - 1] == ids[-1] and ids[end - size : end] == ids[-size:]:
                return ids[end : end + count]
    return []
