"""Build TrainingArguments from resolved settings."""

import copy
import logging
from typing import Any

import torch
from transformers import TrainingArguments

from hfgpt2.errors import UserError
from hfgpt2.parallel.launcher import place
from hfgpt2.settings import hardware
from hfgpt2.settings.optimizers import OWN_OPTIMIZERS
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.batching import Split

logger = logging.getLogger(__name__)

# Trainer wants a limit; the time budget sets the real one.
UNLIMITED_STEPS = 10**9


class _OneDevicePerProcess(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        # Trainer would wrap the model in DataParallel, and multiply the batch unasked.
        return min(super().n_gpu, 1)


def training_arguments(settings: Settings, split: Split, steps: int | None) -> TrainingArguments:
    on_cpu = settings.device_type == "cpu"
    values: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in settings.trainer.items()
        if value is not None
    }
    if on_cpu and values.pop("tf32", None):
        logger.warning("--tf32 has no effect on the CPU.")
    if not on_cpu and place().world_size == 1 and torch.cuda.device_count() > 1:
        logger.warning("training on one GPU. Start with `deepspeed` or `torchrun` to use them all.")
    if settings.trainer.do_train:
        hardware.note_faster_precision(settings.precision, settings.device_type)
    if "logging_steps" not in settings.origins:
        # Trainer's 500 would leave a short run with no log and an empty chart.
        values["logging_steps"] = min(max(1, steps // 50), 500) if steps else 10
    if values["optim"] in OWN_OPTIMIZERS:
        del values["optim"]
    if settings.zero_stage == 0:
        values["max_grad_norm"] = 0.0  # Stepper clips instead
    values["logging_nan_inf_filter"] = False  # It waits for the card, and we stop on such a loss.
    precision = "fp32" if settings.skips_engine else settings.precision  # then Stepper casts
    values.setdefault("ddp_find_unused_parameters", False)
    values.setdefault("metric_for_best_model", "loss")
    values.setdefault(
        "greater_is_better", values["metric_for_best_model"].endswith(("accuracy", "f1"))
    )
    values.setdefault("disable_tqdm", False)
    values.update(
        output_dir=str(settings.output_dir),
        per_device_train_batch_size=split.micro_batch,
        gradient_accumulation_steps=split.accumulation,
        max_steps=steps or UNLIMITED_STEPS,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        # Without it, CPU ranks each believe that they are alone.
        use_cpu=on_cpu,
        save_strategy="no",
        hub_private_repo=settings.hub.hub_private_repo,  # Trackio makes its Space by it
        deepspeed=_engine_config(settings, split),
    )
    try:
        return _OneDevicePerProcess(**values)
    except ValueError as error:
        raise UserError(str(error)) from None


def _engine_config(settings: Settings, split: Split) -> dict[str, Any] | None:
    if settings.engine is None or settings.skips_engine:
        return None
    # This timer waits for the card twice a micro-batch, for a figure that we measure ourselves.
    return (
        {"timers": {"throughput": {"enabled": False}}}
        | copy.deepcopy(settings.engine)
        | {
            "train_micro_batch_size_per_gpu": split.micro_batch,
            "gradient_accumulation_steps": split.accumulation,
            "gradient_clipping": "auto",
        }
    )
