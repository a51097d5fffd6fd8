"""A recipe is a YAML (or JSON) file whose keys are flag names."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

from hfgpt2.errors import UserError
from hfgpt2.settings import limits
from hfgpt2.settings.shipped import read_named_file
from hfgpt2.settings.sources.flags import Flag, flag_names
from hfgpt2.settings.sources.suggestions import flag_suggestion

logger = logging.getLogger(__name__)

_TEMPLATE_ADVICE = "Fill in a template before it is used, or put the text in quotation marks."


def read_recipe(name: str, flags: Mapping[str, Flag]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    size = 0
    for key_node, node in _root(name).value:
        where = f"{name}, line {key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise UserError(f"{where}: a key must be a flag's name. {_TEMPLATE_ADVICE}")
        key = key_node.value.lstrip("-").replace("-", "_").lower()
        if key == "recipe":
            raise UserError(f"{where}: a recipe cannot name another. Copy its settings in.")
        if key not in flags:
            hint = flag_suggestion(key[:80], flag_names(flags), prefix="")
            raise UserError(f"{where}: {key[:80]!r} is not a flag.{hint}")
        if key in values:
            raise UserError(f"{where}: {key} is set twice. Keep one.")
        size = _check_value(node, f"{where}: {key}", size)
        if isinstance(node, yaml.MappingNode) and flags[key].kind not in (dict, object):
            raise UserError(f"{where}: {key}: braces make this a mapping. {_TEMPLATE_ADVICE}")
        if not node.tag.endswith(":null"):
            values[key] = flags[key].convert(_content(node, f"{where}: {key}"), where)
            if flags[key].has_kept_escape(values[key]):
                logger.warning(
                    "%s: %s: its \\n or \\t is kept as a backslash and a letter. For a line break "
                    "or a tab, put the text in double quotation marks.",
                    *(where, key),
                )
    return values


def _root(name: str) -> yaml.MappingNode:
    text = read_named_file("recipe", name)
    limits.check_settings_size(len(text), name)
    with suppress(ValueError, RecursionError):
        json.loads(text)
        text = text.replace(b"\t", b" ")  # JSON is YAML, but for its tabs
    try:
        # Nodes keep the text as typed. Loading would turn `no`, `off` and `007` into other types.
        root = yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise limits.too_deep(name) from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise UserError(f"{name}{line}: not valid YAML: {cause}. Correct it.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{name}: holds no settings. Write one `flag_name: value` a line.")
    return root


def _check_value(value: yaml.Node, where: str, size: int) -> int:
    """Returns `size` plus the value's own, with its aliases written out."""
    waiting = [(value, 1)]
    while waiting:
        node, depth = waiting.pop()
        if not node.tag.startswith("tag:yaml.org"):
            raise UserError(f"{where}: the tag {node.tag[:40]} is unknown. Write the value itself.")
        size += 1 + len(node.value)
        if size > limits.MOST_SETTINGS_BYTES * 2 or depth > limits.MOST_LEVELS + 1:
            raise UserError(
                f"{where}: with its aliases written out, it is larger than "
                f"{limits.MOST_SETTINGS_BYTES >> 19} MiB or nested more than {limits.MOST_LEVELS} "
                "levels deep. Write the value plainly."
            )
        if isinstance(node, yaml.ScalarNode):
            node.value = _whole_characters(node.value, where)
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            waiting += [(part, depth + 1) for pair in node.value for part in pair]
        else:
            raise UserError(f"{where}: braces make this a mapping. {_TEMPLATE_ADVICE}")
    return size


def _whole_characters(text: str, where: str) -> str:
    """JSON writes an emoji as two escapes, which YAML leaves apart."""
    try:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
    except UnicodeError:
        raise UserError(f"{where}: an escape in it is half a character. Remove it.") from None


def _content(node: yaml.Node, where: str) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_content(item, where) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key.value: _nested_value(value, where) for key, value in node.value}
    return node.value


def _nested_value(node: yaml.Node, where: str) -> object:
    try:
        value = yaml.constructor.SafeConstructor().construct_document(node)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as in `!!int x`
        cause = getattr(error, "problem", None) or error
        raise UserError(f"{where}: cannot read a value in it ({cause}). Correct it.") from None
    try:
        # YAML 1.1 reads 1e-5 as text.
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
