"""The folder in which tokenized data is kept, and how processes share it."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import xxhash

from hfgpt2.errors import RunError, UserError
from hfgpt2.parallel.launcher import place
from hfgpt2.settings.paths import user_path
from hfgpt2.storage import atomic
from hfgpt2.storage.lease import leased

logger = logging.getLogger(__name__)

# Part of every key. Raise it when the same input would give other tokens or blocks.
VERSION = 2


def digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([VERSION, *values], sort_keys=True).encode())


def file_digest(file: Any) -> str:
    return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def has_several_ranks() -> bool:
    return place().world_size > 1


class DataCache:
    """Entries are named after their content. Ranks meet here before their process group exists,
    so one can work for hours while the others wait on a lock that has no timeout."""

    def __init__(self, folder: Path, overwrite: bool = False) -> None:
        self.folder = folder
        self._stale_before = 0.0
        if overwrite:
            # What another rank of this launch has just rebuilt is fresh.
            self._stale_before = _start_time() if has_several_ranks() else time.time()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"{folder}: {error.strerror}. Choose another folder.") from error
        if not os.access(folder, os.W_OK):
            raise UserError(f"{folder}: cannot write here. Choose another folder.")

    @classmethod
    def at(cls, cache_dir: str | None, overwrite: bool = False) -> "DataCache":
        from huggingface_hub.constants import HF_HOME

        root = cache_dir or os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")
        return cls(user_path(root) / "hfgpt2", overwrite)

    def is_fresh(self, path: Path) -> bool:
        return path.exists() and path.stat().st_mtime >= self._stale_before

    @contextmanager
    def entry(self, name: str) -> Iterator[Path]:
        """The entry's path, which no other process touches meanwhile, on any node."""
        with (self.folder / f"{name}.lock").open("a") as lock:
            with suppress(OSError):  # Where there are no locks at all, the lease does it alone.
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    _announce_wait()
                    fcntl.flock(lock, fcntl.LOCK_EX)
            with leased(self.folder / f"{name}.lease", _announce_wait):
                yield self.folder / name


def _announce_wait() -> None:
    logger.info("Waiting for another process that is preparing the same data.")


def _start_time() -> float:
    return psutil.Process().create_time()


def beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def require_space(folder: Path, needed_bytes: float) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed_bytes:
        raise UserError(
            f"{folder}: the data needs about {needed_bytes / 1e6:,.0f} MB, and {free / 1e6:,.0f} "
            "MB are free. Make room, or choose another disk (--cache_dir in train, --output_dir "
            "in prepare)."
        )


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def writing(path: Path, mode: str) -> Iterator[Any]:
    try:
        with path.open(mode) as file:
            yield file
            flush(file)  # type: ignore[arg-type]
    except OSError as error:
        if error.errno is None:  # not the disk's
            raise
        raise RunError(
            f"{path}: {error.strerror}. Put that right and run the same command again."
        ) from error


@contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    """The file takes its name only once it is complete and on disk. Hold its lock."""
    with atomic.whole_file(path) as partial, writing(partial, "wb") as file:
        yield file


def write_json(path: Path, value: object) -> None:
    with writing_whole(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")
