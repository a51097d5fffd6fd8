"""A lock between nodes, for file systems whose own locks hold on one node only.

Lustre with `localflock` and NFS with `nolock` grant every node its lock, and no node can find that
out alone. Creating a file is exclusive on both. Its holder keeps changing it, so one that stays as
it is was left by a process that has died.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from hfgpt2.errors import NO_ROOM, RunError

BEAT_SECONDS = 5.0
ABANDONED_SECONDS = 120.0
SETTLING_SECONDS = 1.0
_POLL_SECONDS = 0.1


@contextmanager
def leased(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    holder = {"machine": _machine(), "pid": os.getpid(), "key": secrets.token_hex(8)}
    line = json.dumps(holder).encode() + b"\n"
    if not _acquire(path, line, on_wait):
        yield  # On a full disk nothing can be written, and what is there can still be read.
        return
    done = threading.Event()
    beating = threading.Thread(target=_beat, args=(path, line, done), daemon=True)
    beating.start()
    try:
        yield
    finally:
        done.set()
        beating.join()
        if is_held := _read(path).startswith(line):
            path.unlink()
    if not is_held:
        raise RunError(
            f"{path.parent}: another process took over this one's work while it stood still. Run "
            "the same command again, with --overwrite_cache."
        )


def _acquire(path: Path, line: bytes, on_wait: Callable[[], None]) -> bool:
    seen, seen_at = None, 0.0
    while True:
        try:
            with path.open("xb") as file:
                file.write(line)
            return True
        except FileExistsError:
            pass
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            path.unlink(missing_ok=True)
            return False
        content = _read(path)
        is_abandoned = content == seen and time.monotonic() - seen_at > ABANDONED_SECONDS
        if is_abandoned or _has_died(content):
            if _take_over(path, line):
                return True
        elif content != seen:
            if seen is None:
                on_wait()
            seen, seen_at = content, time.monotonic()  # by our own clock, since nodes' differ
        time.sleep(_POLL_SECONDS)


def _take_over(path: Path, line: bytes) -> bool:
    """Several may do this at once. The last to write has it."""
    own = path.with_name(f"{path.name}-{secrets.token_hex(8)}")  # the old one may be another user's
    own.write_bytes(line)
    own.replace(path)
    time.sleep(SETTLING_SECONDS)
    return _read(path).startswith(line)


def _beat(path: Path, line: bytes, done: threading.Event) -> None:
    for beat in count():
        if done.wait(BEAT_SECONDS):
            return
        with suppress(OSError), path.open("r+b") as file:
            if file.readline() == line:
                file.write(b"%d\n" % beat)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # gone, which NFS may call a stale handle
        return b""


def _has_died(content: bytes) -> bool:
    """On its own machine that can be seen at once."""
    try:
        holder = json.loads(content.partition(b"\n")[0])
        return holder["machine"] == _machine() and not _is_running(holder["pid"])
    except (ValueError, KeyError, TypeError):  # it is being written
        return False


def _machine() -> list[str]:
    """Containers may share a host name, and still number their processes apart."""
    return [socket.gethostname(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]]


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
