"""Successive halving: each round trains the better half of the last one's rates for longer.

The next trial follows from those that have ended, so a search that was killed goes on as it would
have. Losses are compared only within a round.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from hfgpt2.errors import RunError, UserError

LEAST_STEPS = 10
_LEAST_GROWTH = 1.25  # a round that is hardly longer than the last would only repeat it
TIMING = 0  # the round of a first trial that only measures the pace


@dataclass(frozen=True)
class Trial:
    round: int
    learning_rate: float
    steps: int
    eval_loss: float | None = None  # None if it diverged, or has not run yet
    seconds: float = 0.0
    train_seconds: float = 0.0  # those of its steps alone


@dataclass(frozen=True)
class Search:
    """One of each pair is None: the run and the budget are each given in steps or in seconds."""

    rates: Sequence[float]
    run_steps: int | None
    run_seconds: float | None
    budget_steps: float | None
    budget_seconds: float | None

    def next_trial(self, done: Sequence[Trial]) -> Trial | None:
        if self.budget_seconds and not done:
            return Trial(TIMING, self.rates[0], LEAST_STEPS)
        rates, number = list(self.rates), 1
        while steps := self._steps(len(rates), [trial for trial in done if trial.round < number]):
            tried = [trial for trial in done if trial.round == number]
            if len(tried) < len(rates):
                return Trial(number, rates[len(tried)], steps)
            sound = [trial.learning_rate for trial in ranked(tried)]
            if len(rates) == 2 or len(sound) < 2:
                break
            rates, number = sorted(sound[: _half(len(rates))]), number + 1
        return None

    def steps_of_run(self, done: Sequence[Trial]) -> int:
        """Where a time budget ends the run, at the first trial's pace. It stays the same."""
        if not (self.run_seconds and done):
            return self.run_steps or LEAST_STEPS
        in_time = math.ceil(self.run_seconds / self._pace(done[:1])[0])
        return min(in_time, self.run_steps or in_time)

    def _steps(self, count: int, earlier: Sequence[Trial]) -> int | None:
        """The rounds that are left get equal parts of the budget. Too small a one has fewer."""
        last = max((trial.steps for trial in earlier if trial.round != TIMING), default=0)
        step_cost, trial_cost = self._pace(earlier) if self.budget_seconds else (1.0, 0.0)
        if self.budget_seconds:
            left = self.budget_seconds - sum(trial.seconds for trial in earlier)
        else:
            left = (self.budget_steps or 0) - sum(trial.steps for trial in earlier)
        longest = self.steps_of_run(earlier)
        least = max(min(LEAST_STEPS, longest), _LEAST_GROWTH * last)
        for rounds in range(_rounds_for(count), 0, -1):
            steps = min(longest, int((left / rounds / count - trial_cost) / step_cost))
            if steps >= least:
                return steps
        if last:
            return None
        needed = count * (least * step_cost + trial_cost)
        if self.budget_seconds:
            enough = f"{math.ceil(1.5 * needed + self.budget_seconds - left)}s"
        else:
            enough = f"{math.ceil(10 * needed / longest) / 10:g}x"
        raise UserError(
            f"--budget: it does not give {count} trials {least:g} steps each. Allow {enough} or "
            "more, or give fewer --learning_rates."
        )

    @staticmethod
    def _pace(trials: Sequence[Trial]) -> tuple[float, float]:
        """The seconds of a step, and those of a trial's start, evaluations and end."""
        if not (whole := ranked(trials)):
            raise RunError(
                "even the lowest rate diverged. Give a lower --learning_rate, or use --precision "
                "fp32."
            )
        return (
            median(trial.train_seconds / trial.steps for trial in whole),
            median(trial.seconds - trial.train_seconds for trial in whole),
        )


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Those that did not diverge, the best first."""
    sound = (trial for trial in trials if trial.eval_loss is not None)
    return sorted(sound, key=lambda trial: (trial.eval_loss, trial.learning_rate))


def best_rate(done: Sequence[Trial]) -> float:
    """The winner of the last round. A rate that diverged in a longer trial is out."""
    diverged = {trial.learning_rate for trial in done if trial.eval_loss is None}
    sound = [t for t in ranked(done) if t.round != TIMING and t.learning_rate not in diverged]
    if not sound:
        raise RunError(
            "every rate diverged. Give a lower --learning_rate, or use --precision fp32."
        )
    return max(sound, key=lambda trial: trial.round).learning_rate


def _half(count: int) -> int:
    return max(2, count // 2)


def _rounds_for(count: int) -> int:
    return 1 if count <= 2 else 1 + _rounds_for(_half(count))
