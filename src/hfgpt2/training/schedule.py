"""The learning rate, as a function of the updates made so far and the steps planned."""

import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainingArguments, get_scheduler

from hfgpt2.compat.deepspeed_config import JsonSchedule, json_scheduler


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
    scheduler = get_scheduler(
        args.lr_scheduler_type, optimizer, warmup, planned_steps, args.lr_scheduler_kwargs
    )
    if updates:
        scheduler.last_epoch = updates - 1
        with warnings.catch_warnings(action="ignore"):  # it warns of a step before the optimizer's
            scheduler.step()
    return scheduler


def restore_metric_schedule(
    scheduler: LRScheduler, optimizer: Optimizer, stored: dict[str, Any]
) -> None:
    """A schedule that follows the validation metric has a history, not a formula."""
    scheduler.load_state_dict(stored["scheduler"])
    for group in optimizer.param_groups:
        group["lr"] = stored["learning_rate"]


def metric_schedule_state(scheduler: LRScheduler, optimizer: Optimizer) -> dict[str, Any]:
    return {"scheduler": scheduler.state_dict(), "learning_rate": optimizer.param_groups[0]["lr"]}
