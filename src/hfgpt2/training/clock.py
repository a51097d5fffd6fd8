"""The time that a run has used, over all its starts."""

import json
import time
from contextlib import suppress
from pathlib import Path

from hfgpt2.storage import atomic

NAME = "clock.json"
_VERSION = 1
_SECONDS_BETWEEN_NOTES = 10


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
