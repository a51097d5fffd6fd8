"""All that the ranks tell each other after a step, in one collective that nobody waits for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hfgpt2.parallel.ranks import Ranks


class StepFigures(NamedTuple):
    """One rank's, which only its device knows until the step has run."""

    loss: Tensor
    grad_norm: Tensor | float
    skipped: Tensor | bool


class Notes(NamedTuple):
    """One rank's, which its host knows."""

    tokens: int
    next_targets: int
    peak_memory_bytes: int
    planned_steps: int  # 0 without a time budget
    is_time_to_save: bool
    signal_number: int
    cannot_read_on: bool
    is_slow: bool


class StepOutcome(NamedTuple):
    """Of all ranks together."""

    loss: float
    grad_norm: float
    skipped: bool
    notes: Notes


class StepReport:
    def __init__(self, figures: StepFigures, notes: Notes, ranks: Ranks) -> None:
        self._stages, device = ranks.stages, ranks.device
        on_card = device.type == "cuda"
        # Each rank fills its own row, so that the sum of the tables holds every rank's values.
        shape = ranks.world_size, len(figures) + len(notes)
        table = torch.zeros(shape, dtype=torch.float64, pin_memory=on_card)
        on_host = [0.0 if isinstance(value, Tensor) else value for value in figures]
        table[ranks.rank] = torch.tensor([*on_host, *notes], dtype=torch.float64)
        self._table = table.to(device, non_blocking=True)
        for column, value in enumerate(figures):
            if isinstance(value, Tensor):
                self._table[ranks.rank, column].copy_(value.reshape(()), non_blocking=True)
        if ranks.world_size > 1:
            dist.all_reduce(self._table)
        self._on_host = self._table.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.Event() if on_card else None
        if self._arrived:
            self._arrived.record()

    @property
    def next_targets(self) -> Tensor:
        """The next global batch's, on the device."""
        column = len(StepFigures._fields) + Notes._fields.index("next_targets")
        return self._table[:, column].sum() / self._stages

    def read(self) -> StepOutcome:
        """Waits for this step, and not for any work that was queued after it."""
        if self._arrived:
            self._arrived.synchronize()
        losses, norms, skips, *columns = self._on_host.T.tolist()
        tokens, targets, peaks, plans, saves, signals, failures, slow = columns
        notes = Notes(
            tokens=self._total(tokens),
            next_targets=self._total(targets),
            peak_memory_bytes=int(max(peaks)),
            planned_steps=int(plans[0]),
            is_time_to_save=any(saves),
            signal_number=int(max(signals)),
            cannot_read_on=any(failures),
            is_slow=any(slow),
        )
        return StepOutcome(sum(losses), norms[0], any(skips), notes)

    def _total(self, counts: Sequence[float]) -> int:
        """All stages of a pipeline count the same batches."""
        return int(sum(counts)) // self._stages
