"""Run checks in a child process, so that a library which crashes or hangs is only a finding."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from hfgpt2.diagnosis.findings import gist

T = TypeVar("T")
_SECONDS_TO_EXIT = 5


class Broke(Exception):
    """A check raised, crashed or hung."""


class Hung(Broke):
    """A check gave no answer in time."""


class Child:
    """Checks share one process, and its slow imports, until one of them breaks."""

    def __init__(self, log: Path, environment: Mapping[str, str]) -> None:
        self._log, self._environment = log, dict(environment)
        self._process: Any = None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, check: Callable[[], Iterable[T]], timeout_seconds: float) -> list[T]:
        """`check` is a module-level function, or a partial of one."""
        if self._process is None:
            self._start()
        try:
            self._pipe.send(check)
            if not self._pipe.poll(timeout_seconds):
                self._stop()
                raise Hung(f"no answer in {timeout_seconds:g} s")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(_SECONDS_TO_EXIT)
            answer = f"{_ending(self._process.exitcode)} ({self._last_words()})"
        if isinstance(answer, str):
            self._stop()  # a half-imported library would spoil the next check
            raise Broke(answer)
        return answer

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._log.write_bytes(b"")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, self._log, self._environment))
        self._process.start()
        far_end.close()

    def _stop(self) -> None:
        if self._process is None:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self._process = None

    def _last_words(self) -> str:
        return gist(self._log.read_text(errors="replace"))


def _ending(exit_code: int | None) -> str:
    if exit_code and exit_code < 0:
        return f"Python was ended by a signal: {signal.strsignal(-exit_code)}"
    return f"Python exited with code {exit_code}"


def _serve(pipe: Connection, log: Path, environment: dict[str, str]) -> None:
    os.setsid()
    # Under "spawn" libraries' locks have names, and are reported as leaked when this is ended.
    multiprocessing.set_start_method("fork", force=True)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    with suppress(EOFError):
        while True:
            check = pipe.recv()
            log.write_bytes(b"")
            try:
                answer: Any = list(check())
            except Exception as error:
                answer = _explained(error)
            pipe.send(answer)


def _explained(error: BaseException) -> str:
    """Transformers wraps an import's error in one that does not name the broken package."""
    while isinstance(error, ImportError) and error.__cause__:
        error = error.__cause__
    text = str(error)
    return f"{type(error).__name__}: {gist(text if 'error:' in text else ' '.join(text.split()))}"
