"""The time that a run has used, over all its starts, and the steps that fit in its budget."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hfgpt2.storage import atomic

NAME = "clock.json"
_VERSION = 1
_SECONDS_BETWEEN_NOTES = 10
_SLOWDOWN_ALLOWED = 1.05
_SHARE_KEPT_BACK = 0.01
_SECONDS_TO_WIND_UP = 10  # the sample, the chart, and the exit of Python and its launcher


class Clock:
    def __init__(self, launched_at: float, earlier_seconds: float) -> None:
        self._origin = time.monotonic() - (time.time() - launched_at)
        self._earlier_seconds = earlier_seconds
        self._noted_at = -float("inf")

    def since_launch(self) -> float:
        return time.monotonic() - self._origin

    def used(self) -> float:
        return self._earlier_seconds + self.since_launch()

    def note(self, folder: Path) -> None:
        """Leave the time on disk, so that what a kill loses since the last checkpoint counts."""
        if self.used() - self._noted_at >= _SECONDS_BETWEEN_NOTES:
            self._noted_at = self.used()
            with suppress(OSError):  # the next checkpoint reports a full disk
                atomic.write_json(folder / NAME, {"version": _VERSION, "seconds": self._noted_at})


def noted_seconds(folder: Path) -> float:
    try:
        return float(json.loads((folder / NAME).read_bytes())["seconds"])
    except (OSError, ValueError, KeyError):
        return 0.0


class TimeBudget:
    """Plans again after each step, as the speed becomes known."""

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
