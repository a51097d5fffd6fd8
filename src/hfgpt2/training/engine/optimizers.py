"""The optimizers that are not Trainer's."""

import logging
from typing import Any

import torch
from transformers import TrainingArguments

from hfgpt2.settings.resolve import Settings
from hfgpt2.training.engine.small_optimizers import SM3, Adafactor

logger = logging.getLogger(__name__)

_CLASSES: dict[str, type[torch.optim.Optimizer]] = {"adafactor": Adafactor, "sm3": SM3}
_UNUSED_FLAGS = ("adam_beta1", "adam_beta2", "adam_epsilon", "optim_args")
_SM3_LEAST_USEFUL_RATE = 2e-4


def own_optimizer(
    settings: Settings, args: TrainingArguments
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]] | None:
    """The class and its options, or None where Trainer makes the optimizer."""
    name = settings.trainer.optim
    if name not in _CLASSES:
        return None
    for flag in _UNUSED_FLAGS:
        if flag in settings.origins:
            logger.warning("--%s has no effect with --optim %s.", flag, name)
    if name == "sm3" and args.learning_rate < _SM3_LEAST_USEFUL_RATE:
        logger.warning(
            "--learning_rate %g suits AdamW, and SM3's steps are much smaller: try 3e-3, with "
            "--warmup_steps.",
            args.learning_rate,
        )
    return _CLASSES[name], {"lr": args.learning_rate}
