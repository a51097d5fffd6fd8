"""Read a ZeRO JSON, and take out of it everything that is also a flag."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hfgpt2.compat.deepspeed_config import JsonSchedule
from hfgpt2.errors import UserError
from hfgpt2.settings import limits
from hfgpt2.settings.shipped import read_named_file
from hfgpt2.settings.sources.flags import Flag
from hfgpt2.settings.sources.suggestions import suggestion

logger = logging.getLogger(__name__)

_BLOCK_KEYS = ("attention", "checkpointing", "fused_kernels", "precision")
_TOP_LEVEL_FLAGS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
_ADAM_FLAGS = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
SCHEDULE_FLAGS = {
    "warmup_max_lr": "learning_rate",
    "warmup_num_steps": "warmup_steps",
    "total_num_steps": "max_steps",
}


@dataclass(frozen=True)
class ZeroJson:
    name: str
    literals: dict[str, Any]  # by flag name
    global_batch: int | None
    adam: str | None  # "adamw" or "adam", if the JSON names the optimizer
    schedule: JsonSchedule | None
    engine: dict[str, Any]  # the rest, for DeepSpeed itself


def read_zero_json(name: str, flags: Mapping[str, Flag]) -> ZeroJson:
    config = _parse(name)
    literals = _own_block(name, _block(name, config, "hfgpt2"))
    _take(config, _TOP_LEVEL_FLAGS, literals)
    _take_precision(name, config, literals)
    _take_pipeline(name, _block(name, config, "pipeline"), literals)
    adam = _take_optimizer(name, _block(name, config, "optimizer"), literals)
    schedule = _take_scheduler(name, _block(name, config, "scheduler"), literals)
    global_batch = config.pop("train_batch_size", "auto")
    return ZeroJson(
        name,
        {key: flags[key].convert(value, name) for key, value in literals.items()},
        None
        if global_batch in ("auto", None)
        else Flag("train_batch_size", int).convert(global_batch, name),
        adam,
        schedule,
        config,
    )


def batch_literals(zero: ZeroJson, values: Mapping[str, Any], world_size: int) -> dict[str, int]:
    """The micro-batch and accumulation that make up the JSON's train_batch_size."""
    total = zero.global_batch
    micro = values.get("per_device_train_batch_size")
    accumulation = values.get("gradient_accumulation_steps")
    if total is None:
        return {}
    known = world_size * (micro or 1) * (accumulation or 1)
    if micro and accumulation:
        if known != total:
            logger.warning(
                "the global batch is %d (ranks x micro-batch x accumulation), not the "
                "train_batch_size %d of %s.",
                *(known, total, zero.name),
            )
        return {}
    if total < 1 or total % known:
        raise UserError(
            f"{zero.name}: train_batch_size {total} does not divide by {known} (ranks x "
            'micro-batch x accumulation). Set it to "auto", or give both '
            "--per_device_train_batch_size and --gradient_accumulation_steps."
        )
    return {
        "gradient_accumulation_steps" if micro else "per_device_train_batch_size": total // known
    }


def _parse(name: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [
            key for key, count in Counter(key for key, _ in pairs).items() if count > 1
        ]:
            raise UserError(f'{name}: "{repeated[0]}" is set twice. Keep one.')
        return dict(pairs)

    text = name if name.lstrip().startswith("{") else read_named_file("deepspeed", name)
    place = "--deepspeed" if isinstance(text, str) else name
    limits.check_settings_size(len(text), place)
    try:
        config = json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise limits.too_deep(place) from None
    except ValueError as error:
        raise UserError(
            f"{name}: not valid JSON: {error}. Correct it; JSON is UTF-8, and allows no comments "
            "and no trailing commas."
        ) from None
    if not isinstance(config, dict):
        raise UserError(f"{name}: a ZeRO JSON is one object, in braces.")
    limits.check_nesting(config, place)
    return config


def _block(name: str, parent: dict[str, Any], key: str) -> dict[str, Any]:
    block = parent.pop(key, {})
    if not isinstance(block, dict):
        raise UserError(f'{name}: "{key}" must be an object, in braces.')
    return block


def _take(block: dict[str, Any], names: Mapping[str, str], literals: dict[str, Any]) -> None:
    for key, flag in names.items():
        if (value := block.pop(key, "auto")) not in ("auto", None):
            literals[flag] = value


def _own_block(name: str, block: dict[str, Any]) -> dict[str, Any]:
    for key in block.keys() - _BLOCK_KEYS:
        raise UserError(
            f'{name}: "hfgpt2" has no key "{key}".{suggestion(key, _BLOCK_KEYS)} '
            f"Its keys are {', '.join(_BLOCK_KEYS)}."
        )
    return block


def _take_precision(name: str, config: dict[str, Any], literals: dict[str, Any]) -> None:
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    enabled = []
    for precision in ("bf16", "fp16"):
        config[precision] = block = _block(name, config, precision)
        value = block.pop("enabled", "auto")
        if value == "auto":
            continue
        if Flag(f"{precision}.enabled", bool).convert(value, name):
            enabled.append(precision)
        else:
            literals[precision] = False
    if literals.get("precision", "auto") not in ("auto", *enabled):
        enabled.append(literals["precision"])
    if len(enabled) > 1:
        raise UserError(f"{name}: it asks for both {enabled[0]} and {enabled[1]}. Keep one.")
    if enabled:
        literals["precision"] = enabled[0]


def _take_pipeline(name: str, block: dict[str, Any], literals: dict[str, Any]) -> None:
    _take(block, {"stages": "pipeline_stages"}, literals)
    if block.pop("activation_checkpoint_interval", 0):
        literals.setdefault("checkpointing", "full")
    for key in block:
        if hint := suggestion(key, ["stages"]):
            raise UserError(f'{name}: "pipeline" has no key "{key}".{hint}')
        logger.warning("%s: dropped pipeline.%s: stages are laid out by their cost.", name, key)


def _take_optimizer(name: str, block: dict[str, Any], literals: dict[str, Any]) -> str | None:
    """PyTorch's fused Adam stands in for DeepSpeed's: the same update, with nothing to compile."""
    if not block:
        return None
    kind, params = str(block.get("type")).lower(), _block(name, block, "params")
    if kind not in ("adam", "adamw"):
        raise UserError(
            f"{name}: optimizer {block.get('type')} is not supported. Use Adam or AdamW, or "
            'remove the "optimizer" block and give --optim.'
        )
    _take(params, _ADAM_FLAGS, literals)
    if (betas := params.pop("betas", "auto")) != "auto":
        if not isinstance(betas, list) or len(betas) != 2:
            raise UserError(f"{name}: betas must be two numbers, as in [0.9, 0.999].")
        literals["adam_beta1"], literals["adam_beta2"] = betas
    decoupled = params.pop("adam_w_mode", True) or kind == "adamw"
    params.pop("torch_adam", None)
    for key in params:
        logger.warning("%s: dropped optimizer.params.%s, which has no flag.", name, key)
    return "adamw" if decoupled else "adam"


def _take_scheduler(
    name: str, block: dict[str, Any], literals: dict[str, Any]
) -> JsonSchedule | None:
    if not block:
        return None
    params = _block(name, block, "params")
    _take(params, SCHEDULE_FLAGS, literals)
    return {
        "type": str(block.get("type")),
        "params": {key: value for key, value in params.items() if value != "auto"},
    }
