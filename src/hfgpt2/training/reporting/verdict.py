"""Whether a run left the model worse than it found it, and the likely cause."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

Scores = Mapping[str, float]

_NOTABLE_SHARE = 0.01  # of a score
# The training loss comes from other batches at each step, so only a large rise says anything.
_CLEAR_RISE = 1.0
# Fine-tunes seldom gain from more. Adapters take about ten times as much.
_HIGH_RATE, _HIGH_ADAPTER_RATE = 5e-4, 5e-3
_LABELS = {"eval_perplexity": "perplexity", "eval_f1": "F1"}
_STOP_EARLY = "add --eval_steps N --early_stopping_patience 3"


@dataclass(frozen=True)
class Course:
    """How a run went."""

    first: Scores | None  # the evaluation before training
    final: Scores | None  # that of the saved weights
    log: Sequence[Scores]  # Trainer's
    metric: str
    greater_is_better: bool
    learning_rate: float
    has_adapter: bool
    is_held_out: bool  # and so like the training data
    has_repeated: bool  # some of its training data

    def verdict(self) -> str | None:
        """None for a run that did no harm, as far as its figures tell."""
        if not (self.first and self.final):
            return self._verdict_without_scores()
        if not self._is_worse(self.final, self.first):
            return None
        key = self.metric
        if key == "eval_loss" and "eval_perplexity" in self.final:
            key = "eval_perplexity"
        form = {"eval_perplexity": ",.2f", "eval_accuracy": ".2%", "eval_f1": ".2%"}.get(key, ".4f")
        label = _LABELS.get(key, key.removeprefix("eval_").replace("_", " "))
        text = (
            f"this run made the model worse: its validation {label} went from "
            f"{self.first[key]:{form}} to {self.final[key]:{form}}. "
            + self._cause(self.first["eval_loss"], self.final["eval_loss"])
        )
        scored = [entry for entry in self.log if self.metric in entry]
        best = (max if self.greater_is_better else min)(scored, key=lambda e: e[self.metric])
        if self._is_worse(self.first, best):
            text += f" It was best at step {best['step']:,}, with {best[key]:{form}}."
        return text

    def _verdict_without_scores(self) -> str | None:
        if not (ends := self._training_losses()) or ends[1] < ends[0] + _CLEAR_RISE:
            return None
        return (
            "this run probably made the model worse: its training loss rose from "
            f"{ends[0]:.2f} to {ends[1]:.2f}. {self._lower_the_rate()}"
        )

    def _is_worse(self, one: Scores, other: Scores) -> bool:
        sign = -1 if self.greater_is_better else 1
        change = sign * (one[self.metric] - other[self.metric])
        return change > _NOTABLE_SHARE * abs(other[self.metric])

    def _training_losses(self) -> tuple[float, float] | None:
        """The first that was logged, and the mean of the last quarter."""
        losses = [entry["loss"] for entry in self.log if "loss" in entry]
        return (losses[0], fmean(losses[-max(1, len(losses) // 4) :])) if losses else None

    def _cause(self, loss_before: float, loss_after: float) -> str:
        is_rate_high = self.learning_rate >= (
            _HIGH_ADAPTER_RATE if self.has_adapter else _HIGH_RATE
        )
        if ends := self._training_losses():
            early, late = ends
            # The harm may be done before the first line of the log, which then hides the rise.
            is_as_bad = self.is_held_out and late > (loss_before + loss_after) / 2
            if late > early + _CLEAR_RISE or (is_as_bad and loss_after > loss_before):
                return f"It does badly on the training data too. {self._lower_the_rate()}"
        if self.has_repeated and self.is_held_out:
            return (
                "It has probably learned the training data by heart. Make fewer passes over it, "
                f"give more data, or {_STOP_EARLY}."
            )
        if is_rate_high:
            return self._lower_the_rate()
        if self.is_held_out:
            return (
                "The held-out part probably differs from the rest of the data, as it does when "
                "the data is sorted. Give a --validation_file that is like the training data."
            )
        by_heart = ", or it has learned the training data by heart" if self.has_repeated else ""
        return (
            f"The validation data probably differs from the training data{by_heart}. Mix such "
            f"data in with --data_weights, lower --learning_rate, or {_STOP_EARLY}."
        )

    def _lower_the_rate(self) -> str:
        return (
            f"--learning_rate {self.learning_rate:g} is probably too high: try "
            f"{self.learning_rate / 10:g}, or add --warmup_steps."
        )
