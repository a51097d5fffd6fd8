"""python -m benchmarks.stream documents.jsonl

How fast one of eight ranks goes through a stream, when no model holds it up. Every rank reads and
tokenizes all the text, so that is the most that the whole run can take. The documents are repeated
to --megabytes.
"""

import argparse
import json
import tempfile
import time
from itertools import cycle
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer

from benchmarks.data import as_rows
from hfgpt2.data.corpus import load_corpus
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.settings.data import DataSettings

BLOCK_SIZE = 1024
PLAN = BatchPlan(seed=0, micro_batch=16, accumulation=4, rank=0, world_size=8)


def write_files(source: Path, megabytes: float, folder: Path) -> list[Path]:
    with source.open(encoding="utf-8") as lines:
        distinct = cycle([json.loads(line)["text"] for line in lines if line.strip()])
    documents, size = [], 0
    while size < megabytes * 1e6:
        documents.append(next(distinct))
        size += len(documents[-1])
    table, rows, text = (folder / f"train.{suffix}" for suffix in ("parquet", "jsonl", "txt"))
    pq.write_table(pa.table({"text": documents}), table, row_group_size=1000, use_dictionary=False)
    rows.write_text("".join(as_rows(documents)), encoding="utf-8")
    text.write_text("\n\n".join(documents), encoding="utf-8")
    return [table, rows, text]


def measure(file: Path, tokenizer) -> list[float]:
    """An epoch's tokens a second, with its start; then for a second of processor time; then that
    for reading alone, which is the one part that more cores cannot share."""
    corpus = load_corpus(
        DataSettings(train_file=(str(file),), streaming=True),
        tokenizer,
        max_positions=BLOCK_SIZE,
        vocab_size=len(tokenizer),
        seed=0,
        need_train=True,
        need_validation=False,
        cache_dir=str(file.parent / "cache"),
        token=None,
    )
    began, used = time.perf_counter(), time.process_time()
    for step in (steps := corpus.train.steps(PLAN, 0)):
        if step.position["epoch"]:
            break
        tokens = step.position["seen"] * BLOCK_SIZE
        rates = tokens / (time.perf_counter() - began), tokens / (time.process_time() - used)
    steps.close()  # and wait for its threads
    used = time.process_time()
    for _ in corpus.train._windows([0], corpus.train.start):
        pass
    return [*rates, tokens / (time.process_time() - used)]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("documents", type=Path, help="JSON Lines with a text column")
    parser.add_argument("--megabytes", type=float, default=150)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    options = parser.parse_args()
    import datasets  # noqa: F401 (importing it should not count)

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    print("| File | Million tokens/s | For each busy core | Reading alone |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for file in write_files(options.documents, options.megabytes, Path(folder)):
            cells = " | ".join(f"{rate / 1e6:.1f}" for rate in measure(file, tokenizer))
            print(f"| `{file.suffix}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
