"""A run on ranks that have met: prepare, restore, loop, finish."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import psutil
from transformers import PreTrainedModel, TrainerCallback

from hfgpt2.data.order.steps import is_past_first_epoch
from hfgpt2.errors import RunError, UserError
from hfgpt2.models.fast.apply import KernelChoice
from hfgpt2.models.weights.loading import load_model
from hfgpt2.parallel import launcher
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.planning.cluster import host_memory_bytes
from hfgpt2.publishing import card
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.storage import atomic, network
from hfgpt2.storage.record import read_record
from hfgpt2.tasks.base import Inputs, Preliminaries, make_task
from hfgpt2.training.arguments import training_arguments
from hfgpt2.training.cadence import Cadence
from hfgpt2.training.clock import Clock
from hfgpt2.training.engine.replay_trial import ReplayTrial
from hfgpt2.training.engine.step import Stepper
from hfgpt2.training.engine.unsharded import UnshardedStepper
from hfgpt2.training.evaluation import starting_model
from hfgpt2.training.inputs import batch_plan, step_limit
from hfgpt2.training.loop import RunTrainer
from hfgpt2.training.memory import peak_memory_bytes
from hfgpt2.training.preparation import batch_format, checked_compiling, checked_kernels, fast_model
from hfgpt2.training.reporting import summary
from hfgpt2.training.reporting.callbacks import shield_from_trackers, stop_when_they_fail
from hfgpt2.training.reporting.progress import Progress
from hfgpt2.training.reporting.results import Results, evaluation_results, write_results
from hfgpt2.training.reporting.samples import FAILURES, Samples
from hfgpt2.training.reporting.verdict import Course
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.checkpoints import Saver, WriteFailed
from hfgpt2.training.resume.decay import SaveBeforeDecay, set_aside_decay
from hfgpt2.training.resume.identity import starting_digest
from hfgpt2.training.resume.start import Start
from hfgpt2.training.schedule import flat_steps
from hfgpt2.training.stopping import Interrupted, StopRequest, check_run

logger = logging.getLogger(__name__)

# Held while the run has something to save. Within it, a signal may ask the run to stop.
Listening = Callable[[StopRequest], AbstractContextManager[object]]


class Run:
    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        start: Start,
        ranks: Ranks,
        launched_at: float,
        on_checkpoint: Callable[[Path], None],
        callbacks: Sequence[TrainerCallback] = (),
    ) -> None:
        """Prepare: choose and check the kernels, load the model, and make the Trainer."""
        self.settings, self.inputs, self.start, self.ranks = settings, inputs, start, ranks
        self.state = state = start.state
        self.clock = Clock(launched_at, state.seconds_used)
        corpus, split = inputs.corpus, start.split
        assert corpus.train is not None
        plan = batch_plan(settings, split, ranks.replica)
        self.limit = step_limit(settings, corpus, split)
        self._shape = corpus.train.largest_batch(split.micro_batch, corpus.block_size)

        kernels = checked_kernels(settings, inputs, ranks, self._planned_tokens(), start)
        given = Preliminaries(
            *(ranks, plan, self.limit),
            starting_model=partial(starting_model, settings, inputs, kernels, ranks),
            starting_digest=partial(starting_digest, settings, kernels),
        )
        task = make_task(settings, inputs, kernels).made_ready(settings, inputs, given)
        arguments = training_arguments(settings, split, self.limit)
        self.stepper = self._stepper(kernels)
        self.model = self.stepper.model
        self._kernels = kernels = checked_compiling(
            settings, self.stepper.stock_model, kernels, ranks, self._shape, start
        )
        self.record = summary.new_record(settings, inputs, start, kernels, ranks, self.limit)

        self.stop = StopRequest(ranks)
        self.cadence = Cadence(state, settings.save, corpus.train.steps_per_epoch(plan))
        self.progress = Progress(state)
        self.samples = Samples(settings, inputs, ranks)
        schedule = settings.trainer.lr_scheduler_type, settings.trainer.lr_scheduler_kwargs
        is_flat = flat_steps(*schedule, 0) is not None and settings.save.save_strategy != "no"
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
            spared_step=(lambda: state.last_flat_step) if is_flat else None,
        )
        self.trainer = RunTrainer(
            model=self.model,
            args=arguments,
            eval_dataset=corpus.validation,
            callbacks=[self.cadence, SaveBeforeDecay(state, is_flat), self.progress, *callbacks],
            task=task,
            steps=corpus.train.steps(plan, state.step, state.data_position),
            run=state,
            stepper=self.stepper,
            ranks=ranks,
            settings=settings,
            record=self.record,
            cadence=self.cadence,
            samples=self.samples,
            saver=self.saver,
            clock=self.clock,
            stop=self.stop,
            own_callbacks=callbacks,
        )
        # Callbacks expect it there. Trainer itself would change the model's config to match it.
        self.trainer.callback_handler.processing_class = inputs.tokenizer
        self.samples.send_to(self.trainer.callback_handler.callbacks)
        stop_when_they_fail(self.trainer, callbacks, self.stop)
        shield_from_trackers(self.trainer)
        summary.announce(settings, self.record, kernels, self.saver.model_bytes // 4)
        summary.announce_mixture(settings, corpus.mixture, self.record)

    def train(self, listening: Listening = StopRequest.listening) -> Results:
        """To the saved model and its reports. A stop that leaves the state sound saves first."""
        self.ranks.on_writers(self._check_room)
        with listening(self.stop), network.waits_ended_afterwards():
            try:
                self._restore()
                self._loop()
                results = self._finish()
            except Interrupted as stop:
                if self.state.step and self.saver.last_step != self.state.step:
                    self.trainer.save_checkpoint()
                save = self.settings.save
                is_pinned = save.restart or save.named_checkpoint is not None
                raise self.stop.explained(stop, self.state.step, is_pinned) from None
        sample = self._sample(results)
        if self.ranks.is_writer:
            self._write_reports(results)
        return results if sample is None else results | {"sample": sample}

    def release_engine(self) -> None:
        """DeepSpeed's hooks would keep the model and the optimizer until the process ends."""
        if engine := self.trainer.deepspeed:
            engine.destroy()

    def _restore(self) -> None:
        """Make the optimizer and the engine, and bring them to where the run stands."""
        self.trainer.set_up()
        self.stepper.attach(self.trainer)
        if self.state.step < (self.limit or math.inf):
            self._try_replay()
        self.state.kernels = self.record["kernels"] = dataclasses.asdict(self._kernels)
        if self.start.checkpoint:
            self.trainer.restore(self.start.checkpoint)

    def _loop(self) -> None:
        trainer = self.trainer
        trainer.begin()
        has_time = not trainer.budget or self.ranks.on_first(trainer.budget.seconds_left) > 0
        if not has_time and not self.state.step:
            raise UserError(
                f"--time_budget {self.settings.run.time_budget}: starting, evaluating and saving "
                "take all of it. Allow more time, or lower --max_eval_samples."
            )
        self.ranks.on_writers(self._open_folder)
        self.startup_seconds = self.clock.since_launch()
        form = batch_format(self._kernels, self.ranks.device, self._shape)
        try:
            trainer.take_steps(form, has_time=has_time)
        finally:
            self.progress.close()
            trainer.accumulator = None

    def _finish(self) -> Results:
        """Evaluate, save a last checkpoint and the model, and score the test data."""
        state, trainer, save = self.state, self.trainer, self.settings.save
        check_run(state, self.settings.precision)
        is_evaluated = (state.last_evaluation or {}).get("step") == state.step
        if self.settings.trainer.do_eval and not is_evaluated:
            trainer.evaluate()
        if save.save_strategy != "no" and self.saver.last_step != state.step:
            try:
                trainer.save_checkpoint()
            except WriteFailed:
                logger.warning("no room for a last checkpoint: saving the model alone.")

        final = state.last_evaluation if self.settings.trainer.do_eval else None
        ending: Results = {}
        if state.step < state.planned_steps and self.cadence.is_out_of_patience(trainer.state):
            ending["stopped_early"] = True
            logger.info(
                "Stopped early at step %d of %d: %s has not improved since step %d.",
                *(state.step, state.planned_steps),
                *(self.cadence.metric_key(trainer.args), state.best_step),
            )
        if save.load_best_model_at_end and state.best_step:
            final, ending["best_step"] = state.best_evaluation, state.best_step
            trainer.load_best_weights()
        if verdict := self._course(final).verdict():
            ending["warning"] = verdict
        self.record["steps"] = state.step
        self._model_files = self.saver.save_final_model(self.stepper.tensors)
        test_data = self.inputs.corpus.test
        tested = {} if test_data is None else trainer.score(test_data)
        return {
            **trainer.training_results(),
            **ending,
            "train_samples": self.record["data"].get("train_blocks"),
            **evaluation_results(final, state.first_evaluation),
            **{key.replace("eval_", "test_", 1): value for key, value in tested.items()},
            "peak_memory_bytes": peak_memory_bytes(self.ranks),
            "startup_seconds": self.startup_seconds,
        }

    def _course(self, final: Results | None) -> Course:
        state, args = self.state, self.trainer.args
        metric = self.cadence.metric_key(args)
        return Course(
            *(state.first_evaluation, final, self.trainer.state.log_history, metric),
            greater_is_better=args.greater_is_better,
            learning_rate=args.learning_rate,
            has_adapter=bool(self.settings.lora.lora_rank),
            is_held_out=bool(self.record["data"].get("held_out")),
            has_repeated=self.cadence.epoch() > 1 or is_past_first_epoch(state.data_position),
        )

    def _sample(self, results: Results) -> str | None:
        """Adds the speed of generating to the results."""
        if not self.samples.are_written_here:
            return None
        try:
            text, generation = self.samples.write(
                self.model if self.ranks.stages == 1 else self._saved_model(),
                fused_kernels=self.settings.kernels.fused_kernels,
            )
        except FAILURES as error:
            logger.warning("the model is saved, but there is no sample: %s", error)
            return None
        results["generation_latency_seconds"] = generation.seconds
        results["generation_tokens_per_second"] = generation.new_tokens / generation.seconds
        return text

    def _write_reports(self, results: Results) -> None:
        from hfgpt2.reports.charts import plot_run  # matplotlib would slow the start

        folder, record = self.settings.output_dir, self.record
        record["status"], record["results"] = "finished", results
        earlier, written = set(record["files"]), set(self._model_files)
        if card.NAME in earlier:
            card.write_card(folder, record)
            written.add(card.NAME)
        else:
            logger.warning(
                "%s is not ours, so it stays in place of a model card.", folder / card.NAME
            )
        output_folder.remove_files(folder, earlier - written)
        write_results(folder, results)
        self.trainer.state.save_to_json(folder / output_folder.TRAINER_STATE)
        plot_run(self.trainer.state.log_history, folder / output_folder.CHART)
        record["files"] = sorted(written)
        # Last, since this is what says that the run is finished.
        atomic.write_json(folder / output_folder.RECORD, record)

    def _stepper(self, kernels: KernelChoice) -> Stepper:
        settings, inputs, checkpoint = self.settings, self.inputs, self.start.checkpoint
        if settings.skips_engine:
            model = fast_model(settings, inputs, kernels, checkpoint)
            return UnshardedStepper(model, settings, self.ranks.device)
        if self.ranks.stages == 1:
            return Stepper(fast_model(settings, inputs, kernels, checkpoint), settings)
        from hfgpt2.training.engine.pipeline import StagedStepper  # it imports DeepSpeed

        return StagedStepper(settings, inputs, kernels, self.ranks, checkpoint)

    def _try_replay(self) -> None:
        trainer, kernels = self.trainer, self._kernels
        graphed = dataclasses.replace(kernels, graphed=True)
        trainer.accumulator = ReplayTrial(
            *(self.settings, kernels, self.ranks),
            form=batch_format(graphed, self.ranks.device, self._shape),
            vocabulary=self.inputs.config.get_text_config().vocab_size,
            accumulation=self.start.split.accumulation,
            micro_batches=self._planned_tokens() / math.prod(self._shape),
        ).run(self.model, trainer.task.loss)
        if self.ranks.device.type == "cuda":
            self._kernels = dataclasses.replace(kernels, graphed=bool(trainer.accumulator))

    def _planned_tokens(self) -> int:
        """This rank's. Where only a time budget limits the run, a guess at a fast card's speed."""
        by_steps = (self.limit or math.inf) - self.state.step
        by_steps *= self.start.split.accumulation * math.prod(self._shape)
        seconds = (self.settings.run.budget_seconds or math.inf) - self.clock.used()
        return int(max(0, min(by_steps, seconds * 100_000)))

    def _check_room(self) -> None:
        save, folder = self.settings.save, self.settings.output_dir
        has_budget = bool(self.trainer.budget)
        sure = 0 if has_budget else self.cadence.saves_until(self.limit or 0)
        is_open_ended = save.save_strategy in ("time", "best") or has_budget
        held = output_folder.own_checkpoints(folder).values()
        is_reused = self.start.replaces_run or save.keep
        freed = sum(f.stat().st_size for c in held for f in c.iterdir()) if is_reused else 0
        last = int(save.save_strategy != "no")
        sure += 2 if save.load_best_model_at_end else 0  # the best, and the one that beats it
        sure += bool(self.saver.spared_step and not self.state.last_flat_step)
        self.saver.check_room(
            sure + last, math.inf if is_open_ended and last else sure + last, freed
        )

    def _open_folder(self) -> None:
        """The first change to the folder: everything that could refuse the run has passed."""
        folder = self.settings.output_dir
        self.record["files"] = output_folder.own_files(folder, read_record(folder))
        if self.start.replaces_run:
            output_folder.clear_earlier_run(folder)
        if self.start.goes_back:
            set_aside_decay(folder, self.state.step, self.settings.save)
        atomic.write_json(folder / output_folder.RECORD, self.record)

    def _saved_model(self) -> PreTrainedModel:
        """A pipeline's first rank has only its own stage, so it loads the whole on its CPU."""
        used = psutil.Process().memory_info().rss * launcher.place().local_size
        free = min(psutil.virtual_memory().available, host_memory_bytes() - used)
        if 2.5 * self.saver.model_bytes > free:  # the C decoder makes a copy
            raise RunError("it is too large for one process. See `hfgpt2 generate --mp_size`.")
        source = ModelSettings(str(self.settings.output_dir))
        return load_model(source, self.inputs.config, self.inputs.tokenizer)
