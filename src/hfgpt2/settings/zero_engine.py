"""Check what is left of a ZeRO JSON, and complete it into DeepSpeed's config."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch

from hfgpt2.compat.deepspeed_config import JsonSchedule, json_scheduler, rejection, scheduler_names
from hfgpt2.errors import UserError
from hfgpt2.settings.pipeline import stage_in_pipeline
from hfgpt2.settings.sharding import Sharding
from hfgpt2.settings.sources.zero_json import ZeroJson
from hfgpt2.settings.sources.zero_upgrade import MAIN_KEYS, upgrade

logger = logging.getLogger(__name__)

# A weight, its gradient and Adam's two moments; the matrices of a block that is computed again.
_SWAP_BUFFERS = {"offload_optimizer": 4, "offload_param": 8}
# Our own step honours these, or they change nothing on one device.
_NEED_NO_ENGINE = (
    *MAIN_KEYS,
    *("zero_force_ds_cpu_optimizer", "zero_allow_untested_optimizer", "steps_per_print"),
)


def engine_config(
    zero: ZeroJson, precision: str, trainer: Mapping[str, object], pipeline_stages: int = 1
) -> dict[str, Any]:
    """The config but for its batch sizes, which a resumed run may still change."""
    config = copy.deepcopy(zero.engine)
    upgrade(zero.name, config)
    for name in ("bf16", "fp16"):
        config[name]["enabled"] = precision == name
    # Offload otherwise swaps in an Adam that needs a compiler, and forgets our betas and epsilon.
    config["zero_force_ds_cpu_optimizer"] = False
    config["gradient_clipping"] = trainer["max_grad_norm"]
    if reason := rejection(config):
        raise UserError(f"{zero.name}: {reason}")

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
    sharding = Sharding.of(config["zero_optimization"])
    if device_type != "cuda" or world_size > 1:
        return False
    if sharding.stage not in (1, 2) or sharding.offload_optimizer:
        return False
    if wanted := keys_for_the_engine(config):
        logger.warning(
            "keeping DeepSpeed's engine for the JSON's %s. One GPU is faster without it.",
            ", ".join(wanted),
        )
    return not wanted


def keys_for_the_engine(config: Mapping[str, Any]) -> list[str]:
    """Those that only DeepSpeed's engine honours, besides the sharding."""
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
    return wanted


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


def check_schedule(name: str, schedule: JsonSchedule) -> None:
    if schedule["type"] not in scheduler_names():
        raise UserError(
            f"{name}: unknown scheduler {schedule['type']}. "
            f"Use one of {', '.join(scheduler_names())}."
        )
    try:
        json_scheduler(schedule, torch.optim.AdamW([torch.zeros(1)]), 1e-3, 1, 2)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: scheduler: {error}. Correct its params.") from None
