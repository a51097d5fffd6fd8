"""The time that Muon takes to AdamW's best validation loss, and `hfgpt2 tune` against a full sweep.

    python -m benchmarks.time_to_loss corpus.jsonl                   # about 25 minutes on one core
    python -m benchmarks.time_to_loss corpus.jsonl --parts report

Each run is appended to --results when it ends, and one that is there already is not made again.
Only `tune` and `timing` need an idle machine.
Further flags go to every run, so start a new file with them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from hfgpt2.commands.train import choose_allocator
from hfgpt2.parallel.borrowing import borrowed_process
from hfgpt2.reports.charts import BLUE, ORANGE
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.training.train import Caller, train

ADAMW, MUON = "adamw_torch_fused", "muon"
STEPS, SEEDS = 300, (0, 1, 2)
RATES = (2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2)
MUON_RATES, MUON_STEPS = RATES[-3:], range(90, STEPS + 1, 10)
SHAPE = "n_layer=4,n_embd=128,n_head=4,n_positions=128,attn_pdrop=0,resid_pdrop=0,embd_pdrop=0"
FLAGS = f"""--model_type gpt2 --config_overrides {SHAPE} --train_tokenizer 2048 --block_size 128
    --per_device_train_batch_size 16 --precision auto --adam_beta2 0.95 --weight_decay 0.1
    --warmup_steps 0.1 --lr_scheduler_type warmup_stable_decay
    --lr_scheduler_kwargs {{"num_decay_steps":0.3,"decay_type":"linear"}} --max_eval_samples 256
    --logging_steps 10 --save_strategy no --sample_tokens 0 --disable_tqdm"""
PARTS = ("sweep", "timing", "tune", "seeds", "report")


class Benchmark:
    def __init__(self, flags, results):
        self.flags, self.results = flags, results

    def measured(self, how, *case):
        """From the file, or else by `how(words)`, with the seconds that it took."""
        key = [how.__name__, *case]
        lines = self.results.read_text().splitlines() if self.results.exists() else []
        keys = [key, ["as_command", *case]] if how is here else [key]  # the losses are the same
        if found := [row for row in map(json.loads, lines) if row["case"] in keys]:
            return found[0]
        names = ("--optim", "--max_steps", "--seed", "--learning_rate")
        words = [str(word) for pair in zip(names, case, strict=False) for word in pair]
        with tempfile.TemporaryDirectory() as folder:
            began, used = time.perf_counter(), sum(os.times()[:4])
            row = how([*self.flags, *words], Path(folder, "run")) | {"case": key}
            row |= {"wall": time.perf_counter() - began, "cpu": sum(os.times()[:4]) - used}
        with self.results.open("a") as file:
            print(json.dumps(row), file=file)
        print(*key, row.get("loss", ""), file=sys.stderr)
        return row

    def loss(self, *case):
        return self.measured(here, *case)["loss"]

    def adamw_rates(self):
        """The first seed's best three of the whole sweep. The other seeds try those."""
        return sorted(RATES, key=lambda rate: self.loss(ADAMW, STEPS, SEEDS[0], rate))[:3]

    def muon_rate(self):
        return min(MUON_RATES, key=lambda rate: self.loss(MUON, MUON_STEPS[0], SEEDS[0], rate))

    def pairs(self):
        """For each seed, its best AdamW run and the shortest whole Muon run that ends as low."""
        pairs = []
        for seed in SEEDS:
            runs = [(ADAMW, STEPS, seed, each) for each in self.adamw_rates()]
            best = min(runs, key=lambda case: self.loss(*case))
            runs = [(MUON, steps, seed, self.muon_rate()) for steps in MUON_STEPS]
            reached = (case for case in runs if self.loss(*case) <= self.loss(*best))
            pairs.append((best, next(reached, runs[-1])))
        return pairs

    def timed_pairs(self):
        """A step takes as long with any seed and rate, so two pairs give the pace of all."""
        adamw = [(ADAMW, STEPS, SEEDS[-1], rate) for rate in self.adamw_rates()[1:]]
        muon = [(MUON, MUON_STEPS[0], seed, self.muon_rate()) for seed in SEEDS[1:]]
        pairs = zip(adamw, muon, strict=True)
        return [[self.measured(as_command, *case) for case in pair] for pair in pairs]

    def tuned(self):
        return self.measured(tune, ADAMW, STEPS, SEEDS[0])


def here(words, folder):
    settings = resolve_settings([*words, "--output_dir", str(folder)])
    choose_allocator(settings)
    with borrowed_process():
        train(settings, Caller(may_train_again=True))
    return read_run(folder)


def command(*words):
    words = [sys.executable, "-m", "hfgpt2", *map(str, words)]
    return subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout


def as_command(words, folder):
    command("train", *words, "--output_dir", folder)
    return read_run(folder)


def tune(words, folder):
    more = ("--output_dir", folder, "--json", "--learning_rates", *RATES)
    return json.loads(command("tune", *words, *more))


def read_run(folder):
    results = json.loads((folder / "all_results.json").read_bytes())
    log = json.loads((folder / "trainer_state.json").read_bytes())["log_history"]
    curve = [(entry["step"], entry["loss"]) for entry in log if "loss" in entry]
    return {"loss": results["eval_loss"], "seconds": results["train_runtime"], "curve": curve}


def report(benchmark, chart):
    best_three = benchmark.adamw_rates()
    print("| AdamW's rate |", *(f"{rate:g} |" for rate in RATES))
    for seed in SEEDS:
        tried = best_three if seed != SEEDS[0] else RATES
        cells = (
            f"{benchmark.loss(ADAMW, STEPS, seed, r):.3f}" if r in tried else "" for r in RATES
        )
        print(f"| Seed {seed} |", *(f"{cell} |" for cell in cells))

    timed = benchmark.timed_pairs()
    sides = dict(zip((ADAMW, MUON), zip(*timed, strict=True), strict=True))
    pace = {name: fmean(r["seconds"] / r["case"][2] for r in runs) for name, runs in sides.items()}
    around = fmean(run["wall"] - run["seconds"] for pair in timed for run in pair)
    print(f"\nSeconds a step: {pace}. A command takes {around:.1f} s besides its steps.")
    print(
        "| Seed | AdamW's loss | Muon's rate | Steps | Loss | Share of the time | With the rest |"
    )
    for adamw, muon in benchmark.pairs():
        _, steps, seed, rate = muon
        ours, theirs = steps * pace[MUON], STEPS * pace[ADAMW]
        print(
            f"| {seed} | {benchmark.loss(*adamw):.3f} | {rate:g} | {steps} |",
            f"{benchmark.loss(*muon):.3f} | {ours / theirs:.2f} |",
            f"{(ours + around) / (theirs + around):.2f} |",
        )

    sweep = {rate: benchmark.loss(ADAMW, STEPS, SEEDS[0], rate) for rate in RATES}
    tuned, whole = benchmark.tuned(), len(RATES) * (STEPS * pace[ADAMW] + around)
    chosen, seconds = tuned["learning_rate"], tuned["wall"]
    print(f"\ntune chose {chosen:g}: {sweep[chosen] / min(sweep.values()) - 1:.2%} above the best.")
    print(f"It took {seconds:.0f} s, which is {seconds / whole:.2f} of the sweep's {whole:.0f} s.")
    plot(benchmark, pace, chart)


def plot(benchmark, pace, path):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, lines = figure.subplots(), {}
    for case in (case for pair in benchmark.pairs() for case in pair):
        run, (name, steps, *_) = benchmark.measured(here, *case), case
        label, color = ("Muon", BLUE) if name == MUON else ("AdamW at its best rate", ORANGE)
        points = [(step * pace[name], loss) for step, loss in run["curve"]]
        (lines[label],) = axes.plot(*zip(*points, strict=True), color=color, linewidth=1)
        axes.plot(steps * pace[name], run["loss"], "o", color=color, markeredgecolor="black")
    axes.set_title("Training loss (lines) and final validation loss (dots), by seed", loc="left")
    axes.set(xlabel="Seconds of training", ylabel="Nats per token", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(lines.values(), lines, frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--results", type=Path, default=Path("time-to-loss.jsonl"))
    parser.add_argument("--chart", type=Path, default=Path("time_to_loss.png"))
    args, more = parser.parse_known_args()
    benchmark = Benchmark([*FLAGS.split(), "--train_file", args.data, *more], args.results)
    work = {
        "sweep": lambda: (benchmark.adamw_rates(), benchmark.muon_rate()),
        "seeds": benchmark.pairs,
        "tune": benchmark.tuned,
        "timing": benchmark.timed_pairs,
        "report": lambda: report(benchmark, args.chart),
    }
    for part in args.parts:
        work[part]()


if __name__ == "__main__":
    main()
