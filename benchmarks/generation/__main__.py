"""python -m benchmarks.generation --prompts DOCUMENTS --perplexity_file TEXT

Prints Markdown tables. The sides take turns on the same prompts, with the same threads.
Each scores the same tokens of TEXT: the second half of each window, as llama-perplexity does.
"""

import argparse
import json
import math
import statistics
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.generation import llama_cpp
from benchmarks.generation.bandwidth import Bandwidth
from benchmarks.generation.sides import (
    PROMPT_TOKENS,
    CTranslate2,
    Ours,
    Passage,
    Peer,
    Transformers,
)
from hfgpt2.errors import UserError
from hfgpt2.models.sources import quiet

BATCH = len(PROMPT_TOKENS)
WARM_UP_TOKENS = 16


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--model_name_or_path", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=Path, help="a document a line, or .jsonl with `text`")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5, help="each has prompts of its own")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, BATCH])
    parser.add_argument("--perplexity_file", type=Path, help="one text, such as WikiText-2")
    parser.add_argument("--windows", type=int, default=4, help="how many are scored; 0 is all")
    parser.add_argument(
        "--whole_windows",
        action="store_true",
        help="score all but each window's first token, and a short last window; without llama.cpp",
    )
    options = parser.parse_args(argv)
    if not options.prompts and not options.perplexity_file:
        parser.error("give --prompts, --perplexity_file or both")
    return options


def read_prompts(path: Path, tokenizer, count: int) -> list[str]:
    """The starts of the first documents, in varied lengths."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(filter(str.strip, file), count))
    if len(lines) < count:
        raise SystemExit(f"{path}: it has {len(lines)} documents, and {count} are needed.")
    texts = [json.loads(line)["text"] for line in lines] if path.suffix == ".jsonl" else lines
    rows = tokenizer(texts).input_ids
    return [tokenizer.decode(ids[: PROMPT_TOKENS[n % BATCH]]) for n, ids in enumerate(rows)]


def read_passage(options: argparse.Namespace, tokenizer, size: int) -> Passage:
    text = options.perplexity_file.read_text(encoding="utf-8")
    ids = tokenizer(text, verbose=False).input_ids
    shortest, needed = (2, 1) if options.whole_windows else (size, 2)
    starts = range(0, len(ids) - shortest + 1, size)[: options.windows or None]
    if len(ids) < shortest * needed:
        raise SystemExit(
            f"{options.perplexity_file}: it has {len(ids)} tokens, and {shortest * needed} are "
            "needed. --whole_windows takes a shorter text."
        )
    windows = [ids[first : first + size] for first in starts]
    return Passage(text, windows, 1 if options.whole_windows else size // 2 + 1)


def llama_sides(options: argparse.Namespace, model, tokenizer, stack: ExitStack) -> dict:
    if missing := llama_cpp.missing_programs():
        print(f"llama.cpp is left out: the PATH has no {', '.join(missing)}.\n")
        return {}
    if options.whole_windows:
        print("llama.cpp is left out: it cannot score whole windows.\n")
        return {}
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    try:
        files = {form: llama_cpp.exported(folder, form) for form in llama_cpp.FORMATS}
    except UserError as error:
        print(f"llama.cpp is left out: {error}\n")
        return {}
    positions = model.config.max_position_embeddings
    sides = {
        f"llama.cpp, {form}": llama_cpp.LlamaCpp(file, tokenizer, positions, stack)
        for form, file in files.items()
    }
    print(f"{sides['llama.cpp, Q8_0'].describe_build()}\n")
    return sides


def ctranslate2_sides(options: argparse.Namespace, tokenizer, stack: ExitStack) -> dict:
    if not find_spec("ctranslate2"):
        print("CTranslate2 is not installed, and is left out.\n")
        return {}
    from ctranslate2.converters import TransformersConverter

    folder = stack.enter_context(tempfile.TemporaryDirectory())
    try:
        TransformersConverter(options.model_name_or_path).convert(folder, force=True)
    except ValueError as error:  # GPT-Neo, for one
        print(f"CTranslate2 is left out: {error}\n")
        return {}
    return {
        f"CTranslate2, {name}": CTranslate2(folder, tokenizer, kind, stack)
        for name, kind in (("fp32", "float32"), ("int8", "int8"))
    }


def make_sides(options: argparse.Namespace, model, tokenizer, stack: ExitStack) -> dict:
    sides = {"Transformers, fp32": Transformers(model, tokenizer)}
    sides |= ctranslate2_sides(options, tokenizer, stack)
    sides |= llama_sides(options, model, tokenizer, stack)
    return sides | {
        "hfgpt2, fp32": Ours(model, tokenizer),
        "hfgpt2, int8": Ours(model, tokenizer, quantize="int8"),
        "hfgpt2, fp32, guessing 4 tokens": Ours(model, tokenizer, prompt_lookup_num_tokens=4),
    }


class Perplexities:
    """Each side's in its present set-up, as a table's cell, beside that of the first side."""

    def __init__(self, sides: dict, passage: Passage | None) -> None:
        self._sides, self._passage, self._known = sides, passage, {}

    def cell(self, name: str) -> str:
        if not self._passage:
            return ""
        stock, own = self._measure(next(iter(self._sides))), self._measure(name)
        return f"{own:.3f} ({own / stock - 1:+.2%})"

    def _measure(self, name: str) -> float:
        side = self._sides[name]
        if (key := label(name, side)) not in self._known:
            self._known[key] = math.exp(side.loss(self._passage) / self._passage.scored_tokens)
        return self._known[key]


def label(name: str, side) -> str:
    return f"{name} ({side.set_up})" if isinstance(side, Peer) else name


def compare_speed(
    sides: dict,
    batches: list[list[str]],
    count: int,
    bandwidth: Bandwidth,
    perplexities: Perplexities,
) -> None:
    for side in sides.values():
        getattr(side, "tune", side)(batches[0], min(count, WARM_UP_TOKENS))
    timings, bandwidths = {name: [] for name in sides}, []
    for number, prompts in enumerate(batches):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            timings[name].append(sides[name](prompts, count))
        bandwidths.append(bandwidth.measure())

    size, ceiling = len(batches[0]), statistics.median(bandwidths)
    print(f"Batch {size}, {len(batches)} rounds. Memory reads at {ceiling / 1e9:.1f} GB/s.\n")
    print("| Engine | Tokens/s | Times Transformers | Perplexity | Same tokens | Of bandwidth |")
    print("|---|--:|--:|--:|--:|--:|")
    stock = next(iter(timings.values()))
    expected = [ids for timing in stock for ids in timing.ids]
    for name, own in timings.items():
        written = [ids for timing in own for ids in timing.ids]
        assert all(len(ids) == count for ids in written), f"{name} wrote another number of tokens"
        rates = [size * count / timing.seconds for timing in own]
        ratio = statistics.median(a.seconds / b.seconds for a, b in zip(stock, own, strict=True))
        same = sum(a == b for a, b in zip(written, expected, strict=True))
        reads = [timing.bytes_per_second for timing in own if timing.bytes_per_second]
        share = f"{statistics.median(reads) / ceiling:.0%}" if reads else ""
        print(
            f"| {label(name, sides[name])} | {statistics.median(rates):.0f} ({min(rates):.0f} to "
            f"{max(rates):.0f}) | {ratio:.2f} | {perplexities.cell(name)} | "
            f"{same} of {len(expected)} | {share} |"
        )
    print(flush=True)


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model_name_or_path, dtype=torch.float32)
    print(f"{options.model_name_or_path}, threads: {torch.get_num_threads()}\n")
    passage, prompts = None, []
    if options.perplexity_file:
        passage = read_passage(options, tokenizer, model.config.max_position_embeddings)
        print(f"Perplexity: {passage.scored_tokens:,} tokens in {len(passage.windows)} windows.\n")
    if options.prompts:
        needed = options.rounds * max(options.batch_sizes)
        prompts = read_prompts(options.prompts, tokenizer, needed)
    with ExitStack() as stack:
        sides = make_sides(options, model, tokenizer, stack)
        perplexities = Perplexities(sides, passage)
        if not prompts:
            print("| Engine | Perplexity |\n|---|--:|")
            for name, side in sides.items():
                print(f"| {label(name, side)} | {perplexities.cell(name)} |", flush=True)
            return
        bandwidth = Bandwidth()
        for size in options.batch_sizes:
            batches = [prompts[n * size : (n + 1) * size] for n in range(options.rounds)]
            compare_speed(sides, batches, options.max_new_tokens, bandwidth, perplexities)


if __name__ == "__main__":
    with quiet():
        main()
