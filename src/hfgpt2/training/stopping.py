"""Why a run stops early.

A signal, or a failure that leaves the state sound, becomes a stop that all ranks make at the same
point, after which the run saves. A run that has diverged stops before it can save anything.
"""

import logging
import math
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

from hfgpt2.errors import Diverged, RunError, UserError
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.storage import network
from hfgpt2.training.resume.run_state import RunState

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A closed terminal, and the warnings of schedulers. Each would end the process at once.
_UNLESS_HANDLED = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_FAILED = signal.SIGABRT  # stands for a failure among the signals
# Enough to bring the largest loss scale in use, 2**32, down to 1.
_MOST_SKIPS_IN_A_ROW = 40
_INTACT = "No model was saved from here on, and earlier checkpoints are intact."


class Interrupted(RunError):
    def __init__(self, signal_number: int, detail: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}{detail}")
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number


class DataFailed(RunError):
    """The data, or a callback, has stopped the run, which has saved first."""


class DataRefused(DataFailed, UserError):
    """The same, where the data itself is at fault."""


class StopRequest:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signals: list[int] = []
        self.failure: Exception | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For the owner of the process to enter. Only the main thread can hear signals."""
        unhandled = [n for n in _UNLESS_HANDLED if signal.getsignal(n) == signal.SIG_DFL]  # nohup
        numbers = (signal.SIGTERM, signal.SIGINT, *unhandled)
        can_listen = threading.current_thread() is threading.main_thread()
        # A handler that was not set from Python could not be put back.
        heard = [n for n in numbers if can_listen and signal.getsignal(n) is not None]
        earlier = {n: signal.signal(n, self._remember) for n in heard}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @property
    def pending(self) -> int:
        """The first signal that this rank has had, or 0."""
        return self._signals[0] if self._signals else 0

    @property
    def signal_number(self) -> int:
        """As `pending`, but a failure does not count."""
        return next((number for number in self._signals if number != _FAILED), 0)

    def check(self) -> None:
        """A collective: a signal to any rank stops them all."""
        (number,) = self._ranks.max(self.pending)
        if number:
            raise Interrupted(int(number))

    def until_failure(self, batches: Iterable[T]) -> Iterator[T]:
        """End early if the data fails, perhaps on this rank alone, and ask all ranks to stop.
        Call `check` after taking each batch, or failing to, and before using it."""
        try:
            yield from batches
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Ask all ranks to stop, because this one's data, or a callback, has failed."""
        self.failure = self.failure or error
        self._signals.append(_FAILED)

    def explained(self, stop: Interrupted, step: int, is_pinned: bool = False) -> Exception:
        """A collective: what to raise once the run is saved. `is_pinned` says that the command
        names where to start, so that the same one would lose this progress."""
        without = ", but without --resume_from_checkpoint," if is_pinned else ""
        if stop.signal_number != _FAILED:
            detail = f" after step {step}. Run the same command{without} to go on."
            return Interrupted(stop.signal_number, detail)
        failures = self._ranks.on_each(self._described_failure)
        rank, (code, text) = next((n, failure) for n, failure in enumerate(failures) if failure)
        saved = f" The run is saved at step {step}." if step else ""
        if step and is_pinned:
            saved += " To go on from there, leave out --resume_from_checkpoint."
        kind = DataRefused if code == UserError.exit_code else DataFailed
        return kind(f"rank {rank}: {text}{saved}" if rank else text + saved)

    def _described_failure(self) -> tuple[int, str] | None:
        if isinstance(error := self.failure, RunError):
            return error.exit_code, str(error)
        if error is None:
            return None
        return RunError.exit_code, f"reading the data failed ({type(error).__name__}: {error})."

    def _remember(self, number: int, _frame: FrameType | None) -> None:
        # Launchers follow one Ctrl-C with SIGTERM, so only a second Ctrl-C means "now".
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)
        network.stop_waiting()


def check_step(run: RunState, loss: float, skipped: bool, precision: str) -> None:
    """Count a skipped update, and raise if the run has diverged."""
    step = run.step + 1
    if not math.isfinite(loss):
        raise Diverged(f"the loss is {loss} at step {step}. {_INTACT} {_fix(precision)}")
    run.skipped_in_a_row = run.skipped_in_a_row + 1 if skipped else 0
    if not skipped:
        return
    run.skipped_steps += 1
    logger.warning(
        "step %d made no update: its %s gradients overflowed (%d skipped so far).",
        *(step, precision, run.skipped_steps),
    )
    if run.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
        raise Diverged(
            f"{precision} overflow has skipped {run.skipped_in_a_row} updates in a row. "
            f"{_INTACT} {_fix(precision)}"
        )


def check_run(run: RunState, precision: str) -> None:
    if not run.updates:
        updates = "the only update" if run.step == 1 else f"all {run.step} updates"
        raise Diverged(
            f"{precision} overflow skipped {updates}, so the model learned "
            f"nothing and was not saved. {_fix(precision)}"
        )


def _fix(precision: str) -> str:
    if precision != "fp16":
        return "Lower --learning_rate, or add --warmup_steps."
    return "Use --precision bf16 or fp32, a lower initial_scale_power, or a lower --learning_rate."
