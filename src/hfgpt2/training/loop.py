"""What happens between a run's steps: booking them, planning the rest, saving and restoring."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerState

from hfgpt2.compat.swapping import swapped
from hfgpt2.data.order.blocks import Examples
from hfgpt2.settings.checks import METRIC_SCHEDULES
from hfgpt2.storage import atomic
from hfgpt2.storage.record import RunRecord
from hfgpt2.training import schedule
from hfgpt2.training.arguments import UNLIMITED_STEPS
from hfgpt2.training.cadence import Cadence
from hfgpt2.training.clock import Clock, TimeBudget
from hfgpt2.training.engine.feed import BatchFormat, Feed, ReadyStep
from hfgpt2.training.engine.ledger import Entry, Ledger
from hfgpt2.training.engine.step_report import StepFigures, StepOutcome
from hfgpt2.training.reporting.callbacks import callback_states, restore_callbacks
from hfgpt2.training.reporting.samples import Samples
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.checkpoints import BestWeights, Saver, stored_optimizer_state
from hfgpt2.training.stopping import StopRequest, check_step
from hfgpt2.training.trainer import TaskTrainer
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_SLOW_UPLOAD_BYTES_PER_SECOND = 10e6


class RunTrainer(TaskTrainer):
    """Call `set_up`, `restore`, `begin` and `take_steps`, in that order."""

    def __init__(
        self,
        *,
        record: RunRecord,
        cadence: Cadence,
        samples: Samples,
        saver: Saver,
        clock: Clock,
        stop: StopRequest,
        own_callbacks: Sequence[TrainerCallback],
        **arguments: Any,
    ) -> None:
        super().__init__(**arguments)
        self.record, self.cadence, self.saver = record, cadence, saver
        self.clock, self.stop, self.limit = clock, stop, record["step_limit"]
        self.samples = samples
        self._own_callbacks = own_callbacks  # the caller's, whose state is saved too
        self.best = BestWeights(self.run, None)
        # Trainer's count of the tokens seen waits for the card at every micro-batch anyway.
        may_be_late = self.args.include_num_input_tokens_seen == "no"
        self.ledger = Ledger(self.ranks, stop, self._book, may_be_late=may_be_late)
        seconds = self.settings.run.budget_seconds
        self.budget = (
            TimeBudget(seconds, clock, self.limit, self._closing_seconds) if seconds else None
        )
        self._follows_metric = self.settings.trainer.lr_scheduler_type in METRIC_SCHEDULES

    def restore(self, checkpoint: Path) -> None:
        """All but the weights, which the model was loaded with."""
        run = self.run
        if (stored := stored_optimizer_state(checkpoint)) is None:
            logger.warning("%s holds the model only, so the optimizer starts afresh.", checkpoint)
        else:
            self.stepper.tensors.load_optimizer_state(stored)
        self.stepper.load_loss_scaler_state(run.loss_scaler)
        if run.metric_schedule:
            schedule.restore_metric_schedule(self.lr_scheduler, self.optimizer, run.metric_schedule)
        self.best.found_in(checkpoint)
        earlier = TrainerState.load_from_json(checkpoint / output_folder.TRAINER_STATE)
        self.state.global_step = run.step
        for name in ("log_history", "total_flos", "num_input_tokens_seen"):
            setattr(self.state, name, getattr(earlier, name))
        if run.last_evaluation:  # Scores on other validation data no longer count.
            self.state.best_metric = earlier.best_metric
        restore_callbacks(self._own_callbacks, earlier)

    def begin(self) -> None:
        """Plan the steps, tell the callbacks, and evaluate and sample if that is due."""
        run = self.run
        stored_plan = min(run.planned_steps or math.inf, self.limit or UNLIMITED_STEPS)
        self._plan(int(stored_plan) if self.budget else self.limit or 0)
        self.cadence.fit(self.args, self.state, run.planned_steps)
        self.state.epoch = self.cadence.epoch()
        # We load the best weights ourselves, and EarlyStoppingCallback would warn that nobody does.
        loads_best = self.settings.save.load_best_model_at_end
        with swapped(self.args, "load_best_model_at_end", loads_best):
            self.control = self.callback_handler.on_train_begin(self.args, self.state, self.control)
        if not run.step:
            self.after_due_work()
        if not self.settings.trainer.do_eval:
            return
        if run.evaluation_due:  # A signal came between a step and its evaluation.
            self.control.should_evaluate = True
            self.do_due_work()
        elif not run.step:
            self.evaluate()
            run.first_evaluation = run.last_evaluation

    def take_steps(self, form: BatchFormat, *, has_time: bool) -> None:
        """Trainer's loop, an epoch at a time, until the plan or a callback ends it."""
        events = self.callback_handler
        is_called_off = self.run.step and self.control.should_training_stop
        if is_called_off or not has_time or self.run.step >= (self.limit or math.inf):
            self.control = events.on_train_end(self.args, self.state, self.control)
            return
        self.ledger.feed = Feed(self._steps, form, self.task.tokens, self.ranks.device)
        try:
            while not (self.ledger.last and self.control.should_training_stop):
                self.control = events.on_epoch_begin(self.args, self.state, self.control)
                self.run_epoch()
            self.wind_up()
        finally:
            self.ledger.feed.close()

    def next_step(self) -> tuple[ReadyStep, Tensor]:
        return self.ledger.next_step()

    def before_update(self) -> None:
        self.ledger.before_update()
        self._learning_rate = float(self.optimizer.param_groups[0]["lr"])

    def after_step(self) -> None:
        ledger, planned = self.ledger, 0
        if ledger.is_prompt and self.ranks.device.type == "cuda":
            torch.cuda.synchronize()  # for the step's seconds
        tokens, loss, seconds, position = self.step_outcome()
        if self.budget and self.ranks.is_first:
            planned = self.budget.planned_steps(self.run.step + ledger.is_prompt, seconds)
        ledger.send(
            StepFigures(loss, self.grad_norm, self.stepper.was_skipped(self)),
            tokens=tokens,
            position=position,
            learning_rate=self._learning_rate,
            planned_steps=planned,
            is_time_to_save=self.cadence.has_waited_long_enough(),
        )

    def before_due_work(self) -> None:
        """A step that is still on the card is logged once it is booked. All else waits for it."""
        if entry := self.ledger.open:
            control = self.control
            entry.is_logged |= control.should_log
            control.should_log = False
            if control.should_evaluate or control.should_save or control.should_training_stop:
                self.ledger.settle()

    def after_due_work(self) -> None:
        # A time budget plans anew at every step, and the cadence only now and then.
        if self.samples.is_due(self.state.global_step, self.cadence.fitted_steps):
            self.ledger.settle()
            self.samples.show(self.model, self.state.global_step)

    def _book(self, entry: Entry, outcome: StepOutcome, seconds: float) -> None:
        run = self.run
        check_step(run, outcome.loss, outcome.skipped, self.settings.precision)
        self.stepper.catch_up(outcome.skipped)
        run.data_position = entry.position
        for totals in (run.whole_run, run.since_log):
            totals.add(outcome.notes.tokens, outcome.loss, seconds)
        self.cadence.is_time_to_save = outcome.notes.is_time_to_save
        if outcome.skipped:
            self._plan(run.planned_steps)  # Trainer may not know, and have moved the schedule on
        if self.budget and not self.control.should_training_stop:
            # When this comes late, the next step can no longer be called off.
            self._plan(max(outcome.notes.planned_steps, run.step + entry.is_late))
            # A first step that compiles says little about the pace.
            if not math.isclose(run.planned_steps, self.cadence.fitted_steps, rel_tol=0.2):
                self.cadence.fit(self.args, self.state, run.planned_steps)
                logger.info(
                    "About %s in the budget.", counted(run.planned_steps, "step fits", "steps fit")
                )
        if self.ranks.is_writer:
            self.clock.note(self.settings.output_dir)
        if entry.is_logged:
            self._log_late(entry.learning_rate)

    def _plan(self, steps: int) -> None:
        self.run.planned_steps = self.state.max_steps = steps
        if not self._follows_metric:
            self.lr_scheduler = self.callback_handler.lr_scheduler = schedule.scheduler_at(
                self.run.updates, steps, self.optimizer, self.args, self.settings.json_schedule
            )

    def _log_late(self, learning_rate: float) -> None:
        """The last booked step's line, under its own number."""
        state = self.state
        present = state.global_step, state.epoch
        state.global_step, state.epoch = self.run.step, self.cadence.epoch()
        try:
            self.log({"loss": 0.0, "learning_rate": learning_rate})
        finally:
            state.global_step, state.epoch = present

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and (last := self.ledger.last):
            logs.update(peak_memory_bytes=last.notes.peak_memory_bytes, grad_norm=last.grad_norm)
        super().log(logs, start_time)

    def score(self, data: Examples) -> dict[str, float]:
        return self._score(data, self.stop.check, self.stop.until_failure)

    def save_checkpoint(self) -> None:
        run, best = self.run, self.run.best_step
        if not run.updates:
            return  # nothing but overflows so far
        self.store_flos()
        run.seconds_used = self.clock.used()
        run.loss_scaler = self.stepper.loss_scaler_state()
        if self._follows_metric:
            run.metric_schedule = schedule.metric_schedule_state(self.lr_scheduler, self.optimizer)
        self._name_best()
        self.state.stateful_callbacks |= callback_states(self._own_callbacks)
        self.record["steps"] = run.step

        def add_state(checkpoint: Path) -> None:
            self.best.carry_into(checkpoint)
            run.write(checkpoint)
            self.state.save_to_json(checkpoint / output_folder.TRAINER_STATE)
            atomic.write_json(checkpoint / output_folder.RECORD, self.record)

        beaten = self.best.saved_step if self.best.saved_step != best else None
        unwanted = beaten if beaten and not self.cadence.keeps(beaten) else None
        self.saver.save_checkpoint(run.step, best, unwanted, self.stepper.tensors, add_state)
        self.best.found_in(output_folder.checkpoint_path(self.settings.output_dir, run.step))

    def load_best_weights(self) -> None:
        self._name_best()
        self.stepper.tensors.load_weights(self.best.read())

    def _name_best(self) -> None:
        if (best := self.run.best_evaluation) and (step := self.run.best_step):
            path = output_folder.checkpoint_path(self.settings.output_dir, step)
            self.state.best_global_step, self.state.best_model_checkpoint = step, str(path)
            self.state.best_metric = best[self.cadence.metric_key(self.args)]

    def _closing_seconds(self) -> float:
        """Twice the evaluation and the save, since a periodic one may fall just before the end."""
        evaluating = (self.run.last_evaluation or {}).get("eval_runtime", 0.0)
        periodic = self.settings.trainer.eval_strategy != "no"
        hub = self.settings.hub
        uploaded = self.saver.model_bytes
        if hub.hub_strategy != "end":
            uploaded += self.saver.checkpoint_bytes
        uploading = uploaded / _SLOW_UPLOAD_BYTES_PER_SECOND if hub.push_to_hub else 0.0
        return (
            evaluating * (2 if periodic else 1.25) + 2.5 * self.saver.expected_seconds + uploading
        )
