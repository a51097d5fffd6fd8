"""Instruction and chat tuning against trl's SFTTrainer, each side in a process of its own.

    python benchmarks/sft.py speed e2e.jsonl coffee.jsonl
    python benchmarks/sft.py recipe instructions e2e.jsonl --output_dir output/trl-instructions

`speed` draws a few batches from each file, and times one pass over those very rows after a step of
warm-up. Precision, dropout, threads, optimizer and global batch are the same on every side.
With --rounds, the sides take turns, and the table gives medians and ranges.
`recipe` trains trl on a recipe's model, batches and schedule, for `hfgpt2 eval` to score.
The files are JSON Lines of `prompt` and `completion`, or of `messages`. trl must be importable.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import yaml
from rounds import LONGEST_LINE, OURS, ROOT, Contest, add_arguments, compare, read_rows, write_rows

SIDES = {
    OURS: "hfgpt2",
    "trl": "trl, as users run it (padding, checkpointing)",
    "trl_padding_free": "trl, padding-free, no checkpointing",
    "trl_packed": "trl, packed, no checkpointing",
}
RATES = ("attn_pdrop", "resid_pdrop", "embd_pdrop")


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
    add_arguments(timed, contest := Contest(SIDES, "rows", command))
    timed.add_argument("--dropout", type=float, default=0.1)
    trained = commands.add_parser("recipe")
    trained.add_argument("name")
    trained.add_argument("file", type=Path)
    trained.add_argument("--output_dir", type=Path, required=True)
    trained.add_argument("--model", help="in place of the recipe's")
    trained.add_argument("--steps", type=int, help="in place of the recipe's")
    args, flags = parser.parse_known_args()
    if args.command == "speed":
        return compare(contest, args, dropout=args.dropout, flags=flags)
    if flags:
        parser.error(f"unknown arguments: {' '.join(flags)}")
    with tempfile.TemporaryDirectory() as folder:
        return recipe(args, Path(folder))


if __name__ == "__main__":
    main()
