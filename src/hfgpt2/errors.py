"""Failures that the command line reports as one message, without a traceback."""

import errno
import os
import re
from collections.abc import Iterator

# As CUDA, its libraries, the CPU's allocators and Python each put it.
OUT_OF_MEMORY = re.compile(
    r"out of memory|can(?:'t|not) allocate memory|not enough memory|MemoryError|ALLOC_FAILED", re.I
)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunError(Exception):
    """The run cannot go on, through no mistake in its input."""

    exit_code = 1


class UserError(RunError):
    """Bad input. The message names the file or flag, the cause and the fix."""

    exit_code = 2


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def full_disk(error: BaseException) -> OSError | None:
    """The full disk behind an error, if there is one. Rust libraries name it only in their text."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return cause
        if (found := re.search(r"\(os error (\d+)\)", str(cause))) and int(found[1]) in NO_ROOM:
            return OSError(int(found[1]), os.strerror(int(found[1])))
    return None
