"""What the user is told, on the command line and from Python: the log, and failures in words."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from hfgpt2.compat.error_messages import full_disk
from hfgpt2.errors import RunError, UserError, causes
from hfgpt2.parallel import launcher
from hfgpt2.settings.paths import is_utf8, not_utf8


class AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "note: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


def log_level() -> int:
    return logging.INFO if launcher.place().local_rank == 0 else logging.ERROR


@contextmanager
def logging_for_a_call() -> Iterator[None]:
    """The command's log, unless the caller has chosen a level or handlers of their own."""
    logger = logging.getLogger("hfgpt2")
    with ExitStack() as undo:
        if logger.level == logging.NOTSET:
            logger.setLevel(log_level())
            undo.callback(logger.setLevel, logging.NOTSET)
        if not logger.hasHandlers():
            logger.addHandler(handler := AboveProgressBar())
            undo.callback(logger.removeHandler, handler)
        yield


def explained(error: Exception) -> RunError | None:
    """What can go wrong wherever a file is opened."""
    if isinstance(error, RunError):
        return _undecodable(error)
    if full := full_disk(error):
        return RunError(
            f"cannot write {full.filename or 'the output'}: {full.strerror}. Free some disk, and "
            "run the same command again."
        )
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
        return UserError(
            f"{str(error.filename)[:60]!r}... is too long for a file's name. "
            "Give a shorter path; if it is the text itself, save it in a file and name that."
        )
    return _undecodable(error)


def _undecodable(error: Exception) -> UserError | None:
    """Python takes any file name, but the libraries that are written in Rust do not."""
    for cause in causes(error):
        if isinstance(cause, UnicodeEncodeError) and not is_utf8(cause.object):
            return not_utf8(cause.object[max(0, cause.start - 80) : cause.end + 80])
    return None
