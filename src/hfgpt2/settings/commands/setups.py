"""The three set-ups of `hfgpt2 compare`, as command lines for `hfgpt2 train`."""

import json
import logging
from pathlib import Path
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.shipped import shipped
from hfgpt2.settings.sources.command_line import words_for
from hfgpt2.settings.task import DEFAULT_TASK

logger = logging.getLogger(__name__)

# Their values are in the other flags by now.
_ALREADY_RESOLVED = ("recipe", "run_type", "dtype", "json")
_CADENCE = (
    *("logging_strategy", "logging_steps", "logging_first_step"),
    *("eval_strategy", "eval_steps", "eval_delay"),
    *("save_strategy", "save_steps", "save_minutes"),
)
_STOCK = {"checkpointing": "off", "fused_kernels": False, "torch_compile": False}


def setup_flags(settings: Settings, folder: Path) -> dict[str, list[str]]:
    """Only the speed settings differ. What a JSON said of batch or schedule holds for all three."""
    _refuse_what_cannot_be_compared(settings)
    shared = _shared_values(settings)
    # Stock Trainer fuses AdamW by default, so the stock set-up does too.
    optimizer = {} if settings.json_adam == "adam" else {"optim": settings.trainer.optim}
    baseline = {"deepspeed": _baseline_json(settings), "attention": "eager", "precision": "fp32"}
    # Without fused kernels, graphs are used only where they are asked for.
    stock = shared | _STOCK | ({"cuda_graphs": False} if settings.kernels.cuda_graphs else {})
    setups = {
        "optimized": shared,
        "stock": stock | optimizer | {"attention": "sdpa"},
        "baseline": stock | baseline,
    }
    return {
        name: words_for(values | {"output_dir": folder / name}) for name, values in setups.items()
    }


def refuse_pipes(data: DataSettings, why: str) -> None:
    for name in (*data.train_file, *data.validation_file):
        if name == "-" or Path(name).is_fifo():
            raise UserError(f"{name}: {why}. Save it to a file first.")


def _refuse_what_cannot_be_compared(settings: Settings) -> None:
    if not settings.trainer.do_train:
        raise UserError("--do_eval alone trains nothing to compare. Add --do_train.")
    refuse_pipes(settings.data, "compare reads the data three times")
    for given, flag, reason in (
        (settings.task.task != DEFAULT_TASK, "task", "measures causal language models"),
        (settings.run.auto_fit, "auto_fit", "needs settings that stay as they are given"),
        (settings.run.pipeline_stages > 1, "pipeline_stages", "needs a whole model on each rank"),
        (settings.hub.push_to_hub, "push_to_hub", "makes three models; `hfgpt2 export` pushes one"),
        (settings.run.time_budget, "time_budget", "needs equal steps, which --max_steps gives"),
        (settings.save.named_checkpoint, "resume_from_checkpoint", "times whole runs"),
        (settings.save.load_best_model_at_end, "load_best_model_at_end", "saves no checkpoints"),
    ):
        if given:
            raise UserError(f"--{flag}: compare {reason}. Leave the flag out.")


def _shared_values(settings: Settings) -> dict[str, Any]:
    if unused := [f"--{name}" for name in _CADENCE if name in settings.origins]:
        logger.warning(
            "compare logs and evaluates once an epoch and saves no checkpoints, so it ignores %s.",
            ", ".join(unused),
        )
    cadence: dict[str, Any] = {"logging_strategy": "epoch", "eval_strategy": "epoch"}
    if settings.data.streaming:  # a stream has no epochs, so the whole run counts as one
        steps = settings.trainer.max_steps
        cadence = {"logging_steps": steps, "eval_steps": steps}
    given = {
        name: value
        for name, value in settings.by_flag().items()
        if name in settings.origins and name not in (*_ALREADY_RESOLVED, *_CADENCE)
    }
    return {
        **given,
        **cadence,
        "do_train": True,
        "do_eval": True,
        "precision": settings.precision,
        "sample_stops_at_end": False,  # the three samples are timed, so they have one length
        "save_strategy": "no",
        "resume_from_checkpoint": "false",
    }


def _baseline_json(settings: Settings) -> str:
    """baseline.json, with the two parts of the user's JSON that have no flag."""
    path = shipped("deepspeed")["baseline"]
    carried: dict[str, Any] = {}
    if settings.json_schedule:
        carried["scheduler"] = settings.json_schedule
    if settings.json_adam == "adam":
        carried["optimizer"] = {"type": "Adam", "params": {"adam_w_mode": False}}
    return json.dumps(json.loads(path.read_bytes()) | carried) if carried else str(path)
