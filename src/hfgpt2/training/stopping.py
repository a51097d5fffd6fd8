"""Turn SIGTERM and Ctrl-C into a stop that all ranks make at the same point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from hfgpt2.errors import RunError
from hfgpt2.parallel.ranks import Ranks


class Interrupted(RunError):
    def __init__(self, signal_number: int, detail: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}{detail}")
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number


class StopRequest:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._signals: list[int] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT)
        can_listen = threading.current_thread() is threading.main_thread()
        earlier = {n: signal.signal(n, self._remember) for n in numbers if can_listen}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @property
    def pending(self) -> int:
        """The first signal that this rank has had, or 0."""
        return self._signals[0] if self._signals else 0

    def check(self) -> None:
        """A collective: a signal to any rank stops them all."""
        (number,) = self._ranks.max(self.pending)
        if number:
            raise Interrupted(int(number))

    def _remember(self, number: int, _frame: FrameType | None) -> None:
        # Launchers follow one Ctrl-C with SIGTERM, so only a second Ctrl-C means "now".
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)
