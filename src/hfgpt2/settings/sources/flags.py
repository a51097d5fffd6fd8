"""What a flag is, and how its text becomes a typed value."""

import dataclasses
import enum
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from hfgpt2.errors import UserError
from hfgpt2.settings.limits import check_nesting, too_deep
from hfgpt2.settings.sources.precedence import SECRETS, show
from hfgpt2.settings.sources.suggestions import flag_suggestion, suggestion

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Section = TypeVar("Section", bound="DataclassInstance")

_TRUTH = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "off", "0"], False
)
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a JSON object",
    str: "one value",
}


@dataclass(frozen=True)
class Flag:
    name: str
    kind: type = str
    default: Any = None
    help: str | None = None  # None hides the flag from --help
    heading: str | None = None
    choices: tuple[str, ...] = ()
    many: bool = False
    positional: bool = False
    bare: str | None = None  # what the flag means with no value after it
    verbatim: bool = False  # text for the model, in which a backslash is no escape

    @property
    def placeholder(self) -> str:
        """What stands for its value in help."""
        if self.positional:
            return self.name.upper()
        if 0 < len(self.choices) < 8:
            return "|".join(self.choices)
        return "JSON" if self.kind is dict else self.kind.__name__.upper()

    @property
    def shown_default(self) -> str:
        """Empty where there is none, or where the help says it in words."""
        if "; by default" in (self.help or ""):
            return ""
        if isinstance(self.default, bool):
            return str(self.default).lower()
        return "" if self.default in (None, ()) else show(self.default)

    def convert(self, value: Any, source: str | None = None) -> Any:
        """The typed value of what a command line, a recipe or a JSON holds."""
        where = f"{source}: {self.name}" if source else f"--{self.name}"
        if self.many:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(self._convert_one(item, where) for item in items)
        return self._convert_one(value, where)

    def has_kept_escape(self, value: object) -> bool:
        texts = value if isinstance(value, tuple) else [value]
        return self.verbatim and any(
            re.search(r"\\[nt]", text) and not re.search("[\n\t]", text) for text in map(str, texts)
        )

    def _convert_one(self, value: Any, where: str) -> Any:
        if self.choices:
            text = str(value).lower()
            if text not in self.choices:
                raise UserError(
                    f"{where}: {value!r} is not a choice.{suggestion(text, self.choices)} "
                    f"Use one of {', '.join(self.choices)}."
                )
            return text
        try:
            typed = _typed(self.kind, value)
        except RecursionError:
            raise too_deep(where) from None
        except (ValueError, KeyError, TypeError, OverflowError):
            raise UserError(
                f"{where}: expected {_EXPECTED[self.kind]}, got {value!r:.200}."
            ) from None
        check_nesting(typed, where)
        return typed


def _typed(kind: type, value: Any) -> Any:
    if kind is object:
        return value
    if kind is bool:
        return _TRUTH[str(value).lower()]
    if kind is dict:
        return dict(json.loads(value) if isinstance(value, str) else value)
    if isinstance(value, list | dict):
        raise TypeError
    if kind is str:
        return str(value)
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


def typed_values(
    given: Mapping[str, object], flags: Mapping[str, Flag], keywords: Iterable[str] = ()
) -> dict[str, Any]:
    """From flag names and Python values, or their text. None leaves a flag unset. `keywords` are
    the caller's other arguments, which a mistyped name may have meant."""
    values = {}
    for name, value in given.items():
        if name not in flags:
            hint = flag_suggestion(name, [*flag_names(flags), *keywords])
            raise UserError(f"unknown flag --{name}.{hint}")
        flag = flags[name]
        if value is None or (name in SECRETS and value is True):  # True asks for the user's login
            continue
        if flag.many and isinstance(value, list | tuple):
            values[name] = flag.convert([_plain(flag, item) for item in value])
        else:
            values[name] = flag.convert(_plain(flag, value))
    return values


def _plain(flag: Flag, value: object) -> object:
    """As a recipe would hold it. Any object has a `str`, which must not pass for a name."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool):
        fits = flag.bare is not None
    else:
        fits = flag.kind in (bool, dict) or isinstance(value, str | numbers.Real)
    if not (fits or flag.kind is object):
        expected = "text" if flag.kind is str else _EXPECTED[flag.kind]
        raise UserError(f"--{flag.name}: expected {expected}, got a {type(value).__name__}.")
    return value


def flag_names(flags: Mapping[str, Flag]) -> list[str]:
    """Those to suggest: no old spelling, and none that has no effect."""
    return [name for name, flag in flags.items() if flag.help is not None and not flag.positional]


def flags_of(section: type, heading: str | None = None) -> dict[str, Flag]:
    """The flags that a dataclass declares: one of our sections, or TrainingArguments."""
    hints = typing.get_type_hints(section)
    return {
        field.name: Flag(
            field.name,
            default=None if field.default is dataclasses.MISSING else field.default,
            help=field.metadata.get("help", ""),
            heading=heading or (section.__doc__ or "").strip().partition("\n")[0],
            positional=field.metadata.get("positional", False),
            verbatim=field.metadata.get("verbatim", False),
            **_shape(hints[field.name], field.metadata.get("choices", ())),
        )
        for field in dataclasses.fields(section)
        if field.init
    }


def _shape(hint: Any, choices: Iterable[str]) -> dict[str, Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = [o for o in typing.get_args(hint) if o is not types.NoneType] if is_union else [hint]
    first, origins = options[0], [typing.get_origin(option) or option for option in options]
    if origins[0] is Literal:
        return {"choices": typing.get_args(first)}
    if isinstance(first, type) and issubclass(first, enum.Enum):
        return {"choices": tuple(member.value for member in first)}
    if origins[0] in (tuple, list):
        item = typing.get_args(first)[0]
        return {"many": True, "kind": item if item in _EXPECTED else str}
    if list in origins:
        return {"many": True}
    kind = origins[0] if origins[0] in _EXPECTED else str
    return {"kind": kind, "choices": tuple(choices), "bare": "true" if kind is bool else None}


def build_section(section: type[Section], values: Mapping[str, object]) -> Section:
    names = (field.name for field in dataclasses.fields(section))
    return section(**{name: values[name] for name in names if name in values})
