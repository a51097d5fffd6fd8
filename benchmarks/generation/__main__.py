"""python -m benchmarks.generation --prompts DOCUMENTS --perplexity_file TEXT

Prints Markdown tables. The sides take turns on the same prompts, with the same threads.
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

from benchmarks.generation.bandwidth import Bandwidth
from benchmarks.generation.sides import PROMPT_TOKENS, CTranslate2, Ours, Transformers
from hfgpt2.inference.stock_engine import StockEngine
from hfgpt2.models.sources import quiet

BATCH = len(PROMPT_TOKENS)
WARM_UP_TOKENS = 16


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--model_name_or_path", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=Path, help="a document a line, or .jsonl with `text`")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument("--singles", type=int, default=8, help="how many prompts run alone")
    parser.add_argument("--batches", type=int, default=3, help=f"how many batches of {BATCH} run")
    parser.add_argument("--perplexity_file", type=Path, help="one text, such as WikiText-2")
    parser.add_argument("--every", type=int, default=1, help="score only every so many windows")
    parser.add_argument("--int8_only", action="store_true", help="leave out fp32's perplexity")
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


def make_sides(options: argparse.Namespace, model, tokenizer, stack: ExitStack) -> dict:
    sides = {"Transformers, fp32": Transformers(model, tokenizer)}
    if find_spec("ctranslate2"):
        from ctranslate2.converters import TransformersConverter

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        TransformersConverter(options.model_name_or_path).convert(folder, force=True)
        for name, kind in ("fp32", "float32"), ("int8", "int8"):
            sides[f"CTranslate2, {name}"] = CTranslate2(folder, tokenizer, kind, stack)
    else:
        print("CTranslate2 is not installed, and is left out.\n")
    return sides | {
        "hfgpt2, fp32": Ours(model, tokenizer),
        "hfgpt2, int8": Ours(model, tokenizer, quantize="int8"),
        "hfgpt2, fp32, guessing 4 tokens": Ours(model, tokenizer, prompt_lookup_num_tokens=4),
    }


def compare_speed(sides: dict, batches: list[list[str]], count: int, bandwidth: Bandwidth) -> None:
    for side in sides.values():
        getattr(side, "tune", side)(batches[0], min(count, WARM_UP_TOKENS))
    timings, bandwidths = {name: [] for name in sides}, []
    for number, prompts in enumerate(batches):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            timings[name].append(sides[name](prompts, count))
        bandwidths.append(bandwidth.measure())

    size, ceiling = len(batches[0]), statistics.median(bandwidths)
    print(f"Batch {size}, {len(batches)} runs. Memory reads at {ceiling / 1e9:.1f} GB/s.\n")
    print("| Engine | Tokens/s | Times Transformers | Same tokens | Of bandwidth |")
    print("|---|--:|--:|--:|--:|")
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
        set_up = f" ({sides[name].set_up})" if isinstance(sides[name], CTranslate2) else ""
        print(
            f"| {name}{set_up} | {statistics.median(rates):.0f} ({min(rates):.0f} to "
            f"{max(rates):.0f}) | {ratio:.2f} | {same} of {len(expected)} | {share} |"
        )
    print(flush=True)


@torch.no_grad()
def compare_perplexity(options: argparse.Namespace, model, tokenizer) -> None:
    """Whole windows that do not overlap, each without its first token."""
    ids = tokenizer(options.perplexity_file.read_text(encoding="utf-8")).input_ids
    size = model.config.max_position_embeddings
    windows = [ids[first : first + size] for first in range(0, len(ids) - 1, size * options.every)]
    tokens = sum(len(window) - 1 for window in windows)
    engines = {"hfgpt2, int8": Ours(model, tokenizer, quantize="int8").generator(1).engine}
    if not options.int8_only:
        engines["Transformers, fp32"] = StockEngine(model, batch_size=1)
    print(f"{len(windows)} windows, {tokens:,} tokens.\n\n| Engine | Perplexity |\n|---|--:|")
    for name, engine in engines.items():
        loss = sum(engine.loss(window[:-1], window[1:]) for window in windows)
        print(f"| {name} | {math.exp(loss / tokens):.3f} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model_name_or_path, dtype=torch.float32)
    print(f"{options.model_name_or_path}, threads: {torch.get_num_threads()}\n")
    if options.perplexity_file:
        compare_perplexity(options, model, tokenizer)
    if not options.prompts:
        return
    count = max(options.singles, BATCH * options.batches)
    prompts = read_prompts(options.prompts, tokenizer, count)
    with ExitStack() as stack:
        sides, bandwidth = make_sides(options, model, tokenizer, stack), Bandwidth()
        for size, runs in (1, options.singles), (BATCH, options.batches):
            if batches := [prompts[n * size : (n + 1) * size] for n in range(runs)]:
                compare_speed(sides, batches, options.max_new_tokens, bandwidth)


if __name__ == "__main__":
    with quiet():
        main()
