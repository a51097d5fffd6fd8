"""Trainer, taking one step: our batches, our task's loss, and any kind of engine."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import AutocastKwargs, send_to_device
from torch import Tensor, nn
from transformers import (
    DefaultFlowCallback,
    PrinterCallback,
    TrainerControl,
    TrainingArguments,
    set_seed,
)
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from hfgpt2.compat.trainer_hooks import TrainerWithHooks
from hfgpt2.data.order.blocks import Examples, MicroBatch
from hfgpt2.data.order.steps import Step
from hfgpt2.errors import UserError
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.optimizers import MUON
from hfgpt2.settings.resolve import Settings
from hfgpt2.tasks.base import Task
from hfgpt2.training.engine.feed import ReadyStep
from hfgpt2.training.engine.optimizers import muon_for, own_optimizer
from hfgpt2.training.engine.replay import Accumulator
from hfgpt2.training.engine.step import Stepper
from hfgpt2.training.evaluation import evaluate_blocks
from hfgpt2.training.resume.run_state import RunState, Totals

logger = logging.getLogger(__name__)


class TaskTrainer(TrainerWithHooks):
    """`loop.RunTrainer` adds what comes between the steps, and needs no `check_stop` or `save`."""

    control: TrainerControl
    model_wrapped: nn.Module
    accumulator: Accumulator | None = None  # takes the place of Trainer's own backward passes

    def __init__(
        self,
        *,
        task: Task,
        steps: Iterator[Step],
        run: RunState,
        stepper: Stepper,
        ranks: Ranks,
        settings: Settings,
        check_stop: Callable[[], None] = lambda: None,
        save: Callable[[], None] = lambda: None,
        **trainer_arguments: Any,
    ) -> None:
        super().__init__(**trainer_arguments)
        self.task, self.run, self.stepper, self.ranks = task, run, stepper, ranks
        self.settings, self._steps, self._has_updated = settings, steps, False
        self._check_stop, self._save_run = check_stop, save
        if stepper.wrapper:
            self.model_wrapped = stepper.wrapper
        self._no_loss = torch.zeros((), device=self.args.device)
        # The loss is already a share of the global batch's: Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        # A pass uses each weight once, so the cache would only hold a 16-bit copy of the model.
        self.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        for replaced in (DefaultFlowCallback, PrinterCallback, DEFAULT_PROGRESS_CALLBACK):
            self.remove_callback(replaced)
        self.optimizer_cls_and_kwargs = (
            muon_for(stepper.stock_model, settings, self.args)
            if settings.trainer.optim == MUON
            else own_optimizer(settings, self.args) or self._stock_optimizer()
        )

    def _stock_optimizer(self) -> tuple[type[torch.optim.Optimizer], dict[str, object]]:
        try:
            kind, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        except ImportError as error:
            raise UserError(f"--optim {self.args.optim.value}: {error}") from None
        return torch.optim.Adam if self.settings.json_adam == "adam" else kind, options

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        if self.settings.json_adam:  # DeepSpeed's optimizers spare no biases or norms
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    def get_train_dataloader(self) -> Iterator[Step]:
        return self._steps

    def get_batch_samples(self, *_: object) -> tuple[list[MicroBatch], Tensor]:
        """Trainer only counts the tokens and operations of these."""
        self._step_began = time.perf_counter()
        self._ready, targets = self.next_step()
        batches = self._ready.step.batches
        if self.ranks.stage:
            return [{"input_ids": torch.empty(0)} for _ in batches], targets
        return batches, targets

    def next_step(self) -> tuple[ReadyStep, Tensor]:
        """With the count of the global batch's targets."""
        self._check_stop()
        step = next(self._steps)
        targets = max(1.0, self.ranks.sum(step.targets)[0] / self.ranks.stages)
        ready = ReadyStep(step, step.batches, sum(map(self.task.tokens, step.batches)))
        return ready, torch.tensor(targets, device=self.ranks.device)

    def training_step(
        self, model: nn.Module, inputs: MicroBatch, num_items_in_batch: Tensor
    ) -> Tensor:
        """The call for a step's last micro-batch takes them all: a pipeline needs them at once, and
        the first fp16 step may need them again. `step_outcome` has the loss."""
        if self.accelerator.sync_gradients:
            if self.state.global_step == 0 and self.stepper.may_search_scale():
                self._search_scale(model, num_items_in_batch)
            else:
                self._backward_passes(model, num_items_in_batch)
            self.stepper.update()
            self._has_updated = True
        return self._no_loss

    def _search_scale(self, model: nn.Module, targets: Tensor) -> None:
        """Repeat the first step until it fits in fp16, rather than lose updates on the way down."""
        scale = self.stepper.scale
        assert scale is not None
        first = scale.value()
        while True:
            before, value = scale.state(), scale.value()
            self._backward_passes(model, targets)
            if not self.stepper.lowers_scale(self, before, value):
                break
        if value != first:
            logger.info("The fp16 loss scale starts at %g, since %g overflows.", value, first)

    def _backward_passes(self, model: nn.Module, targets: Tensor) -> None:
        # No random state needs saving, and ranks do not share their dropout masks.
        entropy = np.random.SeedSequence([self.args.seed, self.state.global_step, self.ranks.rank])
        set_seed(int(entropy.generate_state(1)[0]))
        scale, batches = self.stepper.begin(), self._ready.batches
        self._step_loss = torch.zeros((), device=self.ranks.device)
        if self.accumulator:
            self._accumulate(self.accumulator, targets, scale)
        elif self.ranks.stages > 1:
            self.before_update()
            batches = send_to_device(batches, self.ranks.device, non_blocking=True)
            self.model.take_step(model, batches, partial(self._share, targets=targets))
        else:
            always = self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
            for number, batch in enumerate(batches, 1):
                self.accelerator.sync_gradients = is_last = number == len(batches)
                exchanges = is_last or always or self.is_deepspeed_enabled
                on_device = send_to_device(batch, self.ranks.device, non_blocking=True)
                with nullcontext() if exchanges else self.accelerator.no_sync(model):
                    super().training_step(model, on_device, targets)

    def _accumulate(self, sums: Accumulator, targets: Tensor, scale: Tensor | float) -> None:
        if not self.model.training:
            self.model_wrapped.train()
        sums.zero(targets, scale * self.ranks.replicas)
        for batch in self._ready.batches:
            sums.add(batch)
        self._step_loss = sums.loss
        if not self._has_updated:
            sums.release()  # the first update makes the optimizer's state, and needs the room
        self.before_update()
        self.stepper.take_gradients(self, sums.weights, sums.gradients, sums.flat)

    def before_update(self) -> None:
        """The step's forward passes are queued, and its weights are not yet touched."""

    def compute_loss(
        self, model: nn.Module, inputs: MicroBatch, num_items_in_batch: Tensor
    ) -> Tensor:
        share = self._share(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self.before_update()  # DeepSpeed updates within the last backward pass
        return self.stepper.scaled(share)

    def _share(self, model: nn.Module, batch: MicroBatch, targets: Tensor) -> Tensor:
        share = self.task.loss(model, batch, targets)
        self._step_loss += share.detach()
        # Replicas' gradients are averaged, and these shares have to add up.
        return share * self.ranks.replicas

    def applied_grad_norm(self) -> Tensor | float | None:
        return self.stepper.applied_grad_norm(self)

    def step_outcome(self) -> tuple[int, Tensor, float, dict[str, int] | None]:
        """Of the step that has just been queued: this rank's tokens and share of the loss, the
        seconds so far, and the place in the data after it."""
        seconds = time.perf_counter() - self._step_began
        return self._ready.tokens, self._step_loss, seconds, self._ready.step.position

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.ranks.stages

    def floating_point_ops(self, inputs: MicroBatch) -> int:
        return inputs["input_ids"].numel() * self._operations_per_token

    @cached_property
    def _operations_per_token(self) -> int:
        """Trainer would count the model's parameters for every micro-batch."""
        return super().floating_point_ops({"input_ids": torch.empty(1)})

    def evaluate(self, **_: object) -> dict[str, float]:
        metrics = self.score(self.eval_dataset)
        self.run.last_evaluation = {**metrics, "step": self.run.step}
        self.log({key: value for key, value in metrics.items() if isinstance(value, int | float)})
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def score(self, data: Examples) -> dict[str, float]:
        return self._score(data, self._check_stop)

    def _score(
        self,
        data: Examples,
        between_batches: Callable[[], None],
        until_failure: Callable[[Iterable[MicroBatch]], Iterable[MicroBatch]] = iter,
    ) -> dict[str, float]:
        if self.accumulator:
            self.accumulator.release()
        return evaluate_blocks(
            self.model_wrapped,
            self.stepper.scorer(self.task),
            data,
            self.args.per_device_eval_batch_size,
            self.ranks,
            show_progress=not self.args.disable_tqdm,
            between_batches=between_batches,
            until_failure=until_failure,
        )

    def save_checkpoint(self) -> None:
        self._save_run()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Trainer's own averages count from this process's start, not from the run's."""
        run = self.run
        if "loss" in logs:
            logs.update(
                loss=run.since_log.mean_loss,
                tokens_per_second=run.since_log.tokens_per_second,
                train_seconds=run.whole_run.seconds,
            )
            if run.skipped_steps:
                logs["skipped_steps"] = run.skipped_steps
            run.since_log = Totals()
        elif "train_loss" in logs:
            logs.update(self.training_results())
        super().log(logs, start_time)

    def training_results(self) -> dict[str, float]:
        totals = self.run.whole_run
        blocks = totals.steps * self.get_total_train_batch_size(self.args)
        return {
            "epoch": self.state.epoch,
            "total_flos": self.state.total_flos,
            "train_loss": totals.mean_loss,
            "train_runtime": totals.seconds,
            "train_samples_per_second": blocks / totals.seconds,
            "train_steps_per_second": totals.steps / totals.seconds,
            "train_steps": totals.steps,
            "train_skipped_steps": self.run.skipped_steps,
            "train_tokens": totals.tokens,
            "train_tokens_per_second": totals.tokens_per_second,
        }
