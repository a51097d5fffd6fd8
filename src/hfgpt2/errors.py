"""Failures that the command line reports as one message, without a traceback."""


class RunError(Exception):
    """The run cannot go on, through no mistake in its input."""

    exit_code = 1


class UserError(RunError):
    """Bad input. The message names the file or flag, the cause and the fix."""

    exit_code = 2
