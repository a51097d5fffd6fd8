"""The `hfgpt2` command: pick a subcommand, set up logging, and report failures."""

import gc
import importlib
import io
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from hfgpt2 import __version__, messages
from hfgpt2.errors import RunError, UserError, refuse_windows
from hfgpt2.parallel import launcher
from hfgpt2.settings.commands.usages import USAGES
from hfgpt2.settings.sources.suggestions import suggestion

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

COMMANDS = {
    "train": "fine-tune or pre-train a model (the same as run_clm.py)",
    "prepare": "tokenize once into train.bin and val.bin",
    "plan": "will it fit, how long will it take, and which settings are best?",
    "tune": "find the learning rate by short trials",
    "compare": "run the baseline beside the optimized settings",
    "eval": "score a language model: loss, perplexity, accuracy, BLEU",
    "generate": "continue prompts",
    "chat": "talk with a model in the terminal",
    "predict": "label texts with a classifier",
    "export": "turn a checkpoint into a plain model folder, or push it to the Hub",
    "shrink": "make a smaller model from some of a large one's layers",
    "doctor": "check the installation",
}
_SECONDS_FOR_FIRST_RANK_TO_REPORT = 10


def main(argv: list[str] | None = None) -> None:
    given = sys.argv[1:] if argv is None else argv
    # The DeepSpeed launcher puts this before the command; the environment says the same.
    words = [word for word in given if not word.startswith(("--local_rank=", "--local-rank="))]
    _log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may not fit the locale
    try:
        with launcher.watched():
            _dispatch(words)
            sys.stdout.flush()
    except RunError as error:
        _fail(str(messages.explained(error) or error), error.exit_code)
    except KeyboardInterrupt:
        _fail("interrupted.", 130)
    except BrokenPipeError:
        _drop_output()  # as in `| head`
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if not (known := messages.explained(error)):
            raise
        _fail(str(known), known.exit_code)


def _drop_output() -> None:
    """Python would try to flush the rest at exit, complain again, and change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        print("usage: hfgpt2 COMMAND [flags]\n")
        print(*(f"  {name:10}{job}" for name, job in COMMANDS.items()), sep="\n")
        print("\n`hfgpt2 COMMAND --help` lists a command's flags.")
    elif words[0] == "--version":
        print(__version__)
    elif words[0] in COMMANDS:
        USAGES[words[0]]().screen(words[1:])
        refuse_windows()
        _load(words[0]).main(words[1:])
    else:
        raise UserError(
            f"unknown command {words[0]!r}.{suggestion(words[0], COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )


def _load(command: str) -> ModuleType:
    """Importing makes a million lasting objects, which the collector would scan many times."""
    gc.disable()
    module = importlib.import_module(f"hfgpt2.commands.{command}")
    gc.freeze()
    gc.enable()
    return module


def _fail(message: str, exit_code: int) -> NoReturn:
    if launcher.place().local_rank != 0:
        # Ranks mostly fail alike. The launcher ends this one once the first has spoken.
        time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()
    print(f"hfgpt2: {message}", file=sys.stderr)
    sys.exit(exit_code)


class _Log(io.FileIO):
    """A run outlives its log: a `tee` that Ctrl-C has ended, a closed terminal, a full disk."""

    def write(self, data: "ReadableBuffer", /) -> int:
        with suppress(OSError):
            return super().write(data) or len(memoryview(data))
        return len(memoryview(data))


def _log_to_stderr() -> None:
    if (own := sys.__stderr__) and sys.stderr is own:
        log = io.BufferedWriter(_Log(own.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(log, own.encoding, own.errors, line_buffering=True)
    logger = logging.getLogger("hfgpt2")
    logger.handlers = [messages.AboveProgressBar()]
    logger.setLevel(messages.log_level())
