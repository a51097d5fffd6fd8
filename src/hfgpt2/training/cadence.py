"""When a run logs, evaluates and saves, and when it has stopped improving.

Trainer sees the data as endless, which lets a resumed run begin at any step. So epochs are counted
and ended here.
"""

import math
import time

from transformers import DefaultFlowCallback, TrainerControl, TrainerState, TrainingArguments

from hfgpt2.settings.run import SaveSettings
from hfgpt2.training.resume.run_state import RunState


class Cadence(DefaultFlowCallback):
    def __init__(self, run: RunState, save: SaveSettings, steps_per_epoch: int | None) -> None:
        self._run, self._save = run, save
        self._steps_per_epoch = steps_per_epoch
        self._saved_at = time.monotonic()
        self._save_steps = math.inf
        self.fitted_steps = 0
        self.is_time_to_save = False  # on any rank: clocks differ, and all must save at one step

    def fit(self, args: TrainingArguments, state: TrainerState, planned_steps: int) -> None:
        """Turn the cadences that are shares of the run into steps."""
        state.compute_steps(args, planned_steps)
        self.fitted_steps = planned_steps
        self._save_steps = self._steps_between_saves(planned_steps)

    def saves_until(self, last_step: int) -> int:
        """How many checkpoints are sure to come before the last step's."""
        every = self._steps_between_saves(last_step)
        return int((last_step - 1) // every - self._run.step // every)

    def keeps(self, best_step: int) -> bool:
        """Whether a checkpoint that is no longer the best was wanted for its own sake."""
        return self._save.save_strategy == "best" or best_step % self._save_steps == 0

    @staticmethod
    def metric_key(args: TrainingArguments) -> str:
        return "eval_" + args.metric_for_best_model.removeprefix("eval_")

    def epoch(self, step: int | None = None) -> float:
        step = self._run.step if step is None else step
        return step / (self._steps_per_epoch or self._run.planned_steps)

    def is_out_of_patience(self, state: TrainerState) -> bool:
        """Counted in the log, which every checkpoint holds, so a restart changes nothing."""
        patience, best = self._save.early_stopping_patience, self._run.best_step
        if not (patience and best):
            return False
        later = {e["step"] for e in state.log_history if "eval_loss" in e and e["step"] > best}
        return len(later) >= patience

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        control.should_training_stop |= self.is_out_of_patience(state)

    def has_waited_long_enough(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._save.save_minutes

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        state.epoch = self.epoch(state.global_step)
        super().on_step_end(args, state, control)
        is_last = control.should_training_stop
        if is_last or state.epoch.is_integer():
            super().on_epoch_end(args, state, control)
        control.should_log |= is_last and args.logging_strategy != "no"
        # The last step's checkpoint waits for the final evaluation to find the model sound.
        control.should_save |= self._is_save_due(state.global_step) and not is_last
        control.should_epoch_stop |= state.epoch.is_integer()
        self._run.evaluation_due = control.should_evaluate

    def on_epoch_end(self, *args: object, **kwargs: object) -> None:
        pass

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **kwargs: object,
    ) -> None:
        run = self._run
        was_due, run.evaluation_due = run.evaluation_due, False
        wants_best = self._save.load_best_model_at_end or self._save.save_strategy == "best"
        if not (was_due and wants_best and run.updates):
            return
        key = self.metric_key(args)
        sign = 1 if args.greater_is_better else -1
        if run.best_evaluation is None or sign * metrics[key] > sign * run.best_evaluation[key]:
            run.best_evaluation = run.last_evaluation
            control.should_save = True
        control.should_training_stop |= self.is_out_of_patience(state)

    def on_save(self, *args: object, **kwargs: object) -> None:
        self._saved_at, self.is_time_to_save = time.monotonic(), False

    def _steps_between_saves(self, planned_steps: int) -> float:
        every = self._save.save_steps
        if self._save.save_strategy == "steps":
            return every if every >= 1 else math.ceil(every * planned_steps)
        if self._save.save_strategy == "epoch" and self._steps_per_epoch:
            return self._steps_per_epoch
        return math.inf

    def _is_save_due(self, step: int) -> bool:
        if self._save.save_strategy == "time":
            return self.is_time_to_save
        return step % self._save_steps == 0
