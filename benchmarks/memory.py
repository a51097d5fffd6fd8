"""Measure the peak memory of real `hfgpt2 train` runs, beside what `hfgpt2 plan` predicts.

    python -m benchmarks.memory held_out calibration

Measurements are kept in the --results file, and only the missing ones are run.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.memory_cases import CALIBRATION, CONSTANTS, HELD_OUT, Case
from benchmarks.memory_inputs import train_flags, write_config, write_rows, write_weights
from hfgpt2.commands.plan import make_report
from hfgpt2.planning.cards import GIB, plain_name

GROUPS = {"held_out": HELD_OUT, "calibration": CALIBRATION, "constants": CONSTANTS}
RESULTS = Path(__file__).with_name("memory_cpu.json")
TOLERANCE = 0.1


def predict(case: Case, scratch: Path, card: str = "CPU") -> int:
    write_config(case.shape, scratch)
    flags = train_flags(case, scratch, on_cpu=card == "CPU")
    report, _ = make_report([*flags, "--hardware", f"{case.ranks}x{card}"])
    return report.given.memory.peak_bytes


def measure(case: Case, scratch: Path) -> int:
    """Each rank is a new interpreter: a forked one would not count the libraries' pages."""
    write_weights(case.shape, scratch)
    write_rows(case, scratch)
    output = Path(tempfile.mkdtemp(dir=scratch))
    flags = train_flags(case, scratch, on_cpu=not torch.cuda.is_available())
    words = [*flags, "--output_dir", str(output / "run"), "--json"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    group |= {"WORLD_SIZE": case.ranks, "LOCAL_WORLD_SIZE": case.ranks}
    ranks = []
    with (output / "log").open("w") as log:
        for rank in range(case.ranks):
            place = group | {"RANK": rank, "LOCAL_RANK": rank} if case.ranks > 1 else {}
            environment = os.environ | {name: str(value) for name, value in place.items()}
            command = [sys.executable, "-m", "hfgpt2", "train", *words]
            ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    failed = ranks[0].wait()
    for process in ranks[1:]:
        if failed:
            process.kill()
        process.wait()
    if failed:
        sys.exit(f"{case} failed:\n{(output / 'log').read_text()}")
    peak = json.loads((output / "run" / "all_results.json").read_text())["peak_memory_bytes"]
    shutil.rmtree(output)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    on_gpu = torch.cuda.is_available()
    parser.add_argument("--results", type=Path, default="memory_gpu.json" if on_gpu else RESULTS)
    options = parser.parse_args()
    card = plain_name(torch.cuda.get_device_name()) if on_gpu else "CPU"
    most_ranks = torch.cuda.device_count() if on_gpu else sys.maxsize
    measured = json.loads(options.results.read_text()) if options.results.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        for group in options.groups:
            print(f"\n{group}\n\n| Model | Ranks x batch x length | Flags | Predicted GiB ", end="")
            print("| Measured GiB | Error |\n|---|---|---|--:|--:|--:|")
            errors = []
            for case in (case for case in GROUPS[group] if case.ranks <= most_ranks):
                predicted = predict(case, Path(scratch), card)
                if str(case) not in measured:
                    measured[str(case)] = measure(case, Path(scratch))
                    options.results.write_text(json.dumps(measured, indent=2) + "\n")
                peak = measured[str(case)]
                errors.append(predicted / peak - 1)
                print(
                    f"| {case.shape}{', new' * case.from_scratch} "
                    f"| {case.ranks} x {case.batch} x {case.length} "
                    f"| {f'`{case.flags}`' if case.flags else ''} "
                    f"| {predicted / GIB:.2f} | {peak / GIB:.2f} | {errors[-1]:+.1%} |",
                    flush=True,
                )
            sizes = [abs(error) for error in errors]
            print(
                f"\n{sum(size <= TOLERANCE for size in sizes)} of {len(sizes)} are within "
                f"{TOLERANCE:.0%}; mean {sum(sizes) / len(sizes):.1%}, worst {max(sizes):.1%}."
            )


if __name__ == "__main__":
    main()
