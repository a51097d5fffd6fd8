"""Fit the number of steps to a time budget, again after each step as the speed becomes known."""

import math
from collections.abc import Callable

from hfgpt2.training.clock import Clock

_SLOWDOWN_ALLOWED = 1.05
_SHARE_KEPT_BACK = 0.01
_SECONDS_TO_WIND_UP = 10  # the sample, the chart, and the exit of Python and its launcher


class TimeBudget:
    def __init__(
        self, seconds: float, clock: Clock, limit: int | None, closing_seconds: Callable[[], float]
    ) -> None:
        self._seconds, self._clock, self._limit = seconds, clock, limit or math.inf
        self._closing_seconds = closing_seconds
        self._first: tuple[int, float] | None = None

    def seconds_left(self) -> float:
        kept_back = self._closing_seconds() + _SECONDS_TO_WIND_UP + _SHARE_KEPT_BACK * self._seconds
        return self._seconds - self._clock.used() - kept_back

    def planned_steps(self, step: int, step_seconds: float) -> int:
        """The pace includes evaluations and saves on the way, but not a first, slower step."""
        if self._first is None:
            self._first = step, self._clock.used()
        else:
            first_step, first_time = self._first
            step_seconds = (self._clock.used() - first_time) / (step - first_step)
        more = max(0, int(self.seconds_left() / (step_seconds * _SLOWDOWN_ALLOWED)))
        return int(min(self._limit, step + more))
