"""Measure the data pipeline on a JSON Lines file of documents, repeated to each size.

python benchmarks/data.py documents.jsonl [--parts speed memory start]

speed   tokenize and pack, beside the map-and-group of Transformers' run_clm.py; stored size
memory  the peak of `hfgpt2 prepare`, on rows and on one file with no line break
start   a one-step `hfgpt2 train` from a small token file and from a sparse 17 GB one
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from statistics import median

BLOCK_SIZE = 1024
CORES = len(os.sched_getaffinity(0))
LARGE_TOKEN_FILE_BYTES = 17 << 30
PARTS = ("speed", "memory", "start")


def repeat(parts, megabytes, path):
    with path.open("wb") as file:
        for part in cycle(part.encode() for part in parts):
            file.write(part)
            if file.tell() >= megabytes * 1e6:
                return path


def as_rows(documents):
    return [json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents]


def run(*words):
    """The output, seconds and peak megabytes of a Python process."""
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        command = [sys.executable, *map(str, words)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-3000:]}")
    return output, time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def stored_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def stock_side(file, tokenizer, cache, processes):
    """Only the two maps count: neither the time nor the disk that loading the text takes."""
    from datasets import load_dataset

    def group(batch):
        joined = {name: list(chain(*rows)) for name, rows in batch.items()}
        starts = range(0, len(joined["input_ids"]) - BLOCK_SIZE + 1, BLOCK_SIZE)
        blocks = {
            name: [ids[at : at + BLOCK_SIZE] for at in starts] for name, ids in joined.items()
        }
        return blocks | {"labels": blocks["input_ids"].copy()}

    rows = load_dataset("json", data_files=file, cache_dir=cache)["train"]
    text_bytes = stored_bytes(cache)
    options = {"batched": True, "num_proc": processes}
    started = time.perf_counter()
    ids = rows.map(lambda batch: tokenizer(batch["text"]), remove_columns=["text"], **options)
    tokenized_bytes = stored_bytes(cache) - text_bytes
    blocks = ids.map(group, **options)
    seconds = time.perf_counter() - started
    grouped_bytes = stored_bytes(cache) - text_bytes - tokenized_bytes
    return seconds, grouped_bytes / (len(blocks) * BLOCK_SIZE)


def our_side(file, tokenizer, cache):
    """Everything counts: hashing and reading the text, and setting the tokenizer up."""
    import datasets  # noqa: F401 (imports count on neither side)

    from hfgpt2.data.corpus import load_corpus
    from hfgpt2.settings.data import DataSettings

    started = time.perf_counter()
    corpus = load_corpus(
        DataSettings(train_file=(file,)),
        tokenizer,
        max_positions=BLOCK_SIZE,
        vocab_size=len(tokenizer),
        seed=0,
        need_train=True,
        need_validation=False,
        cache_dir=cache,
        token=None,
    )
    return time.perf_counter() - started, stored_bytes(cache) / corpus.description["train_tokens"]


# The stock script can use the cores in two ways. The ratio is to the faster one.
SIDES = {
    "stock, processes": partial(stock_side, processes=CORES),
    "stock, threads": partial(stock_side, processes=None),
    "hfgpt2": our_side,
}


def run_side(options):
    os.environ["TOKENIZERS_PARALLELISM"] = str(options.side != "stock, processes").lower()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    with tempfile.TemporaryDirectory() as cache:
        print(json.dumps(SIDES[options.side](str(options.documents), tokenizer, cache)))


def speed(documents, options, folder):
    file = repeat(as_rows(documents), options.speed_megabytes, folder / "speed.jsonl")
    results = {side: [] for side in SIDES}
    for _ in range(options.rounds):
        for side in SIDES:
            output, _, _ = run(__file__, file, "--side", side, "--tokenizer", options.tokenizer)
            results[side].append(json.loads(output))
    figures = {}
    for side, runs in results.items():
        rates = [file.stat().st_size / 1e6 / seconds for seconds, _ in runs]
        figures[side] = {
            "MB/s": median(rates),
            "slowest": min(rates),
            "fastest": max(rates),
            "bytes a token": runs[0][1],
        }
    stock = max(row["MB/s"] for side, row in figures.items() if side != "hfgpt2")
    return figures | {"ratio": {"times the faster stock": figures["hfgpt2"]["MB/s"] / stock}}


def memory(documents, options, folder):
    shapes = {
        "rows.jsonl": as_rows(documents),
        "one-line.txt": [" ".join(text.split()) + " " for text in documents],
    }
    figures = {}
    for name, parts in shapes.items():
        for megabytes in options.memory_megabytes:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                file, kept = repeat(parts, megabytes, Path(scratch, name)), Path(scratch, "kept")
                output, seconds, peak = run(
                    *("-m", "hfgpt2", "prepare", "--json", "--train_file", file),
                    *("--output_dir", kept / "tokens", "--cache_dir", kept / "cache"),
                    *("--tokenizer_name", options.tokenizer),
                )
                tokens = sum(sidecar["tokens"] for sidecar in json.loads(output).values())
                figures[f"{name}, {megabytes:g} MB"] = {
                    "peak MB": peak,
                    "seconds": seconds,
                    "bytes a token": stored_bytes(kept) / tokens,
                }
    return figures


def start(documents, options, folder):
    sizes = {"1 MB": 1 << 20, "17 GB": LARGE_TOKEN_FILE_BYTES}
    results = {name: [] for name in sizes}
    for _ in range(options.rounds):
        for name, size in sizes.items():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                file = Path(scratch, "train.bin")
                file.touch()
                os.truncate(file, size)
                _, *measures = run(
                    *("-m", "hfgpt2", "train", "--do_train", "--max_steps", 1),
                    *("--train_file", file, "--output_dir", Path(scratch, "model")),
                    *("--model_type", "gpt2", "--config_overrides", "n_layer=1,n_embd=48"),
                    *("--tokenizer_name", options.tokenizer, "--per_device_train_batch_size", 1),
                )
                results[name].append(measures)
    return {
        name: dict(zip(("seconds", "peak MB"), map(median, zip(*runs, strict=True)), strict=True))
        for name, runs in results.items()
    }


def local_tokenizer(name, folder):
    """So that no measured process downloads, or stores a download with its tokens."""
    script = "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1])"
    run("-c", script + ".save_pretrained(sys.argv[2])", name, folder / "tokenizer")
    return str(folder / "tokenizer")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("documents", type=Path, help="JSON Lines with a text column")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--speed_megabytes", type=float, default=100)
    parser.add_argument("--memory_megabytes", nargs="+", type=float, default=[100, 2000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return run_side(options)

    with options.documents.open(encoding="utf-8") as lines:
        documents = [json.loads(line)["text"] for line in lines if line.strip()]
    if sum(map(len, documents)) < 4e6:
        # We tokenize a word once in each 2 MB, so a shorter text would flatter us.
        print("note: under 4 MB of distinct text overstates the speed.", file=sys.stderr)
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        options.tokenizer = local_tokenizer(options.tokenizer, Path(folder))
        for part in (speed, memory, start):
            if part.__name__ in options.parts:
                figures[part.__name__] = part(documents, options, Path(folder))
    if options.json:
        return print(json.dumps(figures, indent=2))
    for part, rows in figures.items():
        for name, row in rows.items():
            print(f"{part:7}{name:24}", "   ".join(f"{v:,.2f} {unit}" for unit, v in row.items()))


if __name__ == "__main__":
    main()
