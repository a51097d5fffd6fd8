"""The flags that `tune` has besides those of `train`, and the settings of its trials."""

import re
from dataclasses import dataclass
from pathlib import Path

from hfgpt2.errors import UserError
from hfgpt2.settings.checks import METRIC_SCHEDULES
from hfgpt2.settings.commands.setups import refuse_pipes
from hfgpt2.settings.fields import flag
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.resolve import Settings, with_changes
from hfgpt2.settings.run import duration_seconds

_DOUBLINGS = range(-3, 4)
_MOST_WARMUP = 0.4  # of a trial
# What only the real run does, and what a trial sets for itself.
_NOT_IN_TRIALS = """
    push_to_hub hub_strategy hub_model_id report_to time_budget resume_from_checkpoint test_file
    eval_strategy eval_steps load_best_model_at_end early_stopping_patience sample_steps
    save_steps save_total_limit num_train_epochs""".split()  # noqa: SIM905


@dataclass(frozen=True)
class TuneSettings:
    """Tune"""

    budget: str = flag("1.5x", "for all trials: a multiple of the run's steps, or a time like 30m")
    learning_rates: tuple[float, ...] = flag(
        (), "the rates to try; by default seven, each twice the last, around --learning_rate"
    )
    tune_dir: str | None = flag(None, "where the results go; by default OUTPUT_DIR-tune")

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

    def rates(self, settings: Settings) -> list[float]:
        if self.learning_rates:
            return sorted(set(self.learning_rates))
        return [float(f"{_middle_rate(settings) * 2**n:.3g}") for n in _DOUBLINGS]

    def folder(self, settings: Settings) -> Path:
        run = settings.output_dir
        run = run if run.name not in ("", "..") else run.resolve()
        return user_path(self.tune_dir) if self.tune_dir else run.parent / f"{run.name}-tune"


def _middle_rate(settings: Settings) -> float:
    if "learning_rate" in settings.origins and settings.trainer.learning_rate:
        return settings.trainer.learning_rate
    if settings.model.from_scratch or settings.trainer.optim == "sm3":
        return 2e-3
    return 8e-4 if settings.lora.lora_rank else 1e-4


def trial_base(settings: Settings) -> Settings:
    """The run's settings, as all trials have them."""
    if not settings.trainer.do_train:
        raise UserError("--do_eval alone has no learning rate to tune. Add --do_train.")
    refuse_pipes(settings.data, "tune reads the data for every trial")
    if (schedule := settings.trainer.lr_scheduler_type) in METRIC_SCHEDULES:
        raise UserError(
            f"--lr_scheduler_type {schedule} has no length, so tune cannot shorten it for a trial. "
            "Tune with --lr_scheduler_type constant."
        )
    if settings.json_schedule and not settings.json_schedule["type"].startswith("Warmup"):
        raise UserError(
            f"the JSON's scheduler {settings.json_schedule['type']} sets rates of its own, so "
            "tune has none to choose. Give --lr_scheduler_type."
        )
    changes: dict[str, object] = {"do_train": True, "do_eval": True, "sample_tokens": 0}
    changes |= {"max_steps": 1, "overwrite_output_dir": True}
    changes["save_strategy"] = "no" if settings.save.save_strategy == "no" else "time"
    return with_changes(settings, changes, "tune", without=_NOT_IN_TRIALS)


def trial_settings(
    base: Settings, rate: float, steps: int, run_steps: int, folder: Path
) -> Settings:
    """The whole run in miniature: its schedule keeps its shape, and as much warm-up as fits."""
    changes: dict[str, object] = {"learning_rate": rate, "max_steps": steps, "output_dir": folder}
    if isinstance(warmup := base.trainer["warmup_steps"], int | float) and warmup:
        whole = warmup if warmup >= 1 else warmup * run_steps
        # What a high rate needs is a number of steps of warm-up, and not a share of the run.
        kept = max(min(whole, _MOST_WARMUP * steps), whole * steps / run_steps)
        changes["warmup_steps"] = max(1, round(kept))
    if options := base.trainer.lr_scheduler_kwargs:
        changes["lr_scheduler_kwargs"] = options | {
            name: max(1, round(value * steps / run_steps))
            for name, value in options.items()
            if name.endswith(("_steps", "timescale")) and isinstance(value, int | float)
            if value >= 1
        }
    return with_changes(base, changes, "tune")
