"""A run's results: Trainer's usual files, and the summary on standard output."""

import json
from pathlib import Path
from typing import Any

from hfgpt2.storage import atomic
from hfgpt2.tasks.classification.labels import Confusion, label_scores
from hfgpt2.wording import counted

Results = dict[str, Any]

SOURCE_LOSS = "eval_loss_"  # and the name of a source in a mixture
_SCORES = ("eval_loss", "eval_perplexity", "eval_accuracy", "eval_f1")
_MOST_MATRIX_COLUMNS = 12


def evaluation_results(final: Results | None, first: Results | None = None) -> Results:
    """Under the names that the Transformers script gives them."""
    if final is None:
        return {}
    results = {key: value for key, value in final.items() if key != "step"}
    scores = (*_SCORES, *source_losses(final).values())
    results |= {f"initial_{key}": first[key] for key in scores if first and key in first}
    for prefix in ("", "initial_"):
        if f"{prefix}eval_perplexity" in results:
            results[f"{prefix}perplexity"] = results.pop(f"{prefix}eval_perplexity")
    return results


def source_losses(scores: Results) -> dict[str, str]:
    """The key of each source's validation loss, by its name."""
    return {key.removeprefix(SOURCE_LOSS): key for key in scores if key.startswith(SOURCE_LOSS)}


def write_results(folder: Path, results: Results) -> None:
    parts = {
        "train": ("train_", "epoch", "total_flos"),
        "eval": ("eval_", "epoch", "perplexity", "initial_"),
        "test": ("test_",),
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
        *((f"  {name}", key, ".4f") for name, key in source_losses(results).items()),
        ("perplexity", "perplexity", ",.2f"),
        ("accuracy", "eval_accuracy", ".2%"),
        ("macro F1", "eval_f1", ".2%"),
        ("chosen reward", "eval_chosen_reward", "+.4f"),
        ("rejected reward", "eval_rejected_reward", "+.4f"),
        ("test loss", "test_loss", ".4f"),
        ("test accuracy", "test_accuracy", ".2%"),
        ("test macro F1", "test_f1", ".2%"),
    ):
        figures = [format(results[k], form) for k in (f"initial_{key}", key) if k in results]
        rows[label] = " -> ".join(figures)
    if "train_loss" in results:
        rows["training loss"] = (
            f"{results['train_loss']:.4f} (mean of {counted(results['train_steps'], 'step')})"
        )
        rows["speed"] = f"{results['train_tokens_per_second']:,.0f} tokens/s"
        rows["skipped steps"] = str(results["train_skipped_steps"] or "")
    if "best_step" in results:
        ending = ", and the run stopped early" if results.get("stopped_early") else ""
        rows["best step"] = f"{results['best_step']:,}{ending}"
    rows["peak memory"] = f"{results['peak_memory_bytes'] / 2**30:.2f} GiB"
    print(*(f"{label:16} {text}" for label, text in rows.items() if text), sep="\n")
    for title, key in ("validation", "eval_confusion_matrix"), ("test", "test_confusion_matrix"):
        if key in results:
            print(f"\n{title} rows by true label (down) and predicted label (across):")
            print(_confusion_table(results[key]))
    if sample is not None:
        print("\nsample:\n" + _printable(sample))


def _confusion_table(confusion: Confusion) -> str:
    guesses = list(confusion) if len(confusion) <= _MOST_MATRIX_COLUMNS else []
    rows = [["", *guesses, "rows", "precision", "recall", "F1"]]
    for label, scores in label_scores(confusion).items():
        counts = [confusion[label].get(guess, 0) for guess in guesses]
        counts.append(sum(confusion[label].values()))
        rows.append([label, *(f"{n:,}" for n in counts), *(f"{share:.1%}" for share in scores)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if not guesses:
        lines.append("The matrix is too wide to show: all_results.json and --json have it.")
    return _printable("\n".join(lines))


def _printable(text: str) -> str:
    """A model, or a label, can hold terminal control codes."""
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)
