"""Instruction and chat tuning against trl's SFTTrainer, each side in a process of its own.

    python benchmarks/sft.py speed e2e.jsonl coffee.jsonl
    python benchmarks/sft.py recipe instructions e2e.jsonl --output_dir output/trl-instructions

`speed` draws a few batches from each file, and times one pass over those very rows after a step of
warm-up. Precision, dropout, threads, optimizer and global batch are the same on every side.
`recipe` trains trl on a recipe's model, batches and schedule, for `hfgpt2 eval` to score.
The files are JSON Lines of `prompt` and `completion`, or of `messages`. trl must be importable.
"""

import argparse
import json
import math
import random
import sys
import tempfile
from pathlib import Path

import yaml
from training.runner import TUNED_ALLOCATOR, read_figures, run

ROOT = Path(__file__).parents[1]
OURS = "hfgpt2"
SIDES = {
    OURS: "hfgpt2",
    "trl": "trl, as users run it (padding, checkpointing)",
    "trl_padding_free": "trl, padding-free, no checkpointing",
    "trl_packed": "trl, packed, no checkpointing",
}
RATES = ("attn_pdrop", "resid_pdrop", "embd_pdrop")
LONGEST_LINE = 1024


def train_trl(case: dict) -> None:
    import torch
    from datasets import Dataset
    from training.peer import train
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    side, batch, steps, output = case["side"], case["batch"], case["steps"], Path(case["output"])
    rates = {} if case["dropout"] is None else dict.fromkeys(RATES, case["dropout"])
    model = AutoModelForCausalLM.from_pretrained(case["model"], dtype=torch.float32, **rates)
    tokenizer = AutoTokenizer.from_pretrained(case["model"])
    rows = Dataset.from_list(read_rows(Path(case["rows"])))
    is_chat = "messages" in rows.column_names
    if is_chat and not tokenizer.chat_template:
        tokenizer.chat_template = (ROOT / "chat_templates" / "plain.jinja").read_text()
    options = {
        "output_dir": str(output),
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        "max_length": min(LONGEST_LINE, model.config.max_position_embeddings),
        "train_sampling_strategy": "sequential",
        "assistant_only_loss": is_chat,
        "bf16": case["precision"] == "bf16",
        "fp16": case["precision"] == "fp16",
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
        **case.get("schedule", {}),
    }
    if side != "trl":
        options["activation_checkpointing"] = False

    def trainer_with(**more) -> SFTTrainer:
        config = SFTConfig(**options | more)
        return SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)

    if side == "trl_packed":
        # Its batch size counts lines. These hold as many tokens a step as the other sides' rows.
        lengths = [len(ids) for ids in trainer_with().train_dataset["input_ids"]]
        tokens = sum(lengths) * batch / len(lengths)
        lines = math.ceil(tokens / LONGEST_LINE)
        width = max(math.ceil(1.03 * tokens / lines), *lengths)
        trainer = trainer_with(packing=True, max_length=width, per_device_train_batch_size=lines)
        trainer.args.max_steps = math.ceil(len(trainer.train_dataset) / lines) + 1
    elif side == "trl_padding_free":
        trainer = trainer_with(padding_free=True, max_length=None)
    else:
        trainer = trainer_with()
    train(trainer, output)
    if "schedule" in case:
        trainer.save_model()


def command(case: dict) -> list[str]:
    if case["side"] != OURS:
        return [sys.executable, __file__, "peer", json.dumps(case)]
    flags = {
        "task": "sft",
        "model_name_or_path": case["model"],
        "train_file": case["rows"],
        "output_dir": case["output"],
        "config_overrides": ",".join(f"{name}={case['dropout']}" for name in RATES),
        "precision": case["precision"],
        "per_device_train_batch_size": case["batch"],
        "max_steps": case["steps"],
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    return [sys.executable, "-m", "hfgpt2", "train", "--do_train", *words, *case["flags"]]


def read_rows(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def write_rows(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def measure(case: dict, count: int, scratch: Path) -> dict:
    case = case | {"output": tempfile.mkdtemp(dir=scratch)}
    tuning = None if case["side"] in (OURS, "trl") else TUNED_ALLOCATOR
    if failure := run(command(case), scratch / "log.txt", tuning):
        return {"failure": failure}
    figures = read_figures(Path(case["output"]))
    return figures | {"rows_per_second": count / sum(figures["step_seconds"])}


def speed(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    shared = {name: getattr(args, name) for name in ("model", "batch", "precision", "dropout")}
    results = {}
    for file in args.files:
        rows = random.Random(0).sample(read_rows(file), args.steps * args.batch)
        case = shared | {"rows": write_rows(scratch / "rows.jsonl", rows), "flags": flags}
        print(f"\n{file.name}: {args.steps} steps of {args.batch} rows, {args.precision}\n")
        print("| Set-up | Rows/s | hfgpt2 is faster by | Peak GiB | Launch to first step, s |")
        print("|---|---|---|---|---|")
        found = results[file.name] = {}
        for side in args.sides:
            # The step after the pass repeats the one of warm-up.
            own = case | {"side": side, "steps": args.steps + 1}
            found[side] = measure(own, len(rows), scratch)
            print(table_row(side, found[side], found.get(OURS, {})), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if any("failure" in figures for found in results.values() for figures in found.values()):
        sys.exit(1)


def table_row(side: str, figures: dict, ours: dict) -> str:
    if "failure" in figures:
        return f"| {SIDES[side]} | {figures['failure']} | | | |"
    rate, our_rate = figures["rows_per_second"], ours.get("rows_per_second")
    ratio = f"{our_rate / rate:.2f} times" if our_rate and side != OURS else ""
    gib, start = figures["peak_memory_bytes"] / 2**30, figures["startup_seconds"]
    return f"| {SIDES[side]} | {rate:.2f} | {ratio} | {gib:.2f} | {start:.1f} |"


def recipe(args: argparse.Namespace, scratch: Path) -> None:
    """The batches are those that hfgpt2 draws with its default seed, in the same order."""
    from hfgpt2.data.order.steps import BatchPlan, permutation

    values = yaml.safe_load((ROOT / "recipes" / f"{args.name}.yaml").read_text())
    rows, batch = read_rows(args.file), values["per_device_train_batch_size"]
    steps = args.steps or values["max_steps"]
    if steps * batch > len(rows):
        sys.exit(f"{args.file}: {steps} steps of {batch} rows are more than one epoch.")
    order = permutation(len(rows), BatchPlan(42, batch, 1, 0, 1), 0)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    case = {
        "side": "trl_padding_free",
        "model": args.model or values["model_name_or_path"],
        "rows": write_rows(scratch / "rows.jsonl", [rows[order(n)] for n in range(steps * batch)]),
        "output": str(args.output_dir),
        "schedule": {name: values[name] for name in ("learning_rate", "warmup_steps")},
    }
    train_trl(case | {"batch": batch, "steps": steps, "precision": "fp32", "dropout": None})
    print(f"trl's model is in {args.output_dir}.")


def main() -> None:
    if sys.argv[1:2] == ["peer"]:
        return train_trl(json.loads(sys.argv[2]))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    timed = commands.add_parser("speed", allow_abbrev=False, help="other flags go to hfgpt2 train")
    timed.add_argument("files", nargs="+", type=Path)
    timed.add_argument("--model", default="openai-community/gpt2")
    timed.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    timed.add_argument("--batch", type=int, default=8)
    timed.add_argument("--steps", type=int, default=5)
    timed.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    timed.add_argument("--dropout", type=float, default=0.1)
    timed.add_argument("--json", type=Path, help="a file for all the figures")
    trained = commands.add_parser("recipe")
    trained.add_argument("name")
    trained.add_argument("file", type=Path)
    trained.add_argument("--output_dir", type=Path, required=True)
    trained.add_argument("--model", help="in place of the recipe's")
    trained.add_argument("--steps", type=int, help="in place of the recipe's")
    args, flags = parser.parse_known_args()
    if flags and args.command != "speed":
        parser.error(f"unknown arguments: {' '.join(flags)}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        return speed(args, flags, scratch) if args.command == "speed" else recipe(args, scratch)


if __name__ == "__main__":
    main()
