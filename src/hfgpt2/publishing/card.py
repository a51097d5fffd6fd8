"""The model card. It names what it shows, so no path, token or training text can slip in."""

import html
import math
import re
from pathlib import Path
from typing import Any

import yaml

from hfgpt2.settings.task import DEFAULT_TASK, DISTILL_FLAGS, TASKS
from hfgpt2.storage import atomic
from hfgpt2.storage.record import RunRecord
from hfgpt2.tasks.base import Card, task_named

NAME = "README.md"
ANY_MODEL = "FOLDER_OR_HUB_ID"

_SETTINGS = (
    "model_type",
    "learning_rate",
    "warmup_steps",
    "optim",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "max_grad_norm",
    "data_weights",
    "max_train_samples",
    "max_eval_samples",
    "max_positions",
    "config_overrides",
    "seed",
    "attention",
    "checkpointing",
)
_LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules")
_DATA = (
    "dataset_config",
    "labels",
    *(
        f"{part}_{what}"
        for part in ("train", "validation", "test")
        for what in ("rows", "rows_cut")
    ),
    "train_documents",
    "train_tokens",
    "train_targets",
    "train_blocks",
    "validation_documents",
    "validation_tokens",
    "validation_targets",
    "validation_blocks",
    "block_size",
    "packing",
)
_RUN = {
    "global_batch": "Blocks per step",
    "schedule": "Learning-rate schedule",
    "precision": "Precision",
    "zero_stage": "ZeRO stage",
    "world_size": "Processes",
    "hardware": "Hardware",
}
_TRAINING_RESULTS = {
    "train_steps": ("Steps", ",.0f"),
    "best_step": ("Step that these weights are from", ",.0f"),
    "train_loss": ("Mean training loss", ".4f"),
    "train_tokens_per_second": ("Tokens per second", ",.0f"),
}


def write_card(folder: str | Path, record: RunRecord, task: str | None = None) -> None:
    atomic.write_text(Path(folder) / NAME, card_text(record, task=task))


def card_text(
    record: RunRecord,
    repo_id: str | None = None,
    task: str | None = None,
    gguf_commands: str | None = None,
) -> str:
    """The card for a run's record. An empty record gives a card that claims nothing about one."""
    base = _hub_id(record.get("base_model"))
    dataset = _hub_id((record.get("data") or {}).get("dataset"))
    settings = record.get("settings") or {}
    kind = _card_of(record, task)
    is_adapter = settings.get("lora_rank") and not record.get("merged")
    metadata = {
        "library_name": "gguf" if gguf_commands else "peft" if is_adapter else "transformers",
        "pipeline_tag": kind.pipeline,
        "tags": ["hfgpt2"],
        "base_model": base,
        "datasets": dataset and [dataset],
    }
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value})
    repo_id = _hub_id(repo_id or settings.get("hub_model_id"))
    usage = (
        "```python\nfrom transformers import pipeline\n\n"
        f'{kind.function} = pipeline("{kind.pipeline}", model="{repo_id or ANY_MODEL}")\n'
        f"print({kind.call})\n```"
    )
    if gguf_commands:
        usage = f"```sh\n{gguf_commands}\n```"
        if record:
            usage += "\n\nAny figures below were measured before the conversion to GGUF."
    sections = [
        f"---\n{header}---",
        f"# {_text(repo_id.partition('/')[2]) if repo_id else kind.title}",
        _summary(record, base, dataset),
        "## Use",
        usage,
        *_validation(_results(record), kind),
        *_table("Data", ["", "Value"], _data(record.get("data") or {})),
        *_table("Training", ["", "Value"], _training(record)),
        *_table(
            "Libraries", ["", "Version"], [*map(list, (record.get("libraries") or {}).items())]
        ),
    ]
    return "\n\n".join(sections) + "\n"


def _card_of(record: RunRecord, head: str | None = None) -> Card:
    """The recorded task's, unless the model has another head than that task trains."""
    name = (record.get("settings") or {}).get("task")
    recorded = task_named(name if name in TASKS else DEFAULT_TASK)
    task = recorded if head in (None, recorded.head) else task_named(str(head))
    return task.card_for(record.get("data") or {})


def _summary(record: RunRecord, base: str | None, dataset: str | None) -> str:
    if not record:
        return "Exported with hfgpt2 from a checkpoint that carried no record of its training."
    if base:
        origin = f"[{_text(base)}](https://huggingface.co/{base})"
    else:
        origin = "a local model" if record.get("base_model") else "random weights"
    data = "local data"
    if dataset:
        data = f"[{_text(dataset)}](https://huggingface.co/datasets/{dataset})"
    elif (record.get("data") or {}).get("source") == "sample":
        data = "its built-in sample, Python's reference documentation"
    summary = f"Trained with hfgpt2 from {origin}, on {data}."
    if (record.get("settings") or {}).get("teacher_name_or_path"):
        teacher = _hub_id(record.get("teacher"))
        named = teacher and f"[{_text(teacher)}](https://huggingface.co/{teacher})"
        summary += f" Its teacher was {named or 'a local model'}."
    if record.get("status") != "finished":
        step = f" at step {steps}" if (steps := _figure(record.get("steps"), ",")) else ""
        summary += f" These weights are from a checkpoint, saved{step} before the run had finished."
    return summary


def _validation(results: dict[str, Any], kind: Card) -> list[str]:
    figures = {
        "eval_loss": ("Loss", ".4f"),
        "perplexity": ("Perplexity", ",.2f"),
        "eval_accuracy": (kind.accuracy, ".2%"),
        "eval_f1": ("Macro F1", ".2%"),
        "eval_chosen_reward": ("Reward of the chosen answers", "+.4f"),
        "eval_rejected_reward": ("Reward of the rejected answers", "+.4f"),
        "test_accuracy": ("Accuracy on the test data", ".2%"),
        "test_f1": ("Macro F1 on the test data", ".2%"),
    }
    before, after = (
        {key: _figure(results.get(prefix + key), form) for key, (_, form) in figures.items()}
        for prefix in ("initial_", "")
    )
    columns = {"Before training": before, "This model": after}
    if not any(after.values()):
        return []
    if not any(before.values()):
        del columns["Before training"]
    rows = [
        [label, *(column[key] or "" for column in columns.values())]
        for key, (label, _) in figures.items()
        if after[key]
    ]
    return _table("Validation", ["", *columns], rows)


def _data(data: dict[str, Any]) -> list[list[Any]]:
    rows = [
        [key.replace("_", " ").capitalize(), f"{value:,}" if isinstance(value, int) else value]
        for key in _DATA
        if (value := data.get(key))
    ]
    if data.get("held_out"):
        rows.append(["Validation data", "held out from the training data"])
    return rows


def _training(record: RunRecord) -> list[list[Any]]:
    results, settings = _results(record), (record.get("settings") or {})
    flags = [*_SETTINGS, *(_LORA_SETTINGS if settings.get("lora_rank") else ())]
    flags += _card_of(record).flags
    flags += DISTILL_FLAGS if settings.get("teacher_name_or_path") else ()
    rows: list[list[Any]] = [
        *(
            [label, _figure(results.get(key), form)]
            for key, (label, form) in _TRAINING_RESULTS.items()
        ),
        *([label, record.get(key)] for key, label in _RUN.items()),
        *([f"--{key}", _typed(settings.get(key))] for key in flags),
    ]
    return [row for row in rows if row[1] is not None]


def _typed(value: Any) -> Any:
    return (" ".join(map(str, value)) or None) if isinstance(value, list | tuple) else value


def _table(title: str, header: list[str], rows: list[list[Any]]) -> list[str]:
    if not rows:
        return []
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return [f"## {title}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]


def _results(record: RunRecord) -> dict[str, Any]:
    """A checkpoint's record may hold results, but none that were measured on its weights."""
    return (record.get("results") or {}) if record.get("status") == "finished" else {}


def _figure(value: Any, form: str) -> str | None:
    return format(value, form) if isinstance(value, int | float) and math.isfinite(value) else None


def _hub_id(name: Any) -> str | None:
    is_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    return name if is_id else None


def _text(value: Any) -> str:
    """One line that Markdown shows as it is. An underscore inside a word means nothing to it."""
    line = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
