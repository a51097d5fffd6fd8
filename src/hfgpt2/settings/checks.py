"""Refuse values and combinations that would fail, or mislead, once training is under way."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import get_scheduler

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.hub import HubSettings
from hfgpt2.settings.run import RunSettings, SaveSettings
from hfgpt2.settings.trainer import TrainerSettings

logger = logging.getLogger(__name__)

METRIC_SCHEDULES = ("reduce_lr_on_plateau", "greedy")
FLAT_THEN_DECAYING = "warmup_stable_decay"

_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "above 0": (
        lambda value: value > 0,
        """per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps
        num_train_epochs adam_epsilon save_minutes ddp_timeout torch_empty_cache_steps
        early_stopping_patience""",
    ),
    "0 or more": (
        lambda value: value >= 0,
        "learning_rate weight_decay max_grad_norm warmup_steps save_total_limit sample_tokens",
    ),
    "from 0 up to, but below, 1": (
        lambda value: 0 <= value < 1,
        "adam_beta1 adam_beta2 label_smoothing_factor",
    ),
    "a whole number of steps, or a share of the run below 1": (
        lambda value: 0 < value < 1 or (value >= 1 and value == int(value)),
        "logging_steps eval_steps save_steps sample_steps",
    ),
    "above 0, or -1 to go by epochs": (lambda value: value > 0 or value == -1, "max_steps"),
    "from 0 to 4294967295": (lambda value: 0 <= value < 2**32, "seed data_seed"),
}


def check_ranges(values: Mapping[str, Any]) -> None:
    for wanted, (is_valid, names) in _RANGES.items():
        for name in names.split():
            if name in values and not is_valid(values[name]):
                raise UserError(f"--{name}: {values[name]:g} is out of range. Make it {wanted}.")


def check_combinations(
    trainer: Mapping[str, Any],
    run: RunSettings,
    data: DataSettings,
    save: SaveSettings,
    hub: HubSettings,
    origins: Mapping[str, str],
) -> None:
    trainer = TrainerSettings.of(trainer)
    if not (trainer.do_train or trainer.do_eval):
        raise UserError("--do_train and --do_eval are both false. Turn one on.")
    if not trainer.do_train:
        return

    if data.streaming and trainer.max_steps < 0 and not run.time_budget:
        raise UserError("--streaming: a stream has no length. Give --max_steps or --time_budget.")
    if data.streaming and "num_train_epochs" in origins:
        logger.warning("--num_train_epochs has no effect: a stream has no epochs.")
    _check_hub(hub, origins)
    _check_libraries(trainer)
    by_epoch = [s for s in ("eval_strategy", "logging_strategy") if trainer[s] == "epoch"]
    if data.streaming and (by_epoch or save.save_strategy == "epoch"):
        name = by_epoch[0] if by_epoch else "save_strategy"
        raise UserError(f"--{name} epoch: a stream has no epochs. Use steps.")
    for needs_evaluation, flag in (
        (save.early_stopping_patience, "--early_stopping_patience"),
        (save.load_best_model_at_end, "--load_best_model_at_end"),
        (save.save_strategy == "best", "--save_strategy best"),
        (trainer.lr_scheduler_type in METRIC_SCHEDULES, "This --lr_scheduler_type"),
    ):
        if needs_evaluation and trainer.eval_strategy == "no":
            raise UserError(f"{flag} needs evaluations during training. Give --eval_steps N.")
    if save.early_stopping_patience and not save.load_best_model_at_end:
        raise UserError(
            "--early_stopping_patience ends with the best weights, and --load_best_model_at_end "
            "is false. Drop one of them."
        )
    for name, strategy, chosen in (
        ("save_steps", "steps", save.save_strategy),
        ("save_minutes", "time", save.save_strategy),
        ("eval_steps", "steps", trainer.eval_strategy),
    ):
        if name in origins and chosen != strategy:
            logger.warning("--%s has no effect: the strategy is %s.", name, chosen)


def _check_hub(hub: HubSettings, origins: Mapping[str, str]) -> None:
    if hub.push_to_hub:
        return
    if hub.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise UserError(f"--hub_strategy {hub.hub_strategy} uploads nothing. Add --push_to_hub.")
    for name in origins.keys() & {"hub_strategy", "hub_model_id"}:
        logger.warning("--%s has no effect without --push_to_hub.", name)


def _check_libraries(trainer: TrainerSettings) -> None:
    """Try now what Trainer would first try after the data is tokenized."""
    schedule, optimizer = trainer.lr_scheduler_type, torch.optim.SGD([torch.zeros(1)])
    try:
        get_scheduler(schedule, optimizer, 1, 10**9, trainer.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"--lr_scheduler_type {schedule}: {error}. Correct --lr_scheduler_kwargs."
        ) from None
    decay = (trainer.lr_scheduler_kwargs or {}).get("num_decay_steps", 0)
    if not isinstance(decay, int | float) or not 0 <= decay < math.inf:
        raise UserError(
            f"--lr_scheduler_kwargs: num_decay_steps is {decay!r}. Make it a number of steps, or a "
            "share of the run below 1."
        )
    services = trainer.report_to
    if named := set(services if isinstance(services, tuple) else ()) - {"none", "all"}:
        from transformers.integrations import get_available_reporting_integrations

        for name in named.difference(get_available_reporting_integrations()):
            raise UserError(f"--report_to {name}: it is not installed. Install it, or give none.")
