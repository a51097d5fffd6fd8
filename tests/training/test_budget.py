"""The time budget, on a clock that the tests drive."""

import signal
from functools import partial

import pytest

from tests.support import faults, launch, runs

STEP_SECONDS = 60


def slow_steps(kill_after=None, first_seconds=STEP_SECONDS):
    """Every step takes a minute, and nothing else takes any time."""
    from hfgpt2.training.clock import Clock
    from hfgpt2.training.trainer import TaskTrainer

    elapsed, outcome = [0], TaskTrainer.step_outcome

    def step_outcome(self):
        tokens, loss, _, position = outcome(self)
        seconds = STEP_SECONDS if elapsed[0] else first_seconds
        elapsed[0] += seconds
        return tokens, loss, seconds, position

    TaskTrainer.step_outcome, Clock.since_launch = step_outcome, lambda _: elapsed[0]
    if kill_after:
        faults.signal_after_step(kill_after, signal.SIGKILL)


def budget_flags(model, text, out, *more):
    budget = ("--max_steps", -1, "--time_budget", "20m", "--deepspeed", "zero2", "--do_eval")
    return runs.flags(model, text, out, *budget, *more)


def test_the_steps_and_the_schedule_fit_the_budget(model_dir, text_file, tmp_path):
    launch.run(*budget_flags(model_dir, text_file, tmp_path), ranks=2, before=slow_steps).ok()
    rates = runs.history(tmp_path, "learning_rate")
    assert len(rates) == 19  # the last minute is kept for evaluating and saving
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] == pytest.approx(runs.RATE / 19)
    assert "eval_loss" in launch.read_json(tmp_path / "all_results.json")


def test_shares_of_the_run_do_not_follow_a_slow_first_step(model_dir, text_file, tmp_path):
    words = budget_flags(model_dir, text_file, tmp_path, "--save_steps", 0.5)
    launch.run(*words, before=partial(slow_steps, first_seconds=300)).ok()
    assert {path.name for path in tmp_path.glob("check*")} == {
        "checkpoint-7",
        "checkpoint-14",
        "checkpoint-15",
    }


def test_time_lost_to_a_kill_counts(model_dir, text_file, tmp_path):
    words = budget_flags(model_dir, text_file, tmp_path, "--save_steps", 5)
    launch.run(*words, before=partial(slow_steps, kill_after=8))
    launch.run(*words, before=slow_steps).ok()
    assert len(runs.history(tmp_path, "loss")) == 19 - (8 - 5)
    assert "already finished" in launch.run(*words).ok().stderr


def test_a_step_limit_that_fits_is_kept(model_dir, text_file, tmp_path):
    words = budget_flags(model_dir, text_file, tmp_path, "--max_steps", 4)
    launch.run(*words, before=slow_steps).ok()
    assert len(runs.history(tmp_path, "loss")) == 4


def test_a_budget_too_short_for_a_step_is_refused(model_dir, text_file, tmp_path):
    words = budget_flags(model_dir, text_file, tmp_path / "out", "--time_budget", "1s")
    launch.run(*words).refused("--time_budget 1s", "Allow more time")
    assert not (tmp_path / "out").exists()
