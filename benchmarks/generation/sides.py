"""Each side turns a batch of prompts into exactly so many greedy tokens, and times that."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from hfgpt2.inference.generation import Generator, choose_engine
from hfgpt2.settings.commands.generation import DecodingSettings, SamplingSettings

PROMPT_TOKENS = (8, 48, 24, 64, 16, 40, 32, 56)
# It packs its weights only for MKL, which it takes by itself only on Intel's processors.
_PACKED = {"CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}
_PEER_SET_UPS = {"its own choice": _PACKED, "MKL": _PACKED | {"CT2_USE_MKL": "1"}}


class Timing(NamedTuple):
    ids: list[list[int]]
    seconds: float
    bytes_per_second: float | None = None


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


class CTranslate2:
    def __init__(self, folder: str, tokenizer, compute_type: str, stack: ExitStack) -> None:
        self._tokenizer, self._running = tokenizer, stack.enter_context(ExitStack())
        script, threads = Path(__file__).with_name("peer.py"), str(torch.get_num_threads())
        self._command = [sys.executable, script, folder, compute_type, threads]
        # On AMD's processors MKL's int8 is ten times slower, too slow even to try each time.
        self._set_ups = list(_PEER_SET_UPS)[: 1 if compute_type == "int8" else None]

    def tune(self, prompts: list[str], count: int) -> None:
        """Go on with its fastest set-up for this batch, warmed up."""
        trials = []
        for name in self._set_ups:
            self._start(name)
            trials += [(self(prompts, count).seconds, name) for _ in range(2)]
        self._start(min(trials)[1])
        self(prompts, count)

    def __call__(self, prompts: list[str], count: int) -> Timing:
        tokens = [self._tokenizer.tokenize(prompt) for prompt in prompts]
        print(json.dumps([tokens, count]), file=self._process.stdin, flush=True)
        return Timing(*json.loads(self._process.stdout.readline()))

    def _start(self, set_up: str) -> None:
        self._running.close()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(self._command, env=os.environ | _PEER_SET_UPS[set_up], **pipes)
        self._process, self.set_up = self._running.enter_context(process), set_up
