"""Read flags from the command line, and turn their text into typed values."""

import argparse
import dataclasses
import difflib
import enum
import json
import logging
import math
import numbers
import os
import sys
import textwrap
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from hfgpt2.errors import UserError
from hfgpt2.settings.limits import check_nesting, too_deep
from hfgpt2.settings.sources.precedence import SECRETS, show

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

logger = logging.getLogger(__name__)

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

    def convert(self, value: Any, source: str | None = None) -> Any:
        """The typed value of what a command line, a recipe or a JSON holds."""
        where = f"{source}: {self.name}" if source else f"--{self.name}"
        if self.many:
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(self._convert_one(item, where) for item in items)
        return self._convert_one(value, where)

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


def typed_values(given: Mapping[str, object], flags: Mapping[str, Flag]) -> dict[str, Any]:
    """From flag names and Python values, or their text. None leaves a flag unset."""
    values = {}
    for name, value in given.items():
        if name not in flags:
            raise UserError(f"unknown flag --{name}.{suggestion(name.lower(), flags, '--')}")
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


def suggestion(word: str, known: Iterable[str], prefix: str = "", cutoff: float = 0.6) -> str:
    names = list(known)
    close = [name for name in names if len(word) > 3 and name.startswith(word)]
    close = difflib.get_close_matches(word, close or names, n=1, cutoff=0 if close else cutoff)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class _KeepAll(argparse.Action):
    """Each value that a flag was given, in order."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: object, flag: object = None
    ) -> None:
        if values is not argparse.SUPPRESS:
            vars(namespace).setdefault(self.dest, []).append(values)


def _last(flag: Flag, given: Sequence[object]) -> object:
    value = flag.convert(given[-1])
    for earlier in given[:-1]:
        with suppress(UserError):  # a script's default need not be valid once it is overridden
            earlier = flag.convert(earlier)
        if earlier != value:
            is_secret = flag.name in SECRETS or flag.name.endswith("_token")
            values = "the last wins" if is_secret else f"{show(value)} wins over {show(earlier)}"
            fix = " To use both, put them after one flag." if flag.many else ""
            logger.warning("--%s is given twice: %s.%s", flag.name, values, fix)
    return value


def read_flags(
    argv: list[str],
    flags: Mapping[str, Flag],
    prog: str,
    description: str,
    most_used: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The typed values of the flags that were given, and of no others. Given the most used flags
    and their help, `--help` explains those alone, and `--help all` every one."""
    if most_used and {"-h", "--help"} & set(argv) and argv[-1] != "all":
        print(_short_help(flags, most_used, prog, description))
        sys.exit(0)
    given, unknown = _parser(flags, prog, description).parse_known_args(
        [_usual_spelling(word, flags) for word in argv]
    )
    # Values are never echoed: one may be a token.
    for word in unknown:
        if word.startswith("-"):
            name = word.partition("=")[0]
            hint = suggestion(name.lstrip("-").replace("-", "_").lower(), flags, "--")
            raise UserError(f"unknown flag {name}.{hint} See `{prog} --help`.")
    if unknown:
        raise UserError(
            f"word {argv.index(unknown[0]) + 1} of the command line belongs to no flag. "
            "Put quotes round a value with spaces."
        )
    return {name: _last(flags[name], values) for name, values in vars(given).items()}


def _usual_spelling(word: str, flags: Mapping[str, Flag]) -> str:
    name, equals, value = word.removeprefix("--").partition("=")
    name = name.replace("-", "_")
    if not word.startswith("--"):
        return word
    if name in flags:
        return f"--{name}{equals}{value}"
    negated = flags.get(name.removeprefix("no_"))
    return f"--{negated.name}=false" if negated and negated.kind is bool and not equals else word


def _parser(flags: Mapping[str, Flag], prog: str, description: str) -> _Parser:
    positionals = "".join(f" {name.upper()}" for name, flag in flags.items() if flag.positional)
    parser = _Parser(
        prog,
        usage=f"{prog}{positionals} [flags]",
        description=description,
        allow_abbrev=False,  # a new flag would break an abbreviation that scripts rely on
        argument_default=argparse.SUPPRESS,
    )
    groups: dict[str | None, Any] = {}
    for flag in flags.values():
        if flag.heading not in groups:
            groups[flag.heading] = parser.add_argument_group(flag.heading)
        options: dict[str, Any] = {"help": _help(flag), "metavar": flag.kind.__name__.upper()}
        if flag.positional:
            options.update(nargs="?", metavar=flag.name.upper())
        elif flag.many:
            options.update(nargs="+")
        elif flag.bare is not None:
            options.update(nargs="?", const=flag.bare)
        if 0 < len(flag.choices) < 8:
            options["metavar"] = "|".join(flag.choices)
        groups[flag.heading].add_argument(
            flag.name if flag.positional else f"--{flag.name}", action=_KeepAll, **options
        )
    return parser


def _short_help(
    flags: Mapping[str, Flag], most_used: Mapping[str, str], prog: str, description: str
) -> str:
    first = {
        name: dataclasses.replace(flags[name], heading="Most used", help=text or flags[name].help)
        for name, text in most_used.items()
    }
    others: dict[str | None, list[str]] = {}
    for name, flag in flags.items():
        if name not in first and flag.help is not None:
            others.setdefault(flag.heading, []).append(f"--{name}")
    lists = (
        textwrap.fill(
            f"{heading}: {' '.join(names)}", 100, initial_indent="  ", subsequent_indent="    "
        )
        for heading, names in others.items()
    )
    lead = f"The others, which `{prog} --help all` explains:"
    return "\n".join([_parser(first, prog, description).format_help(), lead, *lists])


def _help(flag: Flag) -> str:
    if flag.help is None:
        return argparse.SUPPRESS
    shown = "" if flag.default in (None, (), "") or flag.default is False else f" [{flag.default}]"
    return (flag.help + shown).replace("%", "%%")


def build_section(section: type[Section], values: Mapping[str, object]) -> Section:
    names = (field.name for field in dataclasses.fields(section))
    return section(**{name: values[name] for name in names if name in values})


def parse_sections(argv: list[str], prog: str, description: str, *sections: type) -> list[Any]:
    """One instance of each section, for a command that takes flags alone."""
    flags = {name: flag for section in sections for name, flag in flags_of(section).items()}
    given = read_flags(argv, flags, prog, description)
    return [build_section(section, given) for section in sections]
