"""Failures that the command line reports as one message, without a traceback."""

import errno
import sys
from collections.abc import Iterator

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunError(Exception):
    """The run cannot go on, through no mistake in its input."""

    exit_code = 1


class UserError(RunError):
    """Bad input. The message names the file or flag, the cause and the fix."""

    exit_code = 2


class Diverged(RunError):
    """The loss, a weight or the gradients are no longer finite."""


def refuse_windows() -> None:
    """Before the imports that would fail there: runs rely on POSIX locks, signals and renames."""
    if sys.platform == "win32":
        raise RunError(
            "this needs Linux, and does not run on Windows itself. Run `wsl --install` in "
            "PowerShell, and install hfgpt2 inside WSL, which can use your GPU: "
            "https://learn.microsoft.com/windows/wsl/install"
        )


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__
