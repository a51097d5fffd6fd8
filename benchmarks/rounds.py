"""What sft.py and dpo.py share: the sides take turns at one pass over the same rows of a file."""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from training.runner import TUNED_ALLOCATOR, read_figures, run

ROOT = Path(__file__).parents[1]
OURS = "hfgpt2"
LONGEST_LINE = 1024


class Contest(NamedTuple):
    sides: dict[str, str]
    unit: str
    """What a row is called."""
    command: Callable[[dict], list[str]]
    is_usable: Callable[[dict], bool] = bool
    other_seconds: Callable[[dict], float] = lambda case: 0.0
    """What a finished case is charged beyond its steps."""


def read_rows(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def write_rows(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def add_arguments(parser: argparse.ArgumentParser, contest: Contest) -> None:
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--sides", nargs="+", choices=contest.sides, default=list(contest.sides))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1, help="how often each side runs")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--json", type=Path, help="a file for all the figures")


def compare(contest: Contest, args: argparse.Namespace, **shared) -> None:
    """Print a table for each file. `shared` goes into every case."""
    shared |= {name: getattr(args, name) for name in ("model", "batch", "precision")}
    results, failed = {}, False
    for file in args.files:
        rows = [row for row in read_rows(file) if contest.is_usable(row)]
        rows = random.Random(0).sample(rows, args.steps * args.batch)
        found = results[file.name] = {side: [] for side in args.sides}
        print(
            f"\n{file.name}: {args.steps} steps of {args.batch} {contest.unit}, {args.precision}, "
            f"rounds: {args.rounds}\n",
            flush=True,
        )
        for number in range(args.rounds):
            for side in args.sides[:: -1 if number % 2 else 1]:
                # The step after the pass repeats the one of warm-up.
                case = shared | {"side": side, "steps": args.steps + 1}
                found[side].append(measure(contest, case, rows))
                failed |= "failure" in found[side][-1]
        print(table(contest, found), flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if failed:
        sys.exit(1)


def measure(contest: Contest, case: dict, rows: list[dict]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (output := scratch / "output").mkdir()
        case = case | {"rows": write_rows(scratch / "rows.jsonl", rows), "output": str(output)}
        tuning = None if case["side"] in (OURS, "trl") else TUNED_ALLOCATOR
        if failure := run(contest.command(case), scratch / "log.txt", tuning):
            return {"failure": failure}
        figures, other = read_figures(output), contest.other_seconds(case)
    rate = len(rows) / (other + sum(figures["step_seconds"]))
    return figures | {"other_seconds": other, "rows_per_second": rate}


def table(contest: Contest, found: dict[str, list[dict]]) -> str:
    """Medians, with the range of the rates. A side that failed in any round gets no figure."""
    rates = {
        side: [figures["rows_per_second"] for figures in rounds]
        for side, rounds in found.items()
        if not any("failure" in figures for figures in rounds)
    }
    lines = [
        f"| Set-up | {contest.unit.capitalize()}/s | hfgpt2 is faster by | Peak GiB "
        "| Launch to first step, s |",
        "|---|--:|--:|--:|--:|",
    ]
    for side, rounds in found.items():
        if side not in rates:
            failure = next(figures["failure"] for figures in rounds if "failure" in figures)
            lines.append(f"| {contest.sides[side]} | {failure} | | | |")
            continue
        own = rates[side]
        spread = f" ({min(own):.2f} to {max(own):.2f})" if len(own) > 1 else ""
        is_peer = side != OURS and OURS in rates
        ratio = f"{median(rates[OURS]) / median(own):.2f} times" if is_peer else ""
        gib = median(figures["peak_memory_bytes"] for figures in rounds) / 2**30
        start = median(figures["startup_seconds"] for figures in rounds)
        rate = f"{median(own):.2f}{spread}"
        lines.append(f"| {contest.sides[side]} | {rate} | {ratio} | {gib:.2f} | {start:.1f} |")
    return "\n".join(lines)
