"""Ask the installed DeepSpeed what a config may hold, and build what its engine would from one.

None of these classes is exported by DeepSpeed. Call `prepare_deepspeed` first.
"""

import copy
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypedDict

import torch
from pydantic import BaseModel, ValidationError
from torch.optim.lr_scheduler import LRScheduler

if TYPE_CHECKING:
    from deepspeed.runtime.fp16.loss_scaler import LossScalerBase


class JsonSchedule(TypedDict):
    """A JSON's scheduler, without the parameters that are flags."""

    type: str
    params: dict[str, object]


def block_models() -> dict[str, type[BaseModel]]:
    """The schema of each block that refuses a key it does not know."""
    from deepspeed.comm.config import CommsLoggerConfig
    from deepspeed.monitor.config import CSVConfig, TensorBoardConfig, WandbConfig
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero import offload_config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    return {
        "fp16": DeepSpeedFP16Config,
        "bf16": DeepSpeedBF16Config,
        "zero_optimization": DeepSpeedZeroConfig,
        "offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "tensorboard": TensorBoardConfig,
        "wandb": WandbConfig,
        "csv_monitor": CSVConfig,
        "comms_logger": CommsLoggerConfig,
    }


def rejection(config: dict[str, object]) -> str | None:
    """What DeepSpeed holds against this config, if anything."""
    from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError

    try:
        # DeepSpeed's own blocks skip "auto", which Trainer fills in later.
        DeepSpeedConfig(copy.deepcopy(config) | {"train_micro_batch_size_per_gpu": 1})
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}. Correct it."
    except (DeepSpeedConfigError, AssertionError, TypeError, ValueError) as error:
        return f"DeepSpeed rejects it: {error}"
    return None


def loss_scaler(config: Mapping[str, Mapping[str, object]]) -> "LossScalerBase":
    """The one that the engine would make for fp16."""
    from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config

    fp16 = DeepSpeedFP16Config(**config["fp16"])
    is_dynamic = fp16.loss_scale == 0
    return CreateLossScaler(torch.half, fp16.loss_scale, is_dynamic, fp16.dynamic_loss_scale_args())


def scheduler_names() -> list[str]:
    from deepspeed.runtime.lr_schedules import VALID_LR_SCHEDULES

    return VALID_LR_SCHEDULES


def json_scheduler(
    schedule: JsonSchedule,
    optimizer: torch.optim.Optimizer,
    peak_rate: float,
    warmup: int,
    total: int,
) -> LRScheduler:
    """DeepSpeed's own scheduler class, so that a JSON's curve is exactly the one it always was."""
    from deepspeed.runtime import lr_schedules

    scheduler_class = getattr(lr_schedules, schedule["type"])
    from_flags = {
        "warmup_max_lr": peak_rate,
        "warmup_num_steps": max(1, warmup),
        "total_num_steps": total,
    }
    accepted = inspect.signature(scheduler_class).parameters
    filled = {key: value for key, value in from_flags.items() if key in accepted}
    return scheduler_class(optimizer, **schedule["params"], **filled)
