"""Prompts from a flag, a file or standard input."""

import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import BinaryIO

from hfgpt2.data.dialogue_rows import DialogueReader
from hfgpt2.data.read.columns import SAMPLE_ROWS
from hfgpt2.data.read.finding import find_sources
from hfgpt2.data.read.rows import TABLE_KINDS
from hfgpt2.data.read.sources import classify
from hfgpt2.data.read.text_files import (
    MARK_BAD_BYTES,
    Opener,
    not_text,
    read_lines,
    reading_text,
    refuse_bad_byte,
)
from hfgpt2.data.store.cache import DataCache
from hfgpt2.errors import UserError
from hfgpt2.inference.chatting import Prompt
from hfgpt2.settings.commands.generation import PromptSettings
from hfgpt2.settings.paths import refuse_stand_in, user_path
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


def is_typed(settings: PromptSettings) -> bool:
    """Whether prompts come one by one from someone who waits for each answer."""
    is_piped = settings.prompt is None and settings.prompt_file is None
    is_text = settings.input_format in ("auto", "text")
    return is_piped and is_text and settings.form != "fasta" and sys.stdin.isatty()


def read_prompts(
    settings: PromptSettings, *, keep_empty: bool, cache_dir: str | None = None
) -> Iterable[Prompt]:
    """All of them at once, so that a bad line is found before the work, unless they are typed."""
    if settings.prompt is not None:
        try:
            settings.prompt.encode()
        except UnicodeError:
            raise UserError("--prompt: it is not UTF-8 text. Use --prompt_file.") from None
        return [settings.prompt]
    if rows := _rows(settings, cache_dir):
        return rows
    if settings.prompt_column:
        raise UserError(
            f"--prompt_column: {_name(settings)} is read as lines of text. Add --input_format csv "
            "or json."
        )
    if is_typed(settings):
        return _typed(settings)
    needs_none = settings.form == "fasta" and settings.prompt_file is None
    if needs_none and sys.stdin.isatty():
        return [""]
    lines = list(_lines(settings))
    written = [line for line in lines if line.strip()]
    if not written:
        if needs_none:
            return [""]
        raise UserError(
            f"{_name(settings)}: it holds no prompt. Write one a line, or give --prompt TEXT."
        )
    if settings.input_format == "auto" and re.fullmatch(r'\s*\{\s*".*\}\s*', written[0]):
        logger.warning(
            "%s: each line is a prompt, braces and all. --input_format json reads rows instead.",
            _name(settings),
        )
    if not keep_empty and len(written) < len(lines):
        logger.warning(
            "%s: skipping %s.", _name(settings), counted(len(lines) - len(written), "empty line")
        )
    if not keep_empty and (spaced := sum(line.endswith(" ") for line in written)):
        logger.warning(
            "%s: %s in a space. It is kept, and models seldom go on well from one.",
            _name(settings),
            counted(spaced, "prompt ends", "prompts end"),
        )
    return lines if keep_empty else written


def _rows(settings: PromptSettings, cache_dir: str | None) -> list[Prompt] | None:
    """None for lines of text. A row's answer is never part of its prompt."""
    name, form = settings.prompt_file or "-", settings.input_format
    if (classify(name)[0] if form == "auto" else form) not in TABLE_KINDS:
        return None
    reader = DialogueReader(settings.encoding, settings.prompt_column, needs_answer=False)
    sources = find_sources("--prompt_file", [name], form, DataCache.at(cache_dir, False))
    is_open = form == "auto" and not settings.prompt_column and len(sources) == 1
    if is_open and sources[0].kind == "csv":
        with (
            reading_text(sources[0], settings.encoding),
            Opener(sources[0], settings.encoding).text() as text,
        ):
            head = "".join(islice(read_lines(text, name), SAMPLE_ROWS))
        if not any(reader.knows(re.split(r'["\t,;|]', line)) for line in head.splitlines()):
            logger.warning(
                "%s: no header names a prompt column, so each line is a prompt. --prompt_column "
                "picks a column instead.",
                _name(settings),
            )
            return None
    rows = [row for source in sources for row in reader.read(source) if row.prompt]
    if not rows:
        raise UserError(f"{_name(settings)}: it holds no prompt. Write one in each row.")
    return [replace(row, answers=()) for row in rows]


def _typed(settings: PromptSettings) -> Iterator[str]:
    logger.info("Type a prompt on each line. Ctrl-D ends.")
    yield from filter(str.strip, _lines(settings))


def _name(settings: PromptSettings) -> str:
    return f"--prompt_file {settings.prompt_file}" if settings.prompt_file else "standard input"


def _lines(settings: PromptSettings) -> Iterator[str]:
    name = _name(settings)
    try:
        with _opened(settings.prompt_file) as raw:
            text = io.TextIOWrapper(raw, settings.encoding, MARK_BAD_BYTES)
            for number, line in enumerate(read_lines(text, name), 1):
                if not line:  # A terminal could be read on past its end.
                    return
                refuse_bad_byte(line, name, number, settings.encoding)
                yield line.removesuffix("\n")
    except UnicodeError as error:
        raise not_text(name, settings.encoding, error) from error
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}. Name a text file.") from error


@contextmanager
def _opened(name: str | None) -> Iterator[BinaryIO]:
    if name is None or name == "-":
        with open(sys.stdin.fileno(), "rb", closefd=False) as raw:
            yield raw
    else:
        refuse_stand_in(user_path(name), f"--prompt_file {name}")
        with user_path(name).open("rb") as raw:
            yield raw
