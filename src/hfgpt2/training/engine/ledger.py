"""Book each step's outcome. On a GPU that is done a step late, so that the card never idles.

A step's report is read when the next step's forward pass has been queued, and before that step's
update. So the learning rate still follows every skipped update, and whatever evaluates, saves or
stops the run first calls `settle`, so that it sees all steps.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hfgpt2.parallel.ranks import Ranks
from hfgpt2.training.engine.feed import Feed, ReadyStep
from hfgpt2.training.engine.step_report import Notes, StepFigures, StepOutcome, StepReport
from hfgpt2.training.memory import own_peak_bytes
from hfgpt2.training.stopping import Interrupted, StopRequest

# The first steps of a process compile and capture, and set the pace of a time budget.
_PROMPT_STEPS = 2
# Reading late gains nothing on longer steps, and costs several ranks one more of them after a
# signal, which a scheduler may not allow.
SLOW_STEP_SECONDS = 1.0


@dataclass
class Entry:
    """A step that has been queued."""

    report: StepReport
    began: float
    position: dict[str, int] | None
    learning_rate: float
    is_late: bool
    is_logged: bool = False  # whether booking it is to write a line of the log


def reads_late(device: torch.device) -> bool:
    return device.type == "cuda"


class Ledger:
    feed: Feed  # once the run is sure to take a step

    def __init__(
        self,
        ranks: Ranks,
        stop: StopRequest,
        book: Callable[[Entry, StepOutcome, float], None],
        *,
        may_be_late: bool = True,
    ) -> None:
        """`book` is also given the step's seconds."""
        self._ranks, self._stop, self._book = ranks, stop, book
        self._is_late = may_be_late and reads_late(ranks.device)
        self.open: Entry | None = None
        self.last: StepOutcome | None = None
        self._report: StepReport | None = None
        self._steps = 0
        self._settled_at = self._seconds = 0.0

    @property
    def is_prompt(self) -> bool:
        """Whether the present step is booked as soon as it ends."""
        is_slow = bool(self.last and self.last.notes.is_slow)
        return not self._is_late or is_slow or self._steps <= _PROMPT_STEPS

    def next_step(self) -> tuple[ReadyStep, Tensor]:
        """With the count of the global batch's targets."""
        self._began = time.perf_counter()
        try:
            self._check_stop()
        except Interrupted:
            self.settle()
            raise
        # A rank that cannot read keeps in step on its last batches, until the others have heard.
        if self.feed.peek():
            self._ready = self.feed.take()
        self._steps += 1
        return self._ready, self._targets().clamp(min=1).float()

    def _check_stop(self) -> None:
        if not self._stop.pending and (failure := self.feed.failure()):
            self._stop.fail(failure)
        if self.open is None or self._ranks.world_size == 1:
            self._stop.check()
        elif self.last and self.last.notes.signal_number:
            raise Interrupted(self.last.notes.signal_number)

    def _targets(self) -> Tensor:
        ranks = self._ranks
        if ranks.world_size > 1 and self._report:
            return self._report.next_targets
        (targets,) = ranks.sum(self._ready.step.targets)
        return torch.full((), int(targets) // ranks.stages, device=ranks.device)

    def before_update(self) -> None:
        if self.open:
            self.settle()
            if self.last and self.last.notes.cannot_read_on:
                self._stop.check()

    def send(
        self,
        figures: StepFigures,
        *,
        tokens: int,
        position: dict[str, int] | None,
        learning_rate: float,
        planned_steps: int,
        is_time_to_save: bool,
    ) -> None:
        is_shared = self._ranks.world_size > 1
        coming = self.feed.peek() if is_shared else None
        notes = Notes(
            tokens=tokens,
            next_targets=coming.step.targets if coming else 0,
            peak_memory_bytes=own_peak_bytes(self._ranks.device),
            planned_steps=planned_steps,
            is_time_to_save=is_time_to_save,
            signal_number=self._stop.pending,
            cannot_read_on=is_shared and not coming,
            is_slow=is_shared and self._seconds > SLOW_STEP_SECONDS,
        )
        self._report = StepReport(figures, notes, self._ranks)
        self.open = Entry(self._report, self._began, position, learning_rate, not self.is_prompt)
        if self.is_prompt:
            self.settle()

    def settle(self) -> None:
        if entry := self.open:
            self.open, self.last = None, entry.report.read()
            began, self._settled_at = max(entry.began, self._settled_at), time.perf_counter()
            self._seconds = self._settled_at - began
            self._book(entry, self.last, self._seconds)
