"""Rewrite the keys and values that an older DeepSpeed took, and that the installed one rejects."""

import logging
import sys
from typing import Any

from pydantic import BaseModel

from hfgpt2.compat.deepspeed_config import block_models
from hfgpt2.compat.deepspeed_setup import removed_top_level_keys
from hfgpt2.errors import UserError
from hfgpt2.settings.sources.flags import Flag
from hfgpt2.settings.sources.suggestions import suggestion

logger = logging.getLogger(__name__)

MAIN_KEYS = (
    *("zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "hfgpt2", "gradient_clipping"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
)
# These change what a step means, so passing them through would train something else.
_UNSUPPORTED = ("tensor_parallel", "sequence_parallel_size", "torch_autocast")
_AT_LEAST_ONE = ("min_loss_scale", "loss_scale_window", "reduce_bucket_size")
_OFFLOADS = ("offload_optimizer", "offload_param")
_NOTHING = (None, False, "none", "None", "")


def upgrade(name: str, config: dict[str, Any]) -> None:
    for key in list(config):
        if key in _UNSUPPORTED and config[key]:
            raise UserError(f'{name}: "{key}" is not supported. Remove it.')
        if key in removed_top_level_keys():
            del config[key]
            logger.warning("%s: dropped %s, which DeepSpeed has removed.", name, key)
        elif key == "activation_checkpointing":
            del config[key]
            logger.warning("%s: dropped %s, which Transformers models ignore.", name, key)
        elif key not in MAIN_KEYS and (hint := suggestion(key.lower(), MAIN_KEYS, cutoff=0.87)):
            raise UserError(f'{name}: DeepSpeed would ignore "{key}".{hint}')

    sharding = config.setdefault("zero_optimization", {})
    if isinstance(sharding, bool):
        config["zero_optimization"] = sharding = {"stage": int(sharding)}
    if not isinstance(sharding, dict):
        raise UserError(f'{name}: "zero_optimization" must be an object, as in {{"stage": 2}}.')
    if sharding.get("stage") == "auto":
        raise UserError(f'{name}: "stage" cannot be "auto". Give 0, 1, 2 or 3.')
    _rename_old_offload_keys(sharding)
    for key, model in block_models().items():
        block = (sharding if key in _OFFLOADS else config).get(key)
        if isinstance(block, dict):
            _drop_unknown_keys(name, block, model, key)
            _update_values(name, block, model, key)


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


def _drop_unknown_keys(
    name: str, block: dict[str, object], model: type[BaseModel], path: str
) -> None:
    known = {*model.model_fields, *(f.alias for f in model.model_fields.values() if f.alias)}
    for key in sorted(block.keys() - known):
        del block[key]
        logger.warning(
            "%s: dropped %s.%s, which DeepSpeed does not have.%s",
            *(name, path, key, suggestion(key, known)),
        )


def _update_values(name: str, block: dict[str, object], model: type[BaseModel], path: str) -> None:
    """`block` has only keys of `model`."""
    fields = {f.alias: f for f in model.model_fields.values() if f.alias} | model.model_fields
    for key, old in list(block.items()):
        field, new = fields[key], old
        if key in _OFFLOADS and old in _NOTHING:
            del block[key]
        elif old is None or (key in _AT_LEAST_ONE[1:] and old == 0):
            if (default := field.get_default(call_default_factory=True)) is not None:
                del block[key]
                logger.warning("%s: %s.%s is now the default, %s.", name, path, key, default)
            continue
        elif key == "device":
            new = "none" if old in _NOTHING else str(old).lower()
        elif field.annotation in (int, int | None) and isinstance(old, float | int) and old >= 0:
            new = max(int(min(old, sys.maxsize)), int(key in _AT_LEAST_ONE))
        if new != old:
            block[key] = new
            logger.warning("%s: %s.%s is now %s: DeepSpeed rejects %s.", name, path, key, new, old)
