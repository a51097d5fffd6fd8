"""Check what is left of a ZeRO JSON, and complete it into DeepSpeed's config."""

import copy
import inspect
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from hfgpt2.compat.deepspeed_setup import removed_top_level_keys
from hfgpt2.errors import UserError
from hfgpt2.settings.pipeline import stage_in_pipeline
from hfgpt2.settings.sources.flags import Flag, suggestion
from hfgpt2.settings.sources.zero_json import ZeroJson
from hfgpt2.settings.sources.zero_values import update_values

if TYPE_CHECKING:
    from deepspeed.runtime.fp16.loss_scaler import LossScalerBase

logger = logging.getLogger(__name__)

# These change what a step means, so passing them through would train something else.
_UNSUPPORTED = ("tensor_parallel", "sequence_parallel_size", "torch_autocast")
# A weight, its gradient and Adam's two moments; the matrices of a block that is computed again.
_SWAP_BUFFERS = {"offload_optimizer": 4, "offload_param": 8}
_MAIN_KEYS = (
    *("zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "hfgpt2", "gradient_clipping"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
)
# Our own step honours these, or they change nothing on one device.
_NEED_NO_ENGINE = (
    *_MAIN_KEYS,
    *("zero_force_ds_cpu_optimizer", "zero_allow_untested_optimizer", "steps_per_print"),
)


def engine_config(
    zero: ZeroJson, precision: str, trainer: Mapping[str, Any], pipeline_stages: int = 1
) -> dict[str, Any]:
    """The config but for its batch sizes, which a resumed run may still change."""
    config = copy.deepcopy(zero.engine)
    _drop_dead_keys(zero.name, config)
    for name in ("bf16", "fp16"):
        config[name]["enabled"] = precision == name
    # Offload otherwise swaps in an Adam that needs a compiler, and forgets our betas and epsilon.
    config["zero_force_ds_cpu_optimizer"] = False
    config["gradient_clipping"] = trainer["max_grad_norm"]
    _validate(zero.name, config)

    sharding = config["zero_optimization"]
    sharding["stage"] = int(sharding.get("stage", 0))
    if pipeline_stages > 1:
        sharding["stage"] = stage_in_pipeline(zero.name, sharding["stage"])
    if sharding["stage"] == 0 and precision != "fp32":
        logger.warning(
            "%s: using stage 1, not 0: the same maths, with exact fp32 master weights under %s.",
            *(zero.name, precision),
        )
        sharding["stage"] = 1
    for key, first_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        if sharding["stage"] < first_stage and sharding.pop(key, None):
            logger.warning("%s: dropped %s, which needs stage %d.", zero.name, key, first_stage)
        if (sharding.get(key) or {}).get("device") == "nvme":
            _check_nvme(zero.name, key, sharding)
    return config


def shards_nothing(config: Mapping[str, Any], device_type: str, world_size: int) -> bool:
    """Whether this is stage 1 or 2 on one GPU, with no offload and nothing else of the engine's."""
    sharding = config["zero_optimization"]
    if device_type != "cuda" or world_size > 1 or sharding["stage"] not in (1, 2):
        return False
    if (sharding.get("offload_optimizer") or {}).get("device", "none") != "none":
        return False
    wanted = [
        key
        for key, value in config.items()
        if key not in _NEED_NO_ENGINE
        and (value.get("enabled", True) if isinstance(value, dict) else value)
    ]
    wanted += [
        key
        for block in ("fp16", "bf16")
        for key, value in config[block].items()
        if value and key.startswith(("fp16_", "bf16_"))
    ]
    if wanted:
        logger.warning(
            "keeping DeepSpeed's engine for the JSON's %s. One GPU is faster without it.",
            ", ".join(wanted),
        )
    return not wanted


def loss_scaler(config: Mapping[str, Any]) -> "LossScalerBase":
    """The one that the engine would make for fp16."""
    from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config

    fp16 = DeepSpeedFP16Config(**config["fp16"])
    is_dynamic = fp16.loss_scale == 0
    return CreateLossScaler(torch.half, fp16.loss_scale, is_dynamic, fp16.dynamic_loss_scale_args())


def _check_nvme(name: str, key: str, sharding: dict[str, Any]) -> None:
    """What can be said without the machine. `parallel.swap_space` checks that."""
    if sharding["stage"] < 3:  # DeepSpeed would use host memory, and say nothing.
        raise UserError(f'{name}: {key} to "nvme" needs stage 3. Use that, or "cpu".')
    offload = sharding[key]
    for option in ("pipeline_read", "pipeline_write", "fast_init"):
        if offload.pop(option, False):
            logger.warning("%s: dropped %s.%s, which is not supported.", name, key, option)
    least = _SWAP_BUFFERS[key]
    if (count := offload.get("buffer_count", "auto")) != "auto" and int(count) < least:
        logger.warning("%s: %s.buffer_count is now %d: fewer can run out.", name, key, least)
    offload["buffer_count"] = least if count == "auto" else max(least, int(count))
    if key == "offload_param":
        # A weight keeps its buffer while it is fetched early or kept for reuse, and DeepSpeed
        # stops with an assertion when it finds none free.
        for option in ("prefetch_bucket_size", "max_reuse_distance"):
            given = [sharding.pop(spelling, 0) for spelling in (option, f"stage3_{option}")]
            sharding[f"stage3_{option}"] = 0
            if any(value not in (0, "auto") for value in given):
                logger.warning('%s: stage3_%s is 0 with offload_param to "nvme".', name, option)


def json_scheduler(
    schedule: Mapping[str, Any], optimizer: Any, peak_rate: float, warmup: int, total: int
) -> Any:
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


def check_schedule(name: str, schedule: Mapping[str, Any]) -> None:
    from deepspeed.runtime.lr_schedules import VALID_LR_SCHEDULES

    if schedule["type"] not in VALID_LR_SCHEDULES:
        raise UserError(
            f"{name}: unknown scheduler {schedule['type']}. "
            f"Use one of {', '.join(VALID_LR_SCHEDULES)}."
        )
    try:
        json_scheduler(schedule, torch.optim.AdamW([torch.zeros(1)]), 1e-3, 1, 2)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: scheduler: {error}. Correct its params.") from None


def _drop_dead_keys(name: str, config: dict[str, Any]) -> None:
    from deepspeed.comm.config import CommsLoggerConfig
    from deepspeed.monitor.config import CSVConfig, TensorBoardConfig, WandbConfig
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from deepspeed.runtime.zero.offload_config import (
        DeepSpeedZeroOffloadOptimizerConfig,
        DeepSpeedZeroOffloadParamConfig,
    )

    def prune(block: Any, model: Any, path: str) -> None:
        known = {*model.model_fields, *(f.alias for f in model.model_fields.values() if f.alias)}
        for key in sorted(block.keys() - known) if isinstance(block, dict) else ():
            del block[key]
            logger.warning(
                "%s: dropped %s.%s, which DeepSpeed does not have.%s",
                *(name, path, key, suggestion(key, known)),
            )
        if isinstance(block, dict):
            update_values(name, block, model, path)

    for key in list(config):
        if key in _UNSUPPORTED and config[key]:
            raise UserError(f'{name}: "{key}" is not supported. Remove it.')
        if key in removed_top_level_keys():
            del config[key]
            logger.warning("%s: dropped %s, which DeepSpeed has removed.", name, key)
        elif key == "activation_checkpointing":
            del config[key]
            logger.warning("%s: dropped %s, which Transformers models ignore.", name, key)
        elif key not in _MAIN_KEYS and (hint := suggestion(key.lower(), _MAIN_KEYS, cutoff=0.87)):
            raise UserError(f'{name}: DeepSpeed would ignore "{key}".{hint}')

    sharding = config.setdefault("zero_optimization", {})
    if isinstance(sharding, bool):
        config["zero_optimization"] = sharding = {"stage": int(sharding)}
    if not isinstance(sharding, dict):
        raise UserError(f'{name}: "zero_optimization" must be an object, as in {{"stage": 2}}.')
    if sharding.get("stage") == "auto":
        raise UserError(f'{name}: "stage" cannot be "auto". Give 0, 1, 2 or 3.')
    _rename_old_offload_keys(sharding)
    prune(config["fp16"], DeepSpeedFP16Config, "fp16")
    prune(config["bf16"], DeepSpeedBF16Config, "bf16")
    prune(sharding, DeepSpeedZeroConfig, "zero_optimization")
    prune(sharding.get("offload_param"), DeepSpeedZeroOffloadParamConfig, "offload_param")
    prune(
        sharding.get("offload_optimizer"), DeepSpeedZeroOffloadOptimizerConfig, "offload_optimizer"
    )
    for key, model in {
        "tensorboard": TensorBoardConfig,
        "wandb": WandbConfig,
        "csv_monitor": CSVConfig,
        "comms_logger": CommsLoggerConfig,
    }.items():
        prune(config.get(key), model, key)


def _rename_old_offload_keys(sharding: dict[str, Any]) -> None:
    def is_on(key: str) -> bool:
        value = sharding.pop(key, None) or False
        return value == "auto" or Flag(key, bool).convert(value, "zero_optimization")

    if "stage3_gather_16bit_weights_on_model_save" in sharding:  # DeepSpeed takes only one name
        sharding.pop("stage3_gather_fp16_weights_on_model_save", None)
    pinned = is_on("cpu_offload_use_pin_memory")
    for old, new in (
        ("cpu_offload", "offload_optimizer"),
        ("cpu_offload_param", "offload_param"),
        ("cpu_offload_params", "offload_param"),
    ):
        if is_on(old):
            sharding.setdefault(new, {"device": "cpu", "pin_memory": pinned})


def _validate(name: str, config: dict[str, Any]) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
    from pydantic import ValidationError

    try:
        # DeepSpeed's own blocks skip "auto", which Trainer fills in later.
        DeepSpeedConfig(copy.deepcopy(config) | {"train_micro_batch_size_per_gpu": 1})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(f"{name}: {key}: {first['msg']}. Correct it.") from None
    except (DeepSpeedConfigError, AssertionError, TypeError, ValueError) as error:
        raise UserError(f"{name}: DeepSpeed rejects it: {error}") from None
