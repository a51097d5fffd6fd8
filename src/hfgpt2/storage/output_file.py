"""The --output_file of `eval`, `generate` and `predict`: whole or absent, and never an input."""

import errno
import fcntl
import os
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.paths import user_path
from hfgpt2.storage import atomic


@contextmanager
def output_file(name: str, inputs: Iterable[str | Path]) -> Iterator[TextIO]:
    """Enter before the long work. The file takes its name only if the block ends well."""
    path = user_path(name)
    if path.is_dir() or name.endswith("/"):
        raise UserError(f"--output_file {name}: this is a folder. Name a file.")
    if path.is_file() and any(Path(read).exists() and path.samefile(read) for read in inputs):
        raise UserError(f"--output_file {name}: this is an input. Name another file.")
    # A pipe or a device, such as /dev/stdout, cannot be replaced. A link must stay one.
    is_direct = path.exists() and (not path.is_file() or name == "/dev/stdout")
    # A name for each node, since a lock may not reach beyond it.
    state = f"partial-{zlib.crc32(socket.gethostname().encode()):08x}"
    partial = path if is_direct else atomic.hidden_sibling(path.resolve(), state)
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("a", encoding="utf-8", newline="")
    except OSError as error:
        raise UserError(f"--output_file {name}: {error.strerror}. Name another file.") from error
    try:
        with file, nullcontext() if is_direct else _becoming(path.resolve(), partial, file, name):
            yield file
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):  # not this file's
            raise
        raise RunError(f"--output_file {name}: cannot write ({error.strerror}).") from error


@contextmanager
def _becoming(path: Path, partial: Path, file: TextIO, name: str) -> Iterator[None]:
    """The lock ends when the file is closed, so it is renamed or removed before that."""
    if not _is_ours(partial, file):
        raise UserError(
            f"--output_file {name}: another command is writing it. Wait for that one to end, or "
            "name another file."
        )
    try:
        file.truncate(0)  # what a killed command left
        yield
        file.flush()
        atomic.put_in_place(partial, path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def _is_ours(partial: Path, file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)  # Others: there are no locks here.
    # Its last holder may have renamed it since it was opened.
    return partial.exists() and os.path.samestat(partial.stat(), os.fstat(file.fileno()))
