"""A recipe is a YAML (or JSON) file whose keys are flag names."""

from collections.abc import Mapping
from typing import Any

import yaml

from hfgpt2.errors import UserError
from hfgpt2.settings.flags import Flag, suggestion
from hfgpt2.settings.shipped import read_named_file


def read_recipe(name: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    try:
        # Nodes keep the text as typed. Loading would turn `no`, `off` and `007` into other types.
        root = yaml.compose(read_named_file("recipe", name), yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise UserError(f"{name}{line}: not valid YAML: {cause}. Correct it.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{name}: holds no settings. Write one `flag_name: value` a line.")

    values: dict[str, Any] = {}
    for key_node, node in root.value:
        where = f"{name}, line {key_node.start_mark.line + 1}"
        key = str(key_node.value).lstrip("-").replace("-", "_").lower()
        if key == "recipe":
            raise UserError(f"{where}: a recipe cannot name another. Copy its settings in.")
        if key not in flags:
            raise UserError(f"{where}: {key!r} is not a flag.{suggestion(key, flags)}")
        if key in values:
            raise UserError(f"{where}: {key} is set twice. Keep one.")
        if not node.tag.endswith(":null"):
            values[key] = flags[key].convert(_content(node), where)
    return values


def _content(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_content(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key.value: _nested_value(value) for key, value in node.value}
    return node.value


def _nested_value(node: yaml.Node) -> Any:
    value = yaml.safe_load(yaml.serialize(node))
    try:
        # YAML 1.1 reads 1e-5 as text.
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
