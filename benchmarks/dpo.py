"""Preference tuning against trl's DPOTrainer, each side in a process of its own.

    python benchmarks/dpo.py pairs.jsonl

It draws a few batches from each file, and times one pass over those very pairs after a step of
warm-up. A side that scores the pairs with the starting model beforehand is charged for that too.
Precision, threads, optimizer and global batch are the same on every side, and dropout is off.
The files are JSON Lines of `prompt`, `chosen` and `rejected`. trl must be importable.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from sft import LONGEST_LINE, OURS, ROOT, read_rows, write_rows
from training.runner import TUNED_ALLOCATOR, read_figures, run

SIDES = {
    OURS: "hfgpt2",
    "trl": "trl, as users run it (a second model, checkpointing)",
    "trl_precomputed": "trl, scores computed first, no checkpointing",
    "trl_unpadded": "The same, a pair at a time, which pads least",
}
SCORING = "scoring_seconds.json"


def timed(function: Callable, output: Path) -> Callable:
    def call(*args, **kwargs):
        began = time.perf_counter()
        result = function(*args, **kwargs)
        (output / SCORING).write_text(json.dumps(time.perf_counter() - began))
        return result

    return call


def train_ours(case: dict, output: Path) -> None:
    from hfgpt2.cli import main
    from hfgpt2.tasks.dpo import task

    task.fill_references = timed(task.fill_references, output)  # it loads the model too
    flags = {
        "task": "dpo",
        "model_name_or_path": case["model"],
        "train_file": case["rows"],
        "output_dir": output,
        "precision": case["precision"],
        "per_device_train_batch_size": case["batch"],
        "max_steps": case["steps"],
        "learning_rate": 1e-6,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    main(["train", "--do_train", "--overwrite_cache", *words, *case["flags"]])


def train_trl(case: dict, output: Path) -> None:
    import torch
    from datasets import Dataset
    from training.peer import train
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    DPOTrainer._precompute_ref_logps = timed(DPOTrainer._precompute_ref_logps, output)
    tokenizer = AutoTokenizer.from_pretrained(case["model"])
    tokenizer.chat_template = (
        tokenizer.chat_template or (ROOT / "chat_templates" / "plain.jinja").read_text()
    )
    parts = case["batch"] if case["side"] == "trl_unpadded" else 1
    best = {"activation_checkpointing": False, "precompute_ref_log_probs": True}
    config = DPOConfig(
        output_dir=str(output),
        model_init_kwargs={"dtype": torch.float32},
        max_steps=case["steps"],
        per_device_train_batch_size=case["batch"] // parts,
        gradient_accumulation_steps=parts,
        max_length=LONGEST_LINE,
        train_sampling_strategy="sequential",
        bf16=case["precision"] == "bf16",
        fp16=case["precision"] == "fp16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        **({} if case["side"] == "trl" else best),
    )
    rows = Dataset.from_list(read_rows(Path(case["rows"])))
    train(DPOTrainer(case["model"], None, config, None, rows, None, tokenizer), output)


def measure(case: dict, count: int, scratch: Path) -> dict:
    output = Path(tempfile.mkdtemp(dir=scratch))
    words = [sys.executable, __file__, "side", json.dumps(case), str(output)]
    tuning = None if case["side"] in (OURS, "trl") else TUNED_ALLOCATOR
    if failure := run(words, scratch / "log.txt", tuning):
        return {"failure": failure}
    figures = read_figures(output)
    scoring = 0.0 if case["side"] == "trl" else json.loads((output / SCORING).read_text())
    seconds = scoring + sum(figures["step_seconds"])
    return figures | {"scoring_seconds": scoring, "pairs_per_second": count / seconds}


def table_row(side: str, figures: dict, ours: dict) -> str:
    if "failure" in figures:
        return f"| {SIDES[side]} | {figures['failure']} | | |"
    rate, our_rate = figures["pairs_per_second"], ours.get("pairs_per_second")
    ratio = f"{our_rate / rate:.2f} times" if our_rate and side != OURS else ""
    return f"| {SIDES[side]} | {rate:.2f} | {ratio} | {figures['peak_memory_bytes'] / 2**30:.2f} |"


def speed(args: argparse.Namespace, flags: list[str], scratch: Path) -> dict:
    shared = {name: getattr(args, name) for name in ("model", "batch", "precision")}
    results = {}
    for file in args.files:
        rows = [row for row in read_rows(file) if row["chosen"] != row["rejected"]]
        rows = random.Random(0).sample(rows, args.steps * args.batch)
        case = shared | {"rows": write_rows(scratch / "rows.jsonl", rows), "flags": flags}
        print(f"\n{file.name}: {args.steps} steps of {args.batch} pairs, {args.precision}\n")
        print("| Set-up | Pairs/s | hfgpt2 is faster by | Peak GiB |\n|---|--:|--:|--:|")
        found = results[file.name] = {}
        for side in args.sides:
            # The step after the pass repeats the one of warm-up.
            own = case | {"side": side, "steps": args.steps + 1}
            found[side] = measure(own, len(rows), scratch)
            print(table_row(side, found[side], found.get(OURS, {})), flush=True)
    return results


def main() -> None:
    if sys.argv[1:2] == ["side"]:
        case = json.loads(sys.argv[2])
        return (train_ours if case["side"] == OURS else train_trl)(case, Path(sys.argv[3]))
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other flags go to hfgpt2 train.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--json", type=Path, help="a file for all the figures")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        results = speed(args, flags, Path(folder))
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if any("failure" in figures for found in results.values() for figures in found.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
