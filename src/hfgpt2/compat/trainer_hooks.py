"""Trainer, with public hooks where it has only private ones."""

from typing import Any

from torch import Tensor, nn
from transformers import Trainer


class TrainerWithSaveHook(Trainer):
    def save_checkpoint(self) -> None:
        raise NotImplementedError

    def _save_checkpoint(self, *_args: Any, **_kwargs: Any) -> None:
        self.save_checkpoint()


class TrainerWithHooks(TrainerWithSaveHook):
    """Trainer would also wait for DeepSpeed's gradient norm at every step."""

    grad_norm: Tensor | float = 0.0  # of the last step, before clipping

    def applied_grad_norm(self) -> Tensor | float | None:
        """The norm, if the update has been made already. Otherwise Trainer measures and clips."""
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
