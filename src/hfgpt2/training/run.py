"""One training run, from its start or its checkpoint to the saved model."""

import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState

from hfgpt2.errors import UserError
from hfgpt2.models.fast.apply import KernelChoice
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.checks import METRIC_SCHEDULES
from hfgpt2.settings.resolve import Settings
from hfgpt2.storage import atomic
from hfgpt2.storage.record import read_record
from hfgpt2.tasks.base import Inputs, make_task
from hfgpt2.training import divergence, schedule
from hfgpt2.training.arguments import UNLIMITED_STEPS, training_arguments
from hfgpt2.training.budget import TimeBudget
from hfgpt2.training.cadence import Cadence
from hfgpt2.training.clock import Clock
from hfgpt2.training.engine.feed import Feed
from hfgpt2.training.engine.ledger import Entry, Ledger, Settling
from hfgpt2.training.engine.replay_trial import ReplayTrial
from hfgpt2.training.engine.step import Stepper
from hfgpt2.training.engine.step_report import Figures, Outcome
from hfgpt2.training.engine.unsharded import UnshardedStepper
from hfgpt2.training.inputs import batch_plan, step_limit
from hfgpt2.training.memory import peak_memory_bytes
from hfgpt2.training.preparation import batch_format, checked_compiling, checked_kernels, fast_model
from hfgpt2.training.reporting import summary
from hfgpt2.training.reporting.progress import Progress
from hfgpt2.training.reporting.results import evaluation_results
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.best import BestWeights
from hfgpt2.training.resume.checkpoints import Saver, WriteFailed, stored_optimizer_state
from hfgpt2.training.resume.start import Start
from hfgpt2.training.stopping import Interrupted, StopRequest
from hfgpt2.training.trainer import TaskTrainer

logger = logging.getLogger(__name__)

_SLOW_UPLOAD_BYTES_PER_SECOND = 10e6


class _NoStepsLeft(Exception):
    """Leaves Trainer's loop, which always makes at least one step."""


def _stepper(
    settings: Settings, inputs: Inputs, kernels: KernelChoice, ranks: Ranks, checkpoint: Path | None
) -> Stepper:
    if settings.skips_engine:
        model = fast_model(settings, inputs, kernels, checkpoint)
        return UnshardedStepper(model, settings, ranks.device)
    if ranks.stages == 1:
        return Stepper(fast_model(settings, inputs, kernels, checkpoint), settings)
    from hfgpt2.training.engine.pipeline import StagedStepper  # it imports DeepSpeed

    return StagedStepper(settings, inputs, kernels, ranks, checkpoint)


class Run(TrainerCallback):
    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        start: Start,
        ranks: Ranks,
        launched_at: float,
        on_checkpoint: Callable[[Path], None],
    ) -> None:
        self.settings, self.start, self.ranks = settings, start, ranks
        self.state = state = start.state
        self.clock = Clock(launched_at, state.seconds_used)
        corpus, split = inputs.corpus, start.split
        assert corpus.train is not None
        self._test_data = corpus.test
        plan = batch_plan(settings, split, ranks.replica)
        self.limit = step_limit(settings, corpus, split)
        self._shape = corpus.train.largest_batch(split.micro_batch, corpus.block_size)

        kernels = checked_kernels(settings, inputs, ranks, self._planned_tokens(), start)
        arguments = training_arguments(settings, split, self.limit)
        self.stepper = _stepper(settings, inputs, kernels, ranks, start.checkpoint)
        self.model = self.stepper.model
        kernels = checked_compiling(
            settings, self.stepper.stock_model, kernels, ranks, self._shape, start
        )
        self._kernels, state.kernels = kernels, dataclasses.asdict(kernels)
        self.record = summary.new_record(settings, inputs, start, kernels, ranks, self.limit)

        self.stop = StopRequest(ranks)
        self.cadence = Cadence(state, settings.save, corpus.train.steps_per_epoch(plan))
        self.progress = Progress(state)
        # Trainer's count of the tokens seen waits for the card at every micro-batch anyway.
        may_be_late = arguments.include_num_input_tokens_seen == "no"
        self.ledger = Ledger(ranks, self.stop, self._book, may_be_late=may_be_late)
        self._steps = corpus.train.steps(plan, state.step, state.data_position)
        self.best = BestWeights(state, start.checkpoint)
        self.saver = Saver(
            folder=settings.output_dir,
            settings=settings.save,
            inputs=inputs,
            model=self.model,
            shapes=self.stepper.trained_shapes,
            optim=settings.trainer.optim,
            ranks=ranks,
            damaged=start.damaged,
            on_checkpoint=on_checkpoint,
            last_step=state.step if start.checkpoint else None,
        )
        seconds = settings.run.budget_seconds
        self.budget = seconds and TimeBudget(seconds, self.clock, self.limit, self._closing_seconds)
        self.trainer = TaskTrainer(
            model=self.model,
            args=arguments,
            eval_dataset=corpus.validation,
            callbacks=[self, self.cadence, self.progress, Settling(self.ledger)],
            task=make_task(settings, inputs, kernels),
            steps=self._steps,
            run=state,
            stepper=self.stepper,
            ranks=ranks,
            settings=settings,
            check_stop=self.stop.check,
            until_failure=self.stop.until_failure,
            save=self._save_checkpoint,
        )
        self.trainer.ledger = self.ledger
        summary.announce(settings, self.record, kernels, self.saver.model_bytes // 4)

    def train(self) -> dict[str, float]:
        """Train, evaluate and save the model; return the results."""
        self.ranks.on_writers(self._check_room)
        with self.stop.listening():
            try:
                self._take_steps()
                return self._finish()
            except Interrupted as stop:
                if self.state.step and self.saver.last_step != self.state.step:
                    self._save_checkpoint()
                save = self.settings.save
                is_pinned = save.restart or save.named_checkpoint is not None
                raise self.stop.explained(stop, self.state.step, is_pinned) from None

    def _take_steps(self) -> None:
        try:
            self.trainer.train()
        except _NoStepsLeft:
            pass
        finally:
            self.progress.close()
            self.ledger.close()
            self.trainer.accumulator = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer, state = self.trainer, self.state
        self.stepper.attach(trainer)
        self._try_replay()
        if self.start.checkpoint:
            self._restore(self.start.checkpoint)
        stored_plan = min(state.planned_steps or math.inf, self.limit or UNLIMITED_STEPS)
        self._plan(int(stored_plan) if self.budget else self.limit or 0)
        self.cadence.fit(trainer.args, trainer.state, state.planned_steps)
        trainer.state.epoch = self.cadence.epoch()

        if state.evaluation_due and self.settings.trainer.do_eval:
            self._catch_up_evaluation()
        elif not state.step and self.settings.trainer.do_eval:
            trainer.evaluate()
            state.first_evaluation = state.last_evaluation
        is_spent = self.budget and self.ranks.on_first(self.budget.seconds_left) <= 0
        if is_spent and not state.step:
            raise UserError(
                f"--time_budget {self.settings.run.time_budget}: starting, evaluating and saving "
                "take all of it. Allow more time, or lower --max_eval_samples."
            )
        self.ranks.on_writers(self._open_folder)
        self.startup_seconds = self.clock.since_launch()
        if is_spent or state.step >= (self.limit or math.inf):
            raise _NoStepsLeft
        form = batch_format(self._kernels, self.ranks.device, self._shape)
        self.ledger.feed = Feed(self._steps, form, trainer.task.tokens, self.ranks.device)

    def _try_replay(self) -> None:
        trainer, kernels, split = self.trainer, self._kernels, self.start.split
        if self.state.step >= (self.limit or math.inf):
            return
        graphed = dataclasses.replace(kernels, graphed=True)
        trainer.accumulator = ReplayTrial(
            *(self.settings, kernels, self.ranks),
            form=batch_format(graphed, self.ranks.device, self._shape),
            vocabulary=self.saver.inputs.config.get_text_config().vocab_size,
            accumulation=split.accumulation,
            micro_batches=self._planned_tokens() / math.prod(self._shape),
        ).run(self.model, trainer.task.loss)
        if self.ranks.device.type == "cuda":
            self._kernels = dataclasses.replace(kernels, graphed=bool(trainer.accumulator))
        self.state.kernels = self.record["kernels"] = dataclasses.asdict(self._kernels)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        trainer, ledger, planned = self.trainer, self.ledger, 0
        if ledger.is_prompt and self.ranks.device.type == "cuda":
            torch.cuda.synchronize()  # for the step's seconds
        tokens, loss, seconds, position = trainer.step_outcome()
        if self.budget and self.ranks.is_first:
            planned = self.budget.planned_steps(self.state.step + ledger.is_prompt, seconds)
        ledger.send(
            Figures(loss, trainer.grad_norm, self.stepper.was_skipped(trainer)),
            tokens=tokens,
            position=position,
            learning_rate=trainer.learning_rate,
            planned_steps=planned,
            is_time_to_save=self.cadence.has_waited_long_enough(),
        )

    def _book(self, entry: Entry, outcome: Outcome, seconds: float) -> None:
        state, trainer = self.state, self.trainer
        divergence.check_step(state, outcome.loss, outcome.skipped, self.settings.precision)
        self.stepper.catch_up(outcome.skipped)
        state.data_position = entry.position
        for totals in (state.whole_run, state.since_log):
            totals.add(outcome.notes.tokens, outcome.loss, seconds)
        self.cadence.is_time_to_save = outcome.notes.is_time_to_save
        if outcome.skipped:
            self._plan(state.planned_steps)  # Trainer may not know, and have moved the schedule on
        if self.budget and not trainer.control.should_training_stop:
            # When this comes late, the next step can no longer be called off.
            self._plan(max(outcome.notes.planned_steps, state.step + entry.is_late))
            # A first step that compiles says little about the pace.
            if not math.isclose(state.planned_steps, self.cadence.fitted_steps, rel_tol=0.2):
                self.cadence.fit(trainer.args, trainer.state, state.planned_steps)
                logger.info("About %s steps fit in the budget.", f"{state.planned_steps:,}")
        if self.ranks.is_writer:
            self.clock.note(self.settings.output_dir)
        self.progress.advance()
        if entry.is_logged:
            trainer.log_late(entry.learning_rate, self.cadence.epoch())

    def _plan(self, steps: int) -> None:
        trainer = self.trainer
        self.state.planned_steps = trainer.state.max_steps = steps
        if not self._follows_metric:
            trainer.lr_scheduler = schedule.scheduler_at(
                self.state.updates,
                steps,
                trainer.optimizer,
                trainer.args,
                self.settings.json_schedule,
            )

    @property
    def _follows_metric(self) -> bool:
        return self.settings.trainer.lr_scheduler_type in METRIC_SCHEDULES

    def _restore(self, checkpoint: Path) -> None:
        trainer, state = self.trainer, self.state
        if (stored := stored_optimizer_state(checkpoint)) is None:
            logger.warning("%s holds the model only, so the optimizer starts afresh.", checkpoint)
        else:
            self.stepper.tensors.load_optimizer_state(stored)
        self.stepper.load_loss_scaler_state(state.loss_scaler)
        if state.metric_schedule:
            schedule.restore_metric_schedule(
                trainer.lr_scheduler, trainer.optimizer, state.metric_schedule
            )
        earlier = TrainerState.load_from_json(checkpoint / output_folder.TRAINER_STATE)
        trainer.state.global_step = state.step
        for name in ("log_history", "total_flos", "num_input_tokens_seen", "best_metric"):
            setattr(trainer.state, name, getattr(earlier, name))

    def _catch_up_evaluation(self) -> None:
        """A signal came between a step and its evaluation."""
        trainer = self.trainer
        metrics = trainer.evaluate()
        if self._follows_metric:
            trainer.lr_scheduler.step(metrics[self.cadence.metric_key(trainer.args)])
        if trainer.control.should_save:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        state, trainer, folder = self.state, self.trainer, self.settings.output_dir
        if not state.updates:
            return  # nothing but overflows so far
        trainer.store_flos()
        state.seconds_used = self.clock.used()
        state.loss_scaler = self.stepper.loss_scaler_state()
        if self._follows_metric:
            state.metric_schedule = schedule.metric_schedule_state(
                trainer.lr_scheduler, trainer.optimizer
            )
        if best := state.best_step:
            self._name_best()
        self.record["steps"] = state.step

        def add_state(checkpoint: Path) -> None:
            self.best.carry_into(checkpoint)
            state.write(checkpoint)
            trainer.state.save_to_json(checkpoint / output_folder.TRAINER_STATE)
            atomic.write_json(checkpoint / output_folder.RECORD, self.record)

        beaten = self.best.saved_step if self.best.saved_step != best else None
        unwanted = beaten if beaten and not self.cadence.keeps(beaten) else None
        self.saver.save_checkpoint(state.step, best, unwanted, self.stepper.tensors, add_state)
        self.best.found_in(output_folder.checkpoint_path(folder, state.step))

    def _name_best(self) -> None:
        logged, step = self.trainer.state, self.state.best_step or 0
        path = output_folder.checkpoint_path(self.settings.output_dir, step)
        logged.best_global_step, logged.best_model_checkpoint = step, str(path)

    def _finish(self) -> dict[str, float]:
        state, trainer, save = self.state, self.trainer, self.settings.save
        divergence.check_run(state, self.settings.precision)
        is_evaluated = (state.last_evaluation or {}).get("step") == state.step
        if self.settings.trainer.do_eval and not is_evaluated:
            trainer.evaluate()
        if save.save_strategy != "no" and self.saver.last_step != state.step:
            try:
                self._save_checkpoint()
            except WriteFailed:
                logger.warning("no room for a last checkpoint: saving the model alone.")

        final = state.last_evaluation if self.settings.trainer.do_eval else None
        if save.load_best_model_at_end and state.best_step:
            final = state.best_evaluation
            self._name_best()
            self.stepper.tensors.load_weights(self.best.read())
        self.record.update(
            steps=state.step, model_files=self.saver.save_final_model(self.stepper.tensors)
        )
        tested = {} if self._test_data is None else trainer.score(self._test_data)
        return {
            **trainer.training_results(),
            "train_samples": self.record["data"].get("train_blocks"),
            **evaluation_results(final, state.first_evaluation),
            **{key.replace("eval_", "test_", 1): value for key, value in tested.items()},
            "peak_memory_bytes": peak_memory_bytes(self.ranks),
            "startup_seconds": self.startup_seconds,
        }

    def _open_folder(self) -> None:
        """The first change to the folder: everything that could refuse the run has passed."""
        folder = self.settings.output_dir
        self.record["files"] = output_folder.own_files(folder, read_record(folder))
        if self.start.replaces_run:
            output_folder.clear_earlier_run(folder)
        atomic.write_json(folder / output_folder.RECORD, self.record)

    def _check_room(self) -> None:
        save, folder = self.settings.save, self.settings.output_dir
        sure = 0 if self.budget else self.cadence.saves_until(self.limit or 0)
        is_open_ended = save.save_strategy in ("time", "best") or bool(self.budget)
        held = output_folder.own_checkpoints(folder).values()
        is_reused = self.start.replaces_run or save.keep
        freed = sum(f.stat().st_size for c in held for f in c.iterdir()) if is_reused else 0
        last = int(save.save_strategy != "no")
        sure += 2 if save.load_best_model_at_end else 0  # the best, and the one that beats it
        self.saver.check_room(
            sure + last, math.inf if is_open_ended and last else sure + last, freed
        )

    def _closing_seconds(self) -> float:
        """Twice the evaluation and the save, since a periodic one may fall just before the end."""
        evaluating = (self.state.last_evaluation or {}).get("eval_runtime", 0.0)
        periodic = self.settings.trainer.eval_strategy != "no"
        hub = self.settings.hub
        uploaded = self.saver.model_bytes
        if hub.hub_strategy != "end":
            uploaded += self.saver.checkpoint_bytes
        uploading = uploaded / _SLOW_UPLOAD_BYTES_PER_SECOND if hub.push_to_hub else 0.0
        return (
            evaluating * (2 if periodic else 1.25) + 2.5 * self.saver.expected_seconds + uploading
        )

    def _planned_tokens(self) -> int:
        """This rank's. Where only a time budget limits the run, a guess at a fast card's speed."""
        split = self.start.split
        by_steps = (self.limit or math.inf) - self.state.step
        by_steps *= split.accumulation * math.prod(self._shape)
        seconds = (self.settings.run.budget_seconds or math.inf) - self.clock.used()
        return int(max(0, min(by_steps, seconds * 100_000)))
