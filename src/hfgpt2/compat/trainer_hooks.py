"""Trainer, with public hooks where it has only private ones."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from hfgpt2.compat.swapping import swapped


class TrainerWithSaveHook(Trainer):
    def save_checkpoint(self) -> None:
        raise NotImplementedError

    def _save_checkpoint(self, *_args: Any, **_kwargs: Any) -> None:
        self.save_checkpoint()


class TrainerWithHooks(TrainerWithSaveHook):
    """`train` makes the optimizer and the engine and at once starts its loop, which leaves no
    place to restore them. Here it also comes in parts: `set_up`, `run_epoch` and `wind_up`."""

    run_epoch: Callable[[], None]  # steps, until `control` says that the epoch or the training ends
    wind_up: Callable[[], object]  # the closing line of the log, and `on_train_end`
    grad_norm: Tensor | float = 0.0  # of the last step, before clipping
    _is_setting_up = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.callback_handler.callbacks.insert(0, _StepEnd(self))

    def set_up(self) -> None:
        """All that `train` does before its first step. Callbacks hear nothing of it."""
        with swapped(self, "_is_setting_up", True), swapped(self.callback_handler, "callbacks", []):
            self.train()
        self.control.should_training_stop = False

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        self.run_epoch = partial(super()._run_epoch, *args, **kwargs)
        if self._is_setting_up:
            self.control.should_training_stop = True
        else:
            self.run_epoch()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> object:
        self.wind_up = partial(super()._finalize_training, *args, **kwargs)
        return None if self._is_setting_up else self.wind_up()

    def after_step(self) -> None:
        """The step is counted, and no callback has heard of its end yet."""

    def before_due_work(self) -> None:
        """The callbacks have said in `control` whether to log, evaluate, save or stop."""

    def after_due_work(self) -> None:
        """That work is done. At the end of an epoch, both hooks are called a second time."""

    def do_due_work(self) -> None:
        """Outside the loop, what Trainer does after a step if `control` asks for it."""
        self._maybe_log_save_evaluate(
            self._tr_loss, None, self.model_wrapped, None, 0, None, time.time()
        )

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.before_due_work()
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self.after_due_work()

    def applied_grad_norm(self) -> Tensor | float | None:
        """The norm, if the update has been made already. Otherwise Trainer measures and clips, and
        would wait for DeepSpeed's norm at every step."""
        return None

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | float:
        known = self.applied_grad_norm()
        return super()._clip_grad_norm(model) if known is None else known

    def _get_grad_norm(
        self, model: nn.Module, grad_norm: Tensor | float | None = None
    ) -> Tensor | float:
        known = self.applied_grad_norm()
        self.grad_norm = super()._get_grad_norm(model, grad_norm) if known is None else known
        return self.grad_norm


class _StepEnd(TrainerCallback):
    """Trainer calls no method of its own between counting a step and telling its callbacks."""

    def __init__(self, trainer: TrainerWithHooks) -> None:
        self._trainer = trainer

    def on_step_end(self, *_: object, **__: object) -> None:
        self._trainer.after_step()
