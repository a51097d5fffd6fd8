"""Kill real runs at random moments, restart them, and compare the result with an unbroken run's.

    python -m scripts.kill_and_resume --kills 50

Each run trains a tiny model with dropout under the `deepspeed` launcher and saves after every
step, so that kills land inside saves too. A kill takes all of a run's processes, or one rank.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from hfgpt2.storage import atomic, manifest
from tests.support import launch, runs, tiny

LAYOUTS = [(1, "zero2"), (2, "zero2"), (1, "zero3"), (2, "zero3")]
STEPS = 24


def flags(folder: Path, out: Path, ranks: int, engine: str) -> list:
    return runs.flags(
        *(folder / "model", folder / "train.txt", out, "--deepspeed", engine),
        *("--max_steps", STEPS, "--save_steps", 1, "--save_total_limit", 1),
        *("--per_device_train_batch_size", 4 // ranks, "--do_eval", "--eval_steps", 5),
        "--overwrite_output_dir",
    )


def kill_at_random(run: launch.Launched, out: Path, ranks: int, chance: random.Random) -> str:
    """Return what the run was doing."""
    # Importing takes most of a start and writes nothing, so moments count from a later line.
    line = chance.choices(
        ["Train data", "Kernels:", ": loss ", f"step {STEPS}: loss"], [1, 1, 7, 1]
    )
    run.wait_for(lambda: line[0] in run.read() or run.has_ended())
    time.sleep(chance.uniform(0, 1))
    if run.has_ended():
        return "ended"
    if ranks > 1 and chance.random() < 0.5 and (living := run.ranks()):
        chance.choice(living).kill()
        run.wait_for(run.has_ended)
    run.kill()
    if any(map(atomic.is_leftover, out.glob("*"))):
        return "saving"
    if f"step {STEPS}: loss" in run.read():
        return "finishing"
    return "training" if ": loss " in run.read() else "starting"


def check_layout(
    folder: Path, ranks: int, engine: str, kills: int, chance: random.Random
) -> Counter:
    """Kill runs until `kills` have landed. Each is restarted until it ends."""
    whole, tally = folder / f"{engine}-{ranks}", Counter()
    with launch.Launched(flags(folder, whole, ranks, engine), ranks) as run:
        assert run.launcher.wait() == 0, run.read()
    runs_ended = 0
    while tally.total() < kills:
        out, phase = folder / f"{whole.name}-{runs_ended}", None
        while phase != "ended":
            with launch.Launched(flags(folder, out, ranks, engine), ranks) as run:
                phase = (
                    kill_at_random(run, out, ranks, chance) if tally.total() < kills else "ended"
                )
                if phase == "ended":
                    assert run.launcher.wait() == 0, run.read()
                    continue
            tally[phase] += 1
            print(f"{whole.name}: killed while {phase}", file=sys.stderr)
            for checkpoint in out.glob("checkpoint-*"):
                assert not manifest.damage(checkpoint), checkpoint
        kernels = [launch.read_json(side / "run.json")["kernels"] for side in (out, whole)]
        assert kernels[0] == kernels[1], kernels
        assert runs.same_weights(out, whole), f"{out} differs from the unbroken run"
        for key in ("loss", "eval_loss"):
            assert runs.history(out, key) == runs.history(whole, key), f"{out}: {key} differs"
        runs_ended += 1
    print(f"{engine}, ranks: {ranks}. Kills: {dict(tally)}. Identical runs: {runs_ended}.")
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, total = random.Random(args.seed), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny.gpt2(dropout=0.1, n_embd=256).save_pretrained(folder / "model")
        tiny.tokenizer().save_pretrained(folder / "model")
        (folder / "train.txt").write_text(tiny.prose(12_000), encoding="utf-8")
        for number, layout in enumerate(LAYOUTS):
            share = len(range(number, args.kills, len(LAYOUTS)))
            total += check_layout(folder, *layout, share, chance)
    print(f"All runs ended bit for bit the same, after {total.total()} kills: {dict(total)}.")
