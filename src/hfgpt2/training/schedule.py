"""The learning rate, as a function of the updates made so far and the steps planned."""

import logging
import math
import warnings
from collections.abc import Mapping
from typing import Any, cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainingArguments, get_scheduler

from hfgpt2.compat.deepspeed_config import JsonSchedule, json_scheduler
from hfgpt2.settings.checks import FLAT_THEN_DECAYING
from hfgpt2.settings.resolve import Settings

logger = logging.getLogger(__name__)


def scheduler_at(
    updates: int,
    planned_steps: int,
    optimizer: Optimizer,
    args: TrainingArguments,
    json_schedule: JsonSchedule | None,
) -> LRScheduler:
    """A new scheduler, moved straight to its place. A longer or refitted run needs no more."""
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] = args.learning_rate
    warmup = args.get_warmup_steps(planned_steps)
    if json_schedule:
        scheduler = json_scheduler(
            json_schedule, optimizer, args.learning_rate, warmup, planned_steps
        )
        if updates:
            scheduler.step(updates - 1)
        return scheduler
    kind, options = args.lr_scheduler_type, args.lr_scheduler_kwargs
    if kind == FLAT_THEN_DECAYING:
        options = options | {"num_decay_steps": _decay_steps(options, planned_steps)}
    scheduler = get_scheduler(kind, optimizer, warmup, planned_steps, options)
    if updates:
        scheduler.last_epoch = updates - 1
        with warnings.catch_warnings(action="ignore"):  # it warns of a step before the optimizer's
            scheduler.step()
    return scheduler


def flat_steps(kind: str, options: Mapping[str, object] | None, planned_steps: int) -> int | None:
    """How many steps come before the decay, and so are those of any longer run too. None for a
    schedule of another kind, or one whose flat part has a length of its own."""
    if kind != FLAT_THEN_DECAYING or not options or options.get("num_stable_steps") is not None:
        return None
    return planned_steps - _decay_steps(options, planned_steps)


def _decay_steps(options: Mapping[str, object], planned_steps: int) -> int:
    steps = cast(float, options["num_decay_steps"])
    return int(steps) if steps >= 1 else math.ceil(round(steps * planned_steps, 6))


def note_default_rate(settings: Settings) -> None:
    is_default = "learning_rate" not in settings.origins
    if is_default and settings.model.from_scratch and settings.trainer.optim != "sm3":
        logger.warning(
            "the default --learning_rate of %g is for fine-tuning, and a new model learns far "
            "less with it. Try 3e-3 for a few million parameters or 6e-4 for 124M, with "
            "--warmup_steps 0.05.",
            settings.trainer.learning_rate,
        )


def restore_metric_schedule(
    scheduler: LRScheduler, optimizer: Optimizer, stored: dict[str, Any]
) -> None:
    """A schedule that follows the validation metric has a history, not a formula."""
    scheduler.load_state_dict(stored["scheduler"])
    for group in optimizer.param_groups:
        group["lr"] = stored["learning_rate"]


def metric_schedule_state(scheduler: LRScheduler, optimizer: Optimizer) -> dict[str, Any]:
    return {"scheduler": scheduler.state_dict(), "learning_rate": optimizer.param_groups[0]["lr"]}
