"""Each side turns a batch of prompts into exactly so many greedy tokens, and times that.

Its `loss` is the sum over a passage's scored tokens, by its own arithmetic.
"""

import json
import os
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hfgpt2.inference.generation import Generator, choose_engine
from hfgpt2.kernels.native.decoding.decoder import Reading
from hfgpt2.settings.commands.generation import DecodingSettings, SamplingSettings

PROMPT_TOKENS = (8, 48, 24, 64, 16, 40, 32, 56)
# It packs its weights only for MKL, which it takes by itself only on Intel's processors.
_PACKED = {"CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}
_PEER_SET_UPS = {"its own choice": _PACKED, "MKL": _PACKED | {"CT2_USE_MKL": "1"}}


class Timing(NamedTuple):
    ids: list[list[int]]
    seconds: float
    bytes_per_second: float | None = None


class Passage(NamedTuple):
    """The first windows of a text. In each, the tokens from `first_scored` on count."""

    text: str
    windows: list[list[int]]
    first_scored: int

    @property
    def scored_tokens(self) -> int:
        return sum(len(window) - self.first_scored for window in self.windows)

    def loss(self, last_logits) -> float:
        """`last_logits(ids, count)` gives those of the last `count` places."""
        total = 0.0
        for window in self.windows:
            targets = torch.tensor(window[self.first_scored :])
            logits = last_logits(window[:-1], len(targets))
            total += F.cross_entropy(logits, targets, reduction="sum").item()
        return total


class Transformers:
    def __init__(self, model, tokenizer) -> None:
        self._model, self._tokenizer = model, tokenizer

    @torch.inference_mode()
    def __call__(self, prompts: list[str], count: int) -> Timing:
        start = time.perf_counter()
        inputs = self._tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        ids = self._model.generate(
            **inputs.to(self._model.device),
            max_new_tokens=count,
            min_new_tokens=count,
            do_sample=False,
            use_cache=True,
            pad_token_id=self._tokenizer.pad_token_id,
        )[:, -count:].tolist()
        return Timing(ids, time.perf_counter() - start)

    @torch.inference_mode()
    def loss(self, passage: Passage) -> float:
        return passage.loss(
            lambda ids, count: self._model(torch.tensor([ids]), logits_to_keep=count).logits[0]
        )


class Ours:
    def __init__(self, model, tokenizer, **decoding) -> None:
        self._model, self._tokenizer, self._generators = model, tokenizer, {}
        self._decoding = DecodingSettings(**decoding)
        self._engine = choose_engine(model, self._decoding)

    def generator(self, count: int) -> Generator:
        if count not in self._generators:
            sampling = SamplingSettings(max_new_tokens=count, min_new_tokens=count, temperature=0)
            self._generators[count] = Generator(
                self._engine, self._model, self._tokenizer, sampling
            )
        return self._generators[count]

    def __call__(self, prompts: list[str], count: int) -> Timing:
        generator, start = self.generator(count), time.perf_counter()
        rows = [generator.start(prompt, number) for number, prompt in enumerate(prompts)]
        generator.run(rows)
        seconds, rate = time.perf_counter() - start, None
        if hasattr(self._engine, "decoder") and not self._decoding.prompt_lookup_num_tokens:
            config = self._model.config
            cached = sum(len(row.window) - count / 2 for row in rows)  # in the average step
            cache_bytes = cached * config.num_hidden_layers * 2 * config.hidden_size * 4
            step_seconds = (rows[-1].seconds - rows[-1].first_token_seconds) / (count - 1)
            rate = (self._engine.decoder.packed_bytes + cache_bytes) / step_seconds
        return Timing([row.ids for row in rows], seconds, rate)

    def loss(self, passage: Passage) -> float:
        decoder = self._engine.decoder
        return passage.loss(
            lambda ids, count: decoder.logits(
                decoder.read([Reading(decoder.new_cache(len(ids)), ids, count)])
            )
        )


class Peer(ABC):
    """An engine in a process of its own, which can be set up in several ways."""

    def __init__(self, set_ups: list[str], stack: ExitStack) -> None:
        self._set_ups, self.set_up = set_ups, set_ups[0]
        self._running = stack.enter_context(ExitStack())

    def tune(self, prompts: list[str], count: int) -> None:
        """Go on with its fastest set-up for this batch, warmed up."""
        trials = []
        for name in self._set_ups:
            self._restart(name, len(prompts))
            trials += [(self(prompts, count).seconds, name) for _ in range(2)]
        self._restart(min(trials)[1], len(prompts))
        self(prompts, count)

    def _restart(self, set_up: str, batch: int) -> None:
        self._running.close()
        self.set_up = set_up
        self._start(batch)

    @abstractmethod
    def _start(self, batch: int) -> None: ...

    @abstractmethod
    def __call__(self, prompts: list[str], count: int) -> Timing: ...


class CTranslate2(Peer):
    def __init__(self, folder: str, tokenizer, compute_type: str, stack: ExitStack) -> None:
        # On AMD's processors MKL's int8 is ten times slower, too slow even to try each time.
        super().__init__(list(_PEER_SET_UPS)[: 1 if compute_type == "int8" else None], stack)
        script, threads = Path(__file__).with_name("peer.py"), str(torch.get_num_threads())
        self._command = [sys.executable, script, folder, compute_type, threads]
        self._tokenizer = tokenizer
        self._start(1)

    def __call__(self, prompts: list[str], count: int) -> Timing:
        return Timing(*self._ask([self._tokenizer.tokenize(prompt) for prompt in prompts], count))

    def loss(self, passage: Passage) -> float:
        scores = self._ask([*map(self._tokenizer.convert_ids_to_tokens, passage.windows)], None)
        assert [len(own) + 1 for own in scores] == [*map(len, passage.windows)]
        return -sum(sum(own[passage.first_scored - 1 :]) for own in scores)

    def _ask(self, tokens: list[list[str]], count: int | None) -> list:
        print(json.dumps([tokens, count]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def _start(self, batch: int) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | _PEER_SET_UPS[self.set_up]
        self._process = self._running.enter_context(
            subprocess.Popen(self._command, env=env, **pipes)
        )
