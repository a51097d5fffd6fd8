"""A run's results: Trainer's usual files, and the summary on standard output."""

import json
from pathlib import Path
from typing import Any

from hfgpt2.storage import atomic

Results = dict[str, Any]


def evaluation_results(final: Results | None, first: Results | None = None) -> Results:
    """Under the names that the Transformers script gives them."""
    if final is None:
        return {}
    results = {key: value for key, value in final.items() if key != "step"}
    results["perplexity"] = results.pop("eval_perplexity")
    if first:
        results["initial_eval_loss"] = first["eval_loss"]
        results["initial_perplexity"] = first["eval_perplexity"]
        results["initial_eval_accuracy"] = first["eval_accuracy"]
    return results


def write_results(folder: Path, results: Results) -> None:
    parts = {
        "train": ("train_", "epoch", "total_flos"),
        "eval": ("eval_", "epoch", "perplexity", "initial_"),
    }
    for name, prefixes in parts.items():
        if f"{name}_loss" in results:
            part = {key: value for key, value in results.items() if key.startswith(prefixes)}
            atomic.write_json(folder / f"{name}_results.json", part)
    atomic.write_json(folder / "all_results.json", results)


def print_results(results: Results, *, as_json: bool, sample: str | None = None) -> None:
    if as_json:
        print(json.dumps(results | ({} if sample is None else {"sample": sample}), indent=2))
        return
    rows = {}
    for label, key, form in (
        ("validation loss", "eval_loss", ".4f"),
        ("perplexity", "perplexity", ",.2f"),
        ("accuracy", "eval_accuracy", ".2%"),
    ):
        figures = [format(results[k], form) for k in (f"initial_{key}", key) if k in results]
        rows[label] = " -> ".join(figures)
    if "train_loss" in results:
        rows["training loss"] = (
            f"{results['train_loss']:.4f} (mean of {results['train_steps']} steps)"
        )
        rows["speed"] = f"{results['train_tokens_per_second']:,.0f} tokens/s"
        rows["skipped steps"] = str(results["train_skipped_steps"] or "")
    rows["peak memory"] = f"{results['peak_memory_bytes'] / 2**30:.2f} GiB"
    print(*(f"{label:17}{text}" for label, text in rows.items() if text), sep="\n")
    if sample is not None:
        # A model can write terminal control codes.
        print("\nsample:\n" + "".join(c if c.isprintable() or c in "\n\t" else " " for c in sample))
