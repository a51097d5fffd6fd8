"""A command's usage: its help, and the reading of its command line."""

import argparse
import json
import logging
import re
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, NoReturn

from hfgpt2.errors import UserError
from hfgpt2.settings.sources.flags import Flag, build_section, flag_names, flags_of
from hfgpt2.settings.sources.precedence import SECRETS, show
from hfgpt2.settings.sources.suggestions import flag_suggestion

logger = logging.getLogger(__name__)

MODEL_FLAG = "model_name_or_path"
_WIDTH = 100


def model_first(argv: list[str]) -> list[str]:
    """A first word that is no flag names the model."""
    return argv if not argv or argv[0].startswith("-") else [f"--{MODEL_FLAG}", *argv]


@dataclass(frozen=True)
class Usage:
    prog: str
    description: str
    flags: Mapping[str, Flag]
    most_used: Sequence[str] = ()  # if there are any, `--help` explains these alone
    # Puts a flag before a first word that has none.
    name_first_word: Callable[[list[str]], list[str]] | None = None
    # Those whose types take long to load, and which `flags` only outlines.
    exact_flags: Callable[[], Mapping[str, Flag]] = dict

    def reworded(self, **helps: str) -> "Usage":
        """With another help text for flags that mean something else in this command."""
        changed = {name: replace(self.flags[name], help=text) for name, text in helps.items()}
        return replace(self, flags={**self.flags, **changed})

    def screen(self, argv: list[str]) -> None:
        """Answer `--help` and refuse an unknown flag, for which no library need be loaded."""
        if {"-h", "--help"} & set(argv):
            is_short = self.most_used and argv[-1] != "all"
            print(self._short_help() if is_short else self._parser(self.flags).format_help())
            sys.exit(0)
        for word in takewhile(lambda word: word != "--", argv):
            name = _usual_spelling(word, self.flags).partition("=")[0]
            is_flag = re.fullmatch(r"--?[A-Za-z]\S*", word)  # with a space, it may be a value
            if is_flag and not (name.startswith("--") and name[2:] in self.flags):
                raise self._unknown(word)

    def read(self, argv: list[str]) -> dict[str, Any]:
        """The typed values of the flags that were given, and of no others."""
        self.screen(argv)
        flags = {**self.flags, **self.exact_flags()}
        words = self.name_first_word(argv) if self.name_first_word else argv
        given, unknown = self._parser(flags).parse_known_args(
            [_usual_spelling(word, flags) for word in words]
        )
        for word in unknown:
            if word.startswith("-"):
                raise self._unknown(word)
        if unknown:
            raise UserError(
                f"word {argv.index(unknown[0]) + 1} of the command line belongs to no flag. "
                "Put quotes round a value with spaces."
            )
        values = {name: _last(flags[name], each) for name, each in vars(given).items()}
        for name, value in values.items():
            if flags[name].has_kept_escape(value):
                logger.warning(
                    "--%s: its \\n or \\t is kept as a backslash and a letter. For a line break or "
                    "a tab, write $'A:\\n' in bash.",
                    name,
                )
        return values

    def _unknown(self, word: str) -> UserError:
        name = word.partition("=")[0]  # Values are never echoed: one may be a token.
        hint = flag_suggestion(name, flag_names(self.flags), most_used=self.most_used)
        return UserError(f"unknown flag {name}.{hint} See `{self.prog} --help`.")

    @property
    def synopsis(self) -> str:
        words = [name.upper() for name, flag in self.flags.items() if flag.positional]
        return " ".join([self.prog, *(["[MODEL]"] if self.name_first_word else words), "[flags]"])

    def _parser(self, flags: Mapping[str, Flag]) -> "_Parser":
        parser = _Parser(
            self.prog,
            usage=self.synopsis,
            description=self.description,
            allow_abbrev=False,  # a new flag would break an abbreviation that scripts rely on
            argument_default=argparse.SUPPRESS,
            add_help=False,
            formatter_class=partial(argparse.HelpFormatter, width=_WIDTH),
        )
        groups: dict[str | None, Any] = {}
        for flag in flags.values():
            if flag.heading not in groups:
                groups[flag.heading] = parser.add_argument_group(flag.heading)
            options: dict[str, Any] = {"help": _help(flag), "metavar": flag.placeholder}
            if flag.positional:
                options.update(nargs="?")
            elif flag.many:
                options.update(nargs="+")
            elif flag.bare is not None:
                options.update(nargs="?", const=flag.bare)
            groups[flag.heading].add_argument(
                flag.name if flag.positional else f"--{flag.name}", action=_KeepAll, **options
            )
        return parser

    def _short_help(self) -> str:
        first = {name: replace(self.flags[name], heading="Most used") for name in self.most_used}
        others: dict[str | None, list[str]] = {}
        for name, flag in self.flags.items():
            if name not in first and flag.help is not None:
                others.setdefault(flag.heading, []).append(f"--{name}")
        lists = (
            textwrap.fill(
                f"{heading}: {' '.join(names)}",
                _WIDTH,
                initial_indent="  ",
                subsequent_indent="    ",
            )
            for heading, names in others.items()
        )
        lead = f"The others, which `{self.prog} --help all` explains:"
        return "\n".join([self._parser(first).format_help(), lead, *lists])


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


def _usual_spelling(word: str, flags: Mapping[str, Flag]) -> str:
    name, equals, value = word.removeprefix("--").partition("=")
    name = name.replace("-", "_")
    if not word.startswith("--"):
        return word
    if name in flags:
        return f"--{name}{equals}{value}"
    negated = flags.get(name.removeprefix("no_"))
    return f"--{negated.name}=false" if negated and negated.kind is bool and not equals else word


def _help(flag: Flag) -> str:
    if flag.help is None:
        return argparse.SUPPRESS
    shown = "" if flag.shown_default in ("", "false") else f" [{flag.shown_default}]"
    return (flag.help + shown).replace("%", "%%")


def words_for(values: Mapping[str, object]) -> list[str]:
    """The command line that gives these values."""
    words = []
    for name, value in values.items():
        items = value if isinstance(value, tuple | list) else [value]
        texts = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
        # The equals sign lets a value begin with a dash.
        words += [f"--{name}={texts[0]}"] if len(texts) == 1 else [f"--{name}", *texts]
    return words


def all_flags(*sections: type) -> dict[str, Flag]:
    return {name: flag for section in sections for name, flag in flags_of(section).items()}


def read_flags(
    argv: list[str],
    flags: Mapping[str, Flag],
    prog: str,
    description: str,
    most_used: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`most_used` has another help text for each of those flags, or "" for its own."""
    helps = {name: text for name, text in (most_used or {}).items() if text}
    return Usage(prog, description, flags, [*(most_used or ())]).reworded(**helps).read(argv)


def parse_sections(argv: list[str], prog: str, description: str, *sections: type) -> list[Any]:
    """One instance of each section, for a command that takes flags alone."""
    given = read_flags(argv, all_flags(*sections), prog, description)
    return [build_section(section, given) for section in sections]
