"""A note is a warning in the log. Work that is done twice should make its notes once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_notes() -> Iterator[None]:
    logger = logging.getLogger("hfgpt2")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def each_note_once(*, apart_from: logging.Logger) -> Iterator[None]:
    """For work that is repeated: only new notes pass, and whatever this one logger says."""
    seen: set[object] = set()

    def passes(record: logging.LogRecord) -> bool:
        is_new = record.levelno >= logging.WARNING and record.getMessage() not in seen
        seen.add(record.getMessage() if is_new else None)
        return is_new or record.name == apart_from.name

    handlers = list(logging.getLogger("hfgpt2").handlers)
    for handler in handlers:
        handler.addFilter(passes)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(passes)
