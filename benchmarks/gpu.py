"""Check hfgpt2 on this machine's GPU: `make gpu`.

It times GPT-2 124M beside stock Trainer and runs the GPU tests, offline and on random weights. The
most important things come first, and the report is written again after each of them.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.training import runner
from benchmarks.training.cases import SHAPES, Case
from benchmarks.training.report import render

TESTS = "tests"
_STEPS = 40
# Stock Trainer's logits decide what fits: micro-batch 32 on 80 GiB.
_GIB_FOR_A_ROW = 2.4
_GIB_FOR_A_TEST_WORKER = 2
_LEAST_SECONDS_TO_START = 25


def agenda(machine: dict, shape: str) -> list[Case | str]:
    precision = next(name for name in ("bf16", "fp16") if name in machine["ceilings"])
    rows = min(32, 1 << int(machine["memory_gib"] / _GIB_FOR_A_ROW).bit_length() - 1)
    model = SHAPES[shape]
    usual = Case("speed", "ours", model, precision, 0.1, min(8, rows), model.positions, _STEPS)
    large = replace(usual, dropout=0.0, batch=rows, accumulation=2, steps=_STEPS // 2)
    return [
        *(replace(large, side=side) for side in ("ours_fastest", "stock")),
        *(replace(usual, side=side) for side in ("ours", "stock")),
        TESTS,
        *(replace(large, side=side) for side in ("trainer_compiled", "trainer")),
        *(replace(usual, side=side) for side in ("ours_compiled", "trainer", "ours_engine")),
    ]


def run_tests(machine: dict, log: Path, seconds: float) -> tuple[bool, str]:
    workers = min(len(os.sched_getaffinity(0)), int(machine["memory_gib"] / _GIB_FOR_A_TEST_WORKER))
    words = ["-m", "pytest", "-q", "-m", "gpu and not slow", "--tb=short", "--durations=10"]
    words += ["--numprocesses", str(max(1, workers)), "--dist", "worksteal", runner.ROOT / "tests"]
    failure = runner.run([sys.executable, *words], log, {"OMP_NUM_THREADS": "1"}, seconds)
    outcome = re.findall(r"^(?:FAILED|ERROR) .*|^\d+ \w+.* in [\d.]+s.*", log.read_text(), re.M)
    lines = [f"    {line[:200]}" for line in [*outcome, *filter(None, [failure])]]
    return not failure, "\n".join(["### Tests", "", *lines, "", f"{log.name} has their output."])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=9, help="what does not fit is left out")
    parser.add_argument("--only", nargs="+", help=f"sides of the benchmark, or {TESTS}")
    parser.add_argument("--shape", choices=SHAPES, default="124m")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes - 5
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running side ends too
    os.environ["HF_HUB_OFFLINE"] = "1"
    machine = runner.describe_machine()
    if not machine["hardware"].startswith("GPU"):
        print("PyTorch finds no GPU here. `hfgpt2 doctor` says why.", file=sys.stderr)
        return 2

    items = agenda(machine, args.shape)
    items = [item for item in items if not args.only or getattr(item, "side", item) in args.only]
    records, tests, is_sound = [], [], True
    with tempfile.TemporaryDirectory() as scratch:
        while items and (seconds := deadline - time.monotonic()) >= _LEAST_SECONDS_TO_START:
            item = items.pop(0)
            print(f"{seconds:.0f} s left: {_name(item)}", file=sys.stderr)
            if isinstance(item, Case):
                figures = runner.measure(item, machine, Path(scratch), seconds, launcher=False)
                records.append({"case": asdict(item), "machine": machine, **figures})
                has_failed = figures.get("failure") not in (None, runner.OUT_OF_TIME)
                is_sound &= not (has_failed and item.side.startswith("ours"))
            else:
                has_passed, text = run_tests(machine, args.report.with_suffix(".log"), seconds)
                is_sound &= has_passed
                tests.append(text)
            left = [f"Not run: {'; '.join(map(_name, items))}."] if items else []
            args.report.write_text("\n\n".join([render(records), *tests, *left]) + "\n")
            args.report.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, records)))
    print(args.report.read_text() if records or tests else "Nothing ran. Allow more --minutes.")
    return 0 if is_sound and (records or tests) else 1


def _name(item: Case | str) -> str:
    return f"{item.side} at micro-batch {item.batch}" if isinstance(item, Case) else item


if __name__ == "__main__":
    sys.exit(main())
