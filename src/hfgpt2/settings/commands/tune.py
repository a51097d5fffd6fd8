"""The flags that `tune` has besides those of `train`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.run import duration_seconds

if TYPE_CHECKING:
    from hfgpt2.settings.resolve import Settings

_DOUBLINGS = range(-3, 4)


@dataclass(frozen=True)
class TuneSettings:
    """Tune"""

    budget: str = flag(
        "1.5x",
        "the cost of all trials together: a multiple of the real run's steps, or a time such as "
        "30m",
    )
    learning_rates: tuple[float, ...] = flag(
        (), "the rates to try; by default seven, each twice the last, around --learning_rate"
    )
    tune_dir: str | None = flag(
        None, "the folder for the trials' results and chart; by default OUTPUT_DIR-tune"
    )

    def __post_init__(self) -> None:
        try:
            is_empty = not (self.multiple or duration_seconds(self.budget))
        except UserError:
            is_empty = True
        if is_empty:
            raise UserError(
                f"--budget: cannot use {self.budget!r}. Give a multiple of the run, such as 0.5x, "
                "or a time, such as 30m."
            )
        rates = self.learning_rates
        if rates and (len(set(rates)) < 2 or min(rates) <= 0):
            raise UserError("--learning_rates: give two or more different rates, each above 0.")

    @property
    def multiple(self) -> float | None:
        found = re.fullmatch(r"(\d{0,6}\.?\d{1,6})x", self.budget.lower().strip())
        return float(found[1]) if found else None

    def rates(self, settings: "Settings") -> list[float]:
        if self.learning_rates:
            return sorted(set(self.learning_rates))
        return [float(f"{_middle_rate(settings) * 2**n:.3g}") for n in _DOUBLINGS]

    def folder(self, settings: "Settings") -> Path:
        run = settings.output_dir
        run = run if run.name not in ("", "..") else run.resolve()
        return user_path(self.tune_dir) if self.tune_dir else run.parent / f"{run.name}-tune"


def _middle_rate(settings: "Settings") -> float:
    if "learning_rate" in settings.origins and settings.trainer.learning_rate:
        return settings.trainer.learning_rate
    if settings.model.from_scratch or settings.trainer.optim == "sm3":
        return 2e-3
    return 8e-4 if settings.lora.lora_rank else 1e-4
