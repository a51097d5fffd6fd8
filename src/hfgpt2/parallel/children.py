"""Run a command in a fresh process on every rank, as one distributed job."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import IO

from hfgpt2.compat.error_messages import OUT_OF_MEMORY
from hfgpt2.errors import UserError
from hfgpt2.parallel.ranks import Ranks

_POLL_SECONDS = 0.5
_TAIL_CHARACTERS = 4000


class Outcome(IntEnum):
    """The highest speaks for the job: when one rank runs out of memory, the others just fail."""

    DONE = 0
    RUNNING = 1
    FAILED = 2
    KILLED = 3
    OUT_OF_MEMORY = 4
    BAD_INPUT = 5


def run_on_every_rank(command: list[str], ranks: Ranks, extra_env: dict[str, str]) -> Outcome:
    """All ranks call this. The children's output goes to standard error."""
    env = os.environ | extra_env
    if "RANK" in env:
        # The launcher's own store holds the keys of earlier groups, so each job meets elsewhere.
        env["MASTER_PORT"] = str(ranks.on_first(_free_port))
        env.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    tail = ""
    with _started(command, env) as (child, output):
        while True:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            text = output.read()
            print(text, end="", file=sys.stderr, flush=True)
            tail = (tail + text)[-_TAIL_CHARACTERS:]
            outcome = Outcome(int(ranks.max(_outcome(child.returncode, tail))[0]))
            if outcome != Outcome.RUNNING:
                return outcome


@contextmanager
def _started(command: list[str], env: dict[str, str]) -> Iterator[tuple[subprocess.Popen, IO[str]]]:
    """A child that does not outlive the block, or a SIGTERM."""
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            tempfile.NamedTemporaryFile() as log,
            open(log.name, errors="replace", newline="") as output,  # noqa: PTH123
            subprocess.Popen(command, env=env, stdout=log, stderr=log) as child,
        ):
            try:
                yield child, output
            finally:
                child.kill()
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


def _outcome(exit_code: int | None, tail: str) -> Outcome:
    if exit_code is None:
        return Outcome.RUNNING
    if exit_code == 0:
        return Outcome.DONE
    if exit_code == -signal.SIGKILL:
        return Outcome.KILLED
    if OUT_OF_MEMORY.search(tail):
        return Outcome.OUT_OF_MEMORY
    return Outcome.BAD_INPUT if exit_code == UserError.exit_code else Outcome.FAILED


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
