"""Everything but tensors that a run needs in order to go on from a checkpoint.

There is no random state here: each step seeds itself from the seed, the step and the rank.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.storage import atomic

NAME = "run_state.json"
VERSION = 1


@dataclass
class Totals:
    """Sums over a stretch of steps, across all ranks."""

    steps: int = 0
    tokens: int = 0
    loss: float = 0.0
    seconds: float = 0.0

    def add(self, tokens: int, loss: float, seconds: float) -> None:
        self.steps += 1
        self.tokens += tokens
        self.loss += loss
        self.seconds += seconds

    @property
    def mean_loss(self) -> float:
        return self.loss / self.steps

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


@dataclass
class RunState:
    whole_run: Totals = field(default_factory=Totals)
    since_log: Totals = field(default_factory=Totals)
    planned_steps: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    seconds_used: float = 0.0
    data_position: dict[str, Any] | None = None
    kernels: dict[str, Any] | None = None
    loss_scaler: dict[str, Any] | None = None
    metric_schedule: dict[str, Any] | None = None
    evaluation_due: bool = False
    # Each evaluation is its metrics and its "step".
    first_evaluation: dict[str, Any] | None = None
    last_evaluation: dict[str, Any] | None = None
    best_evaluation: dict[str, Any] | None = None
    last_flat_step: int | None = None  # of a flat-then-decaying schedule, once the run is there

    @property
    def step(self) -> int:
        return self.whole_run.steps

    @property
    def updates(self) -> int:
        return self.step - self.skipped_steps

    @property
    def best_step(self) -> int | None:
        return int(self.best_evaluation["step"]) if self.best_evaluation else None

    def write(self, folder: Path) -> None:
        atomic.write_json(folder / NAME, {"version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "RunState":
        stored = json.loads((folder / NAME).read_bytes())
        if (version := stored.pop("version")) > VERSION:
            raise UserError(
                f"{folder}: its format is version {version}, and this hfgpt2 reads up to "
                f"{VERSION}. Upgrade hfgpt2."
            )
        totals = {name: Totals(**stored[name]) for name in ("whole_run", "since_log")}
        return cls(**stored | totals)
