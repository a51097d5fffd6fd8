"""Trainer, fed by our data order and computing our task's loss."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import AutocastKwargs, send_to_device
from transformers import (
    DefaultFlowCallback,
    PrinterCallback,
    ProgressCallback,
    TrainingArguments,
    set_seed,
)

from hfgpt2.compat.trainer_hooks import TrainerWithSaveHook
from hfgpt2.data.order import Step
from hfgpt2.errors import UserError
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.evaluation import evaluate_blocks
from hfgpt2.training.memory import peak_memory_bytes
from hfgpt2.training.optimizers import own_optimizer
from hfgpt2.training.run_state import RunState, Totals
from hfgpt2.training.step import Stepper
from hfgpt2.training.task import Batch, Task


class TaskTrainer(TrainerWithSaveHook):
    control: Any

    def __init__(
        self,
        *,
        task: Task,
        steps: Iterator[Step],
        run: RunState,
        stepper: Stepper,
        ranks: Ranks,
        settings: Settings,
        check_stop: Callable[[], None],
        save: Callable[[], None],
        until_failure: Callable[[Any], Iterator[Any]] = iter,
        **trainer_arguments: Any,
    ) -> None:
        super().__init__(**trainer_arguments)
        self.task, self.run, self.stepper, self.ranks = task, run, stepper, ranks
        self._steps, self._json_adam = until_failure(steps), settings.json_adam
        self._until_failure = until_failure
        self._check_stop, self._save_run = check_stop, save
        # The loss is already a share of the global batch's: Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        # A pass uses each weight once, so the cache would only hold a 16-bit copy of the model.
        self.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        for replaced in (DefaultFlowCallback, PrinterCallback, ProgressCallback):
            self.remove_callback(replaced)
        self.optimizer_cls_and_kwargs = (
            own_optimizer(settings, self.args) or self._stock_optimizer()
        )

    def _stock_optimizer(self) -> tuple[Any, dict[str, Any]]:
        try:
            kind, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        except ImportError as error:
            raise UserError(f"--optim {self.args.optim.value}: {error}") from None
        return torch.optim.Adam if self._json_adam == "adam" else kind, options

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        if self._json_adam:  # DeepSpeed's optimizers spare no biases or norms
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    def get_train_dataloader(self) -> Iterator[Step]:
        return self._steps

    def get_batch_samples(self, steps: Iterator[Step], *_: Any) -> tuple[list[Batch], int]:
        self._step_began = time.perf_counter()
        step = next(steps, None)
        self._check_stop()  # it raises if any rank has no step
        assert step is not None
        self._step = step
        self._step_loss = torch.zeros((), device=self.ranks.device)
        own_tokens = sum(map(self.task.tokens, self._step.batches))
        sums = self.ranks.sum(self._step.targets, own_tokens)
        targets, self._step_tokens = (int(total) // self.ranks.stages for total in sums)
        # No random state needs saving, and ranks do not share their dropout masks.
        entropy = np.random.SeedSequence([self.args.seed, self.run.step, self.ranks.rank])
        set_seed(int(entropy.generate_state(1)[0]))
        if self.ranks.stage:  # Trainer counts the tokens and operations of what it is given
            return [{"input_ids": torch.empty(0)} for _ in self._step.batches], targets
        return self._step.batches, targets

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: int) -> torch.Tensor:
        if self.ranks.stages == 1:
            return super().training_step(model, inputs, num_items_in_batch)
        # A pipeline takes all the micro-batches of a step at once.
        if self.accelerator.sync_gradients:
            batches = send_to_device(self._step.batches, self.ranks.device)
            loss = partial(self.compute_loss, num_items_in_batch=num_items_in_batch)
            self.model.take_step(model, batches, loss)
        return torch.zeros((), device=self.args.device)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.ranks.stages

    def compute_loss(self, model: Any, inputs: Batch, num_items_in_batch: int) -> torch.Tensor:
        share = self.task.loss(model, inputs, num_items_in_batch)
        self._step_loss += share.detach()
        # Replicas' gradients are averaged, and these shares have to add up.
        return share * self.ranks.replicas

    def step_outcome(self) -> tuple[int, float, float, dict[str, int] | None]:
        """The tokens, loss and seconds of the last step, and the place in the data after it."""
        (loss,) = self.ranks.sum(self._step_loss.item())
        return self._step_tokens, loss, time.perf_counter() - self._step_began, self._step.position

    def evaluate(self, **_: Any) -> dict[str, float]:
        metrics = self.score(self.eval_dataset)
        self.run.last_evaluation = {**metrics, "step": self.run.step}
        self.log({key: value for key, value in metrics.items() if isinstance(value, int | float)})
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def score(self, data: Any) -> dict[str, float]:
        return evaluate_blocks(
            self.model_wrapped,
            self.stepper.scorer(self.task),
            data,
            self.args.per_device_eval_batch_size,
            self.ranks,
            show_progress=not self.args.disable_tqdm,
            between_batches=self._check_stop,
            until_failure=self._until_failure,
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
                peak_memory_bytes=peak_memory_bytes(self.ranks),
            )
            if self.stepper.unreported_grad_norm is not None:
                logs["grad_norm"] = self.stepper.unreported_grad_norm.item()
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
