"""Run one case in a process of its own, and collect its figures."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, astuple
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import psutil

from .cases import LEVERS, OURS, PEERS, Case

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# A machine with no swap stalls for minutes before the kernel kills anything.
MEMORY_FLOOR_BYTES = 400 * 2**20
# Spares the peers their page faults, as hfgpt2 spares itself, though at a cost in memory.
TUNED_ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}
OUT_OF_TIME = "stopped, out of time"


def describe_machine() -> dict:
    output = subprocess.check_output([sys.executable, HERE / "machine.py"], text=True)
    return json.loads(output.splitlines()[-1])


def measure(
    case: Case, machine: dict, scratch: Path, seconds: float = math.inf, launcher: bool = True
) -> dict:
    """Without its `launcher`, DeepSpeed starts sooner and runs the same."""
    is_fp32_on_cpu = (machine["hardware"][:3], case.precision) == ("CPU", "fp32")
    if case.side in ("native", "onednn") and not is_fp32_on_cpu:
        return {"failure": "skipped: only for fp32 on a CPU"}
    if case.side.startswith("trl") and not find_spec("trl"):
        return {"failure": "skipped: trl is not installed"}
    if case.side.startswith("nano") and case.shape.inner:
        return {"failure": "skipped: it has only GPT-2's shape"}
    inputs = scratch / "-".join(map(str, astuple(case.shape)))
    if not inputs.exists():
        shape = json.dumps(asdict(case.shape))
        subprocess.run([sys.executable, HERE / "inputs.py", shape, inputs], check=True)
    output = Path(tempfile.mkdtemp(dir=scratch))
    tuning = TUNED_ALLOCATOR if case.side in PEERS and case.side != "stock" else {}
    if case.side == "stock" and not launcher:
        tuning = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        tuning |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    log = scratch / "log.txt"
    failure = run(command(case, inputs, output, launcher), log, tuning, seconds)
    figures = {"failure": failure} if failure else read_figures(output)
    text = log.read_text(errors="replace")
    if asides := re.findall(r"^note: going on (without .*)\.$", text, re.MULTILINE):
        figures["asides"] = asides
    figures["trials"] = re.findall(r"^(?:Kernels:|Compiled|Replaying) .*", text, re.MULTILINE)
    shutil.rmtree(output)
    return figures


def command(case: Case, inputs: Path, output: Path, launcher: bool = True) -> list[str]:
    start = [sys.executable]
    if launcher and (case.side == "stock" or case.side in OURS):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        start = [
            Path(sys.executable).with_name("deepspeed"),
            "--num_gpus",
            1,
            "--master_port",
            port,
        ]
    if case.side in OURS:
        rates = [f"{name}={case.dropout}" for name in case.shape.dropout_rates]
        flags = {
            "deepspeed": ROOT / "ds_configs" / "zero2.json",
            "model_name_or_path": inputs,
            "train_file": inputs / "train.bin",
            "output_dir": output,
            "config_overrides": ",".join(rates),
            "precision": case.precision,
            "block_size": case.length,
            "per_device_train_batch_size": case.batch,
            "gradient_accumulation_steps": case.accumulation,
            "max_steps": case.steps + 1,
            "logging_steps": 1,
            "save_strategy": "no",
            "sample_tokens": 0,
        }
        words = [word for name, value in flags.items() for word in (f"--{name}", value)]
        rest = [ROOT / "run_clm.py", "--do_train", *words, *OURS[case.side]]
    else:
        script = "lever.py" if case.side in LEVERS else "peer.py"
        script = "nano.py" if case.side.startswith("nano") else script
        rest = [HERE / script, json.dumps(asdict(case)), inputs, output]
    return [str(word) for word in start + rest]


def run(
    words: list[str], log: Path, tuning: dict[str, str] | None = None, seconds: float = math.inf
) -> str | None:
    """Return why the command failed, if it did."""
    deadline = time.monotonic() + seconds
    with log.open("w") as stream:
        process = psutil.Popen(words, stdout=stream, stderr=stream, env=os.environ | (tuning or {}))
    try:
        while process.poll() is None:
            if psutil.virtual_memory().available < MEMORY_FLOOR_BYTES:
                return "out of memory"
            if time.monotonic() > deadline:
                return OUT_OF_TIME
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
    finally:
        if process.poll() is None:
            # The launcher's ranks outlive it unless they are ended one by one.
            family = [*process.children(recursive=True), process]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(family, timeout=10)
    if process.returncode == 0:
        return None
    text = log.read_text(errors="replace")
    print(text[-3000:], file=sys.stderr)
    if re.search(r"out of memory|can't allocate memory", text, re.IGNORECASE):
        return "out of memory"
    # The launcher passes a rank's -9 on as its own exit code.
    if process.returncode % 256 == -9 % 256:
        return "killed, probably for memory"
    return f"failed with exit code {process.returncode}"


def read_figures(output: Path) -> dict:
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    steps = [entry for entry in history if "train_seconds" in entry and "train_loss" not in entry]
    ends = [0, *(entry["train_seconds"] for entry in steps)]
    first, *timed = (end - start for start, end in pairwise(ends))
    return {
        "startup_seconds": json.loads((output / "all_results.json").read_text())["startup_seconds"],
        "first_step_seconds": first,
        "step_seconds": timed,
        "peak_memory_bytes": steps[-1]["peak_memory_bytes"],
    }
