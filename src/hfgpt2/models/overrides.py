"""--config_overrides. Transformers' own parser cannot set None or a list, or 0.1 over 0."""

import difflib
import json
from itertools import cycle, islice
from typing import Any

from transformers import PreTrainedConfig

from hfgpt2.errors import UserError
from hfgpt2.settings.limits import check_nesting, too_deep

_WORDS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}


def apply_overrides(config: PreTrainedConfig, overrides: dict[str, str]) -> PreTrainedConfig:
    """A new config, so that derived values and the class's own checks follow the change."""
    values = config.to_dict()
    # Not a field any more, but GPT-2 command lines still set it.
    extra = ["n_ctx"] if config.model_type == "gpt2" else []
    known = [*values, *config.attribute_map, *extra]
    for typed, text in overrides.items():
        if typed not in known:
            close = difflib.get_close_matches(typed.lower(), known, n=1)
            fix = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(sorted(values))}."
            raise UserError(f"--config_overrides: a {config.model_type} has no {typed}. {fix}")
        key = config.attribute_map.get(typed, typed)
        values[key] = _parse(typed, text, values.get(key))
    changed = {config.attribute_map.get(key, key) for key in overrides}
    if config.model_type == "gpt_neo":
        values.pop("attention_layers", None)
        if "num_layers" in changed and "attention_types" not in changed:
            pattern, count = config.attention_layers, values["num_layers"]
            values["attention_types"] = [[[pattern[i % len(pattern)] for i in range(count)], 1]]
    else:
        _fit_layer_lists(config, values, changed)
    try:
        return type(config).from_dict(values)
    except Exception as error:  # Each config class validates with errors of its own.
        cause = " ".join(str(error).split())
        raise UserError(f"--config_overrides: {cause.rstrip('.')}. Correct that value.") from error


def _fit_layer_lists(config: PreTrainedConfig, values: dict[str, object], given: set[str]) -> None:
    """Such as Qwen's layer_types, which has an entry for each layer. Its pattern repeats."""
    key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    before, count = getattr(config, key, None), values.get(key)
    if key not in given or not isinstance(count, int):
        return
    for name, pattern in values.items():
        is_open = "layer" in name and name not in given
        if is_open and isinstance(pattern, list) and len(pattern) == before:
            values[name] = list(islice(cycle(pattern), max(count, 0)))


def _parse(key: str, text: str, old: Any) -> Any:
    def refuse(wanted: str) -> UserError:
        return UserError(f"--config_overrides: {key}={text} is not valid. Give {wanted}.")

    if text.lower() in ("none", "null"):
        return None
    if isinstance(old, str):
        return text
    try:
        value = _literal(text)
    except RecursionError:
        raise too_deep(f"--config_overrides {key}") from None
    check_nesting(value, f"--config_overrides {key}")
    if isinstance(old, bool):
        if value not in (True, False):
            raise refuse("true or false")
        return bool(value)
    if key.endswith(("pdrop", "dropout")):
        if not isinstance(value, int | float) or not 0 <= value < 1:
            raise refuse("a rate of at least 0 and below 1")
        return float(value)
    if isinstance(old, int | float):
        if isinstance(value, bool | str):
            raise refuse("a number")
        if isinstance(old, float) and isinstance(value, int):
            return float(value)
    return value


def _literal(text: str) -> Any:
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except ValueError:
            continue
    return _WORDS.get(text.lower(), text)
