"""A config that does not name its architecture, as older scripts and other tools write it."""

import json
from pathlib import Path

from transformers import CONFIG_MAPPING, PreTrainedConfig

from hfgpt2.errors import UserError


def architecture_name(typed: str | None) -> str:
    """Transformers' spelling of a --model_type, if it has one."""
    kind = (typed or "").lower()
    spellings = [kind, kind.replace("-", "_"), kind.replace("-", ""), kind.replace("_", "-")]
    return next((name for name in spellings if name in CONFIG_MAPPING), kind)


def lacks_type(file: Path) -> bool:
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(values, dict) and not values.get("model_type")


def class_for(file: Path, model_type: str | None, name: str) -> type[PreTrainedConfig]:
    if (kind := architecture_name(model_type)) not in CONFIG_MAPPING:
        raise UserError(
            f"{name}: its config has no model_type. Name the architecture, as in --model_type gpt2."
        )
    # Keys that a class does not know are ignored, so another tool's would give the default shape.
    stock = CONFIG_MAPPING[kind]
    layers = stock.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if not {layers, "num_hidden_layers"} & json.loads(file.read_bytes()).keys():
        raise UserError(
            f"{name}: its config has neither model_type nor {layers}, so it may be another "
            f"tool's. Write it with the keys of Transformers' {stock.__name__}."
        )
    return stock
