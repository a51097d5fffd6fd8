"""The settings of `tune`'s trials."""

from pathlib import Path

from hfgpt2.errors import UserError
from hfgpt2.settings.checks import METRIC_SCHEDULES
from hfgpt2.settings.commands.setups import refuse_pipes
from hfgpt2.settings.resolve import Settings, with_changes

_MOST_WARMUP = 0.4  # of a trial
# What only the real run does, and what a trial sets for itself.
_NOT_IN_TRIALS = """
    push_to_hub hub_strategy hub_model_id report_to time_budget resume_from_checkpoint test_file
    eval_strategy eval_steps load_best_model_at_end early_stopping_patience sample_steps
    save_steps save_total_limit num_train_epochs""".split()  # noqa: SIM905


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
