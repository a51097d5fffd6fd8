"""The metrics, table and charts of `hfgpt2 compare`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hfgpt2.storage import atomic
from hfgpt2.wording import counted

METRICS = "comparison.json"
TABLE = "comparison.md"
VERSION = 1
LABELS = {"baseline": "Baseline", "stock": "Stock sdpa", "optimized": "Optimized"}

Figures = dict[str, Any]


def _saving(ours: float, theirs: float) -> str:
    return f"{abs(1 - ours / theirs):.0%} {'less' if ours <= theirs else 'more'}"


def _ratio(ours: float, theirs: float) -> str:
    return f"{ours / theirs:.2f} times"


def _difference(ours: float, theirs: float) -> str:
    return f"{ours - theirs:+z.4f}"


# Key: its heading, the unit that it is shown in, its format, and how a gain is put.
_ROWS: dict[str, tuple[str, float, str, Callable[[float, float], str]]] = {
    "epoch_seconds": ("Time per epoch (s)", 1, ",.1f", _saving),
    "tokens_per_second": ("Throughput (tokens/s)", 1, ",.0f", _ratio),
    "eval_loss": ("Validation loss", 1, ".4f", _difference),
    "peak_memory_bytes": ("Peak memory (GiB)", 2**30, ".2f", _saving),
    "generation_latency_seconds": ("Generation latency (s)", 1, ",.2f", _saving),
    "generation_tokens_per_second": ("Generation throughput (tokens/s)", 1, ",.1f", _ratio),
}
# File: its key in each epoch's figures, its title and its unit.
CHARTS = {
    "throughput.png": ("tokens_per_second", "Training throughput (tokens/s)", 1),
    "validation_loss.png": ("eval_loss", "Validation loss (nats per token)", 1),
    "time.png": ("seconds", "Training time in each epoch (s)", 1),
    "peak_memory.png": ("peak_memory_bytes", "Peak memory so far (GiB)", 2**30),
}


def read_run(folder: Path) -> Figures:
    """The figures of a finished run that logged and evaluated once an epoch."""
    results = json.loads((folder / "all_results.json").read_bytes())
    history = json.loads((folder / "trainer_state.json").read_bytes())["log_history"]
    by_step: dict[int, Figures] = {}
    seconds = 0.0
    for entry in history:
        figures = by_step.setdefault(entry["step"], {"epoch": entry.get("epoch") or 0})
        if "eval_loss" in entry:
            figures["eval_loss"] = entry["eval_loss"]
        elif "loss" in entry:
            figures["seconds"], seconds = entry["train_seconds"] - seconds, entry["train_seconds"]
            figures |= {key: entry[key] for key in ("tokens_per_second", "peak_memory_bytes")}
    epochs = list(by_step.values())
    return {key: results.get(key) for key in (*_ROWS, "train_steps", "train_tokens")} | {
        "epoch_seconds": seconds / epochs[-1]["epoch"],
        "tokens_per_second": results["train_tokens_per_second"],
        "epochs": epochs,
    }


def write_report(folder: Path, setups: dict[str, Figures], conditions: Figures) -> Figures:
    """`setups` holds `read_run`'s figures, or `{"failure": why}`, for each name in LABELS."""
    from hfgpt2.reports.charts import plot_by_epoch

    report = {"version": VERSION, **conditions, "setups": {name: setups[name] for name in LABELS}}
    atomic.write_json(folder / METRICS, report)
    atomic.write_text(folder / TABLE, markdown(report) + "\n")
    for file, (key, title, unit) in CHARTS.items():
        series = {
            label: [(e["epoch"], e[key] / unit) for e in setups[name].get("epochs", ()) if key in e]
            for name, label in LABELS.items()
        }
        plot_by_epoch(series, title, folder / file, bars=key != "eval_loss")
    return report


def markdown(report: Figures) -> str:
    setups = report["setups"]
    ours = setups["optimized"]
    lines = [["", *LABELS.values(), "Against stock", "Against baseline"], ["---", *["--:"] * 5]]
    for key, (heading, unit, style, gain) in _ROWS.items():
        cells = [heading]
        for figures in setups.values():
            value = figures.get(key)
            cells.append("-" if value is None else format(value / unit, style))
        for theirs in setups["stock"], setups["baseline"]:
            cells.append(gain(ours[key], theirs[key]) if ours.get(key) and theirs.get(key) else "-")
        lines.append(cells)
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join([_headline(ours, setups["stock"]), table, _notes(report)])


def _headline(ours: Figures, stock: Figures) -> str:
    if "failure" in ours or "failure" in stock:
        return "There is no headline: it needs both the stock and the optimized run."
    speed, time, memory = (
        _ROWS[key][3](ours[key], stock[key])
        for key in ("tokens_per_second", "epoch_seconds", "peak_memory_bytes")
    )
    return f"**Against stock sdpa: {speed} the throughput, {time} time, {memory} memory.**"


def _notes(report: Figures) -> str:
    setups = report["setups"]
    notes = [
        f"Measured on {report['hardware']}; ranks: {report['ranks']}.",
        f"Baseline is eager attention in fp32; the others run in {report['precision']}.",
    ]
    if done := next((figures for figures in setups.values() if "failure" not in figures), None):
        steps = counted(done["train_steps"], "step")
        notes.append(f"Each run is {steps}, {done['train_tokens']:,} tokens.")
        if (epochs := done["epochs"][-1]["epoch"]) < 1:
            notes.append(f"That is {epochs:.3g} of an epoch, so time per epoch is extrapolated.")
        if done["generation_latency_seconds"]:
            tokens = done["generation_latency_seconds"] * done["generation_tokens_per_second"]
            notes.append(f"Generation is one sample of {counted(tokens, 'token')}.")
    notes += [f"{LABELS[name]}: {f['failure']}." for name, f in setups.items() if "failure" in f]
    return "\n".join(f"- {note}" for note in notes)
