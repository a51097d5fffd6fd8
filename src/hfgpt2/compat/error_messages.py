"""Failures that a library tells apart only by the wording of its message."""

import csv
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hfgpt2.errors import NO_ROOM, causes

# As CUDA, its libraries, the CPU's allocators and Python each put it.
OUT_OF_MEMORY = re.compile(
    r"out of memory|can(?:'t|not) allocate memory|not enough memory|MemoryError|ALLOC_FAILED", re.I
)
# As gloo, NCCL and the store that the ranks meet at each put it.
LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Timed out (waiting|after)|ncclRemoteError|remote process ex"
    r"|Failed to recv|client socket has timed out|gloo/transport.*(Broken pipe|Socket closed)"
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def is_port_in_use(error: BaseException) -> bool:
    return "EADDRINUSE" in str(error)


def is_shared_gpu(error: BaseException) -> bool:
    """NCCL 2.30 changed its words."""
    return "Duplicate GPU detected" in str(error) or "using the same GPU" in str(error)


def asks_for_trust(error: BaseException) -> bool:
    """Whether Transformers has refused to run the code that comes with a model."""
    return any("trust_remote_code" in str(cause) for cause in causes(error))


def is_missing_file(error: BaseException) -> bool:
    """Whether Transformers has found no weights in a folder or a repo."""
    return "no file named" in str(error) or "does not appear to have a file named" in str(error)


def is_cell_too_long(error: csv.Error) -> bool:
    return "field limit" in str(error)


def is_misplaced_quotation(error: csv.Error) -> bool:
    """One that is followed by text, or is never closed."""
    return "expected" in str(error)


def ends_inside_cell(error: csv.Error) -> bool:
    return "end of data" in str(error)


def ends_inside_string(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated")


def is_lost_connection(error: BaseException) -> bool:
    """By its class's name, since huggingface_hub's releases use different HTTP clients."""
    kinds = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    return bool(kinds & {"TransportError", "ConnectionError", "TimeoutError"})


@contextmanager
def os_errors(path: Path) -> Iterator[None]:
    """safetensors and tokenizers raise errors of their own, with the system's in their text."""
    try:
        yield
    except Exception as error:
        if number := _errno_in_text(error):
            raise OSError(number, os.strerror(number), str(path)) from error
        raise


def full_disk(error: BaseException) -> OSError | None:
    """The full disk behind an error, if there is one."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return cause
        if (number := _errno_in_text(cause)) in NO_ROOM:
            return OSError(number, os.strerror(number))
    return None


def _errno_in_text(error: BaseException) -> int:
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else 0
