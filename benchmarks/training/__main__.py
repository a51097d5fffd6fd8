"""Time hfgpt2 beside its peers, offline, on this machine's GPU or else its CPU.

Each measurement is appended to the results file as it finishes, and the report covers the whole
file. docs/performance.md gives the method.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from .cases import LEVERS, OURS, PEERS, SHAPES, SIDES, plan
from .report import render
from .runner import describe_machine, measure


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=Path("benchmark-results.jsonl"))
    add("--report", action="store_true", help="print the report, and measure nothing")
    add("--parts", nargs="+", choices=SIDES, default=list(SIDES))
    add("--sides", nargs="+", choices=[*OURS, *PEERS, *LEVERS], help="default: all of each part")
    add("--rounds", type=positive, default=3, help="processes for each timed side")
    add("--steps", type=positive, default=5, help="timed steps, after one to warm up")
    add(
        "--precisions", nargs="+", choices=["fp32", "bf16"], help="default: all that the device has"
    )
    add("--dropouts", nargs="+", type=float, help="default: 0.1, and for speed also 0")
    add("--batch", type=positive, help="micro-batch; default: 2, for memory 4, for context 1")
    add("--shape", choices=SHAPES, default="124m")
    add("--layers", type=positive, help="keep this many layers, and that share of the vocabulary")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    return parser


def measure_all(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running side ends too
    os.environ.update(OMP_NUM_THREADS=str(args.threads), HF_HUB_OFFLINE="1")
    machine = describe_machine()
    if lacking := set(args.precisions or ()) - set(machine["ceilings"]):
        sys.exit(f"--precisions: this device has no {lacking.pop()}. Leave the flag out.")
    cases = plan(args, args.precisions or list(machine["ceilings"]))
    with tempfile.TemporaryDirectory() as scratch, args.results.open("a") as results:
        for number, case in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {case}", file=sys.stderr)
            figures = measure(case, machine, Path(scratch))
            print(f"    {figures}", file=sys.stderr)
            record = {"case": asdict(case), "machine": machine, **figures}
            print(json.dumps(record), file=results, flush=True)


if __name__ == "__main__":
    args = build_parser().parse_args()
    if not args.report:
        measure_all(args)
    elif not args.results.exists():
        sys.exit(f"{args.results}: no such file. Run without --report first.")
    print(render([json.loads(line) for line in args.results.read_text().splitlines() if line]))
