"""Write docs/flags.md from the commands' own help. Run it after changing a flag."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from hfgpt2.settings.commands.usages import USAGES
from hfgpt2.settings.sources import spellings
from hfgpt2.settings.sources.command_line import Usage
from hfgpt2.settings.sources.flags import Flag
from hfgpt2.settings.trainer_help import OTHERS_HEADING

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"
FIRST = ("train", "generate", "chat", "eval")  # a shared flag is explained where it first occurs

INTRODUCTION = """\
# Flags

<!-- Written by `python scripts/flag_reference.py`. Edit the help in the code, not this page. -->

This page lists the flags of every command, as `hfgpt2 COMMAND --help` does.

- A flag has the same name on the command line, as a key in a recipe and as a keyword in Python.
- A recipe or a ZeRO JSON overrides the defaults below, and a flag overrides both.
- `MODEL`, as the first word, is short for `--model_name_or_path MODEL`. In `train`, `plan`, `tune`
  and `compare`, a YAML or JSON file or a shipped recipe's name there is short for `--recipe`.
- A flag that is shown without a value is a switch. `--streaming` turns it on, and
  `--streaming false` or `--no_streaming` turns it off.
- `...` means that a flag takes several values, separated by spaces.
- Dashes may stand for underscores, as in `--max-steps`. Names cannot be abbreviated."""
OTHER_TRAINER_FLAGS = """\
### Other flags of Trainer

`train` also takes the other fields of the installed Transformers'
[TrainingArguments](https://huggingface.co/docs/transformers/main_classes/trainer#transformers.TrainingArguments),
and `hfgpt2 train --help all` lists them. Those below are the exceptions."""
_CODE = re.compile(
    r"(--\w+(?: (?:zero\w+|baseline|steps|bf16|fp16|0)\b)?|\$'\S+'|\\n|\{.*?\}|\b\w+=[\w.=,]*\w)"
)


def prose(text: str) -> str:
    """With flags and other code in backticks, outside those that it has."""
    parts = text.split("`")
    parts[::2] = [_CODE.sub(r"`\1`", part) for part in parts[::2]]
    return "`".join(parts)


def sentence(text: str) -> str:
    """A first word that is a value to type keeps its case."""
    is_value = re.match(r"(false|int8|gguf|baseline|concatenate) ", text)
    return prose(text if is_value else text[0].upper() + text[1:])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`--{name}`" for name in names)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    escaped = ([cell.replace("|", r"\|") for cell in cells] for cells in rows)
    lines = [header, ["---"] * len(header), *escaped]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def row(flag: Flag) -> list[str]:
    words = [] if flag.positional else [f"--{flag.name}"]
    words += [] if flag.kind is bool else [flag.placeholder]
    words += ["..."] * flag.many
    meaning, *default = re.split("; by default,? ", flag.help or "", maxsplit=1)
    shown = f"`{flag.shown_default}`" if flag.shown_default else prose("".join(default))
    return [f"`{' '.join(words)}`", shown, sentence(meaning)]


def documented(usage: Usage) -> list[Flag]:
    """Without those that vary with the version of Transformers."""
    flags = usage.flags.values()
    return [flag for flag in flags if flag.help is not None and flag.heading != OTHERS_HEADING]


def section(command: str, explained: dict[Flag, str]) -> list[str]:
    """`explained` has the command under which each flag stands so far, and gains this one's."""
    usage = USAGES[command]()
    parts = [f"## {command}", f"`{usage.synopsis}`", paragraph(prose(usage.description))]
    groups: dict[str | None, list[Flag]] = {}
    shared: dict[str, list[str]] = {}
    repeated = usage.most_used or usage.flags
    takes_all_of_train = usage.flags.keys() >= USAGES["train"]().flags.keys()
    for flag in documented(usage):
        home = explained.setdefault(replace(flag, heading=None), command)
        if home == command or (flag.name in repeated and not takes_all_of_train):
            groups.setdefault(flag.heading, []).append(flag)
        else:
            shared.setdefault(home, []).append(flag.name)
    own = [flag for flags in groups.values() for flag in flags]
    for heading, flags in groups.items() if command == "train" else [(None, own)]:
        parts += [f"### {heading}"] * bool(heading)
        parts.append(table(["Flag", "Default", "Meaning"], map(row, flags)))
    if command == "train":
        parts += other_spellings()
    elif not takes_all_of_train:  # which its description would say
        parts += [
            paragraph(f"It also takes these flags of [{home}](#{home}): {listed(names)}.")
            for home, names in shared.items()
        ]
    return parts


def other_spellings() -> list[str]:
    meanings = {old: f"`--{new}`" for old, new in spellings.ALIASES.items()}
    meanings |= {old: prose(text) for old, text in spellings.TRANSLATIONS.items()}
    accepted = grouped(meanings)
    idle = grouped({name: sentence(why) for name, why in spellings.NO_EFFECT.items()})
    refused = grouped({name: sentence(why) for name, why in spellings.REFUSED.items()})
    return [
        OTHER_TRAINER_FLAGS,
        table(["Accepted, with a note that it has no effect", "Why"], idle),
        table(["Refused", "Why"], refused),
        "### Other spellings",
        "These names come from older versions of Transformers and from other tools.",
        table(["Also accepted", "Means"], accepted),
    ]


def grouped(texts: dict[str, str]) -> list[list[str]]:
    """A row for each text, with all the flags that have it."""
    return [
        [listed(name for name in texts if texts[name] == text), text]
        for text in dict.fromkeys(texts.values())
    ]


def page() -> str:
    explained: dict[Flag, str] = {}
    names = dict.fromkeys([*FIRST, *USAGES])
    contents = paragraph("Commands: " + ", ".join(f"[{name}](#{name})" for name in names) + ".")
    sections = [part for command in names for part in section(command, explained)]
    return "\n\n".join([INTRODUCTION, contents, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
