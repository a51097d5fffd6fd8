"""Preference tuning against trl's DPOTrainer, each side in a process of its own.

    python benchmarks/dpo.py pairs.jsonl

It draws a few batches from each file, and times one pass over those very pairs after a step of
warm-up. A side that scores the pairs with the starting model beforehand is charged for that too.
Precision, threads, optimizer and global batch are the same on every side, and dropout is off.
With --rounds, the sides take turns, and the table gives medians and ranges.
The files are JSON Lines of `prompt`, `chosen` and `rejected`. trl must be importable.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rounds import LONGEST_LINE, OURS, ROOT, Contest, add_arguments, compare, read_rows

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


def scoring_seconds(case: dict) -> float:
    return 0.0 if case["side"] == "trl" else json.loads(Path(case["output"], SCORING).read_text())


CONTEST = Contest(
    SIDES,
    "pairs",
    command=lambda case: [sys.executable, __file__, "side", json.dumps(case)],
    is_usable=lambda row: row["chosen"] != row["rejected"],
    other_seconds=scoring_seconds,
)


def main() -> None:
    if sys.argv[1:2] == ["side"]:
        case = json.loads(sys.argv[2])
        return (train_ours if case["side"] == OURS else train_trl)(case, Path(case["output"]))
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other flags go to hfgpt2 train.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_arguments(parser, CONTEST)
    args, flags = parser.parse_known_args()
    compare(CONTEST, args, flags=flags)


if __name__ == "__main__":
    main()
