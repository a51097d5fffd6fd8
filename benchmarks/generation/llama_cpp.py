"""llama.cpp: llama-server writes the texts, and llama-perplexity scores."""

import json
import math
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing, redirect_stdout, suppress
from http.client import HTTPConnection
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.generation.sides import Passage, Peer, Timing
from hfgpt2.commands import export
from hfgpt2.publishing.gguf import tensors

PROGRAMS = ("llama-server", "llama-perplexity", "llama-tokenize")
FORMATS = {
    "fp32": ["--dtype", "float32"],
    "Q8_0": ["--quantize", "int8"],  # every matrix, as llama.cpp's own tools write it
    "Q8_0 as hfgpt2 exports it": ["--quantize", "int8"],
}
_SET_UPS = {
    "flash attention": ["-fa", "on"],
    "flash attention, one cache": ["-fa", "on", "-kvu"],
    "plain attention": ["-fa", "off"],
    "fp32 cache": ["-fa", "off", "-ctk", "f32", "-ctv", "f32"],
}
_PATIENCE_SECONDS = 600


def missing_programs() -> list[str]:
    return [name for name in PROGRAMS if not shutil.which(name)]


def exported(model_folder: Path, form: str) -> Path:
    output = model_folder.with_name(form)
    words = [str(model_folder), "--output_format", "gguf", "--output_dir", str(output)]
    with redirect_stdout(StringIO()), ExitStack() as stack:
        if form == "Q8_0":
            stack.enter_context(patch.dict(tensors.FLOATS, {torch.float16: tensors.INT8}))
        export.main([*words, *FORMATS[form]])
    return output / "model.gguf"


def _run(*words) -> subprocess.CompletedProcess:
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{words[0]} failed:\n{done.stderr[-2000:]}")
    return done


class LlamaCpp(Peer):
    def __init__(self, file: Path, tokenizer, positions: int, stack: ExitStack) -> None:
        super().__init__(list(_SET_UPS), stack)
        self._file, self._tokenizer, self._positions = file, tokenizer, positions
        self._log = file.with_name("server.log")

    def describe_build(self) -> str:
        """Some packages, such as conda-forge's, are built without AVX2, and are far slower."""
        self._start(1, "--verbose")  # newer versions say it only then
        self._running.close()
        found = re.search(r"system_info:.*CPU : (.*)", self._log.read_text(errors="replace"))
        features = re.findall(r"(\w+) = 1", found[1] if found else "")
        line = f"llama.cpp is built with: {', '.join(features) or 'it does not say'}."
        if torch.backends.cpu.get_cpu_capability().startswith("AVX") and "AVX2" not in features:
            line += " This processor has AVX2, so that is UNFAIR to it. Build it from source."
        return line

    def __call__(self, prompts: list[str], count: int) -> Timing:
        start = time.perf_counter()
        request = {
            "prompt": self._tokenizer(prompts).input_ids,
            "n_predict": count,
            "ignore_eos": True,
            "samplers": ["top_k"],  # its cheapest way to the best token
            "top_k": 1,
            "cache_prompt": False,
            "return_tokens": True,
        }
        answer = self._ask("POST", "/completion", json.dumps(request))
        seconds = time.perf_counter() - start
        if "error" in answer:
            raise SystemExit(f"llama-server failed: {answer['error']}")
        rows = answer if isinstance(answer, list) else [answer]
        return Timing([row["tokens"] for row in sorted(rows, key=lambda r: r["index"])], seconds)

    def loss(self, passage: Passage) -> float:
        size, count = len(passage.windows[0]), len(passage.windows)
        text = self._file.with_name("passage.txt")
        text.write_bytes(passage.text.encode())
        source = "-f", text, "--no-escape"
        ids = _run(
            "llama-tokenize", "-m", self._file, *source, "--ids", "--no-parse-special"
        ).stdout
        if json.loads(ids)[: size * count] != [n for window in passage.windows for n in window]:
            raise SystemExit("llama.cpp splits --perplexity_file into other tokens. Take another.")
        shape = "-c", size, "-b", size, "--chunks", count
        done = _run("llama-perplexity", *self._flags(), *source, *shape)
        perplexity = re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
        if not perplexity:
            raise SystemExit(f"llama-perplexity gave no figure:\n{done.stderr[-2000:]}")
        return math.log(float(perplexity[1])) * passage.scored_tokens

    def _flags(self) -> list:
        return ["-m", self._file, "-t", torch.get_num_threads(), *_SET_UPS[self.set_up]]

    def _start(self, batch: int, *more: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        words = ["llama-server", *self._flags(), "--host", "127.0.0.1", "--port", self._port]
        words += ["-np", batch, "-c", batch * self._positions, "--cache-ram", 0, "-ngl", 0, *more]
        with self._log.open("w") as stream:
            server = subprocess.Popen([*map(str, words)], stdout=stream, stderr=stream)
        self._running.enter_context(server)
        self._running.callback(server.kill)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                if "error" not in self._ask("GET", "/health"):
                    return
            time.sleep(0.05)
        log = self._log.read_text(errors="replace")
        raise SystemExit(f"llama-server did not start:\n{log[-2000:]}")

    def _ask(self, method: str, path: str, body: str | None = None):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=_PATIENCE_SECONDS)) as server:
            server.request(method, path, body)
            return json.load(server.getresponse())
