"""Failures that the command line reports as one message, without a traceback."""

import errno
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


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__
