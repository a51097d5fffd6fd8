"""What an optimizer step does differently under ZeRO, in a pipeline, and without either."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from hfgpt2.compat.engine_gradients import loss_with_gradients
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.engine.loss_scale import EngineScale, LossScale, State, TorchScale
from hfgpt2.training.engine.tensors import UnroundedWeights, WholeTensors, ZeroTensors

_DEFAULT_LOSS_SCALE = 2**16
# Also leaves room for later batches, whose gradients may be larger than the first one's.
_SCALE_SEARCH_FACTOR = 8


class Stepper:
    """Made before Trainer builds its optimizer and engine, and attached to them afterwards."""

    tensors: WholeTensors
    scale: LossScale | None = None
    # What Trainer is to call in the model's place. It then adds no wrapper of its own.
    wrapper: nn.Module | None = None

    def __init__(self, model: PreTrainedModel, settings: Settings) -> None:
        self.model, self._stage = model, settings.engine_stage
        is_rounded = bool(self._stage) and settings.precision != "fp32"
        self._exact = UnroundedWeights(model, DTYPES[settings.precision]) if is_rounded else None
        self._is_scaled = settings.precision == "fp16"
        self._max_norm = settings.trainer.max_grad_norm
        self._scale_before: Tensor | float = 1.0
        self.unreported_grad_norm: Tensor | None = None

    @property
    def stock_model(self) -> PreTrainedModel:
        """Or this rank's part of it."""
        return self.model

    @property
    def trained_shapes(self) -> list[torch.Size]:
        """Of the whole model's weights that learn."""
        trained = (p for p in self.model.parameters() if p.requires_grad)
        return [getattr(p, "ds_shape", p.shape) for p in trained]

    def scorer(self, task: Any) -> Any:
        """The task, as evaluation must call it."""
        return task

    def _whole_tensors(self, optimizer: Any) -> WholeTensors:
        return (ZeroTensors if self._stage else WholeTensors)(self.model, optimizer)

    def attach(self, trainer: Trainer) -> None:
        optimizer = trainer.optimizer.optimizer
        self.tensors = self._whole_tensors(optimizer)
        self.tensors.locate_for_muon(trainer.args.device)
        if self._exact:
            self._exact.restore()
        if self._stage == 0:
            optimizer.register_step_pre_hook(self._clip)
        if self._is_scaled and self._stage:
            self.scale = EngineScale(optimizer.loss_scaler)
        elif self._is_scaled:
            self.scale = TorchScale(trainer.accelerator.scaler, trainer.args.device)

    def begin(self) -> Tensor | float:
        """Call before each step's forward pass. Returns what its gradients are scaled by."""
        self._scale_before = self.scale.on_device() if self.scale else 1.0
        return self._scale_before

    def scaled(self, loss: Tensor) -> Tensor:
        """As Accelerate's backward pass is to be given it."""
        return loss

    def take_gradients(
        self, trainer: Trainer, weights: Sequence[Tensor], gradients: Sequence[Tensor], flat: Tensor
    ) -> None:
        """In place of a step's backward passes. The gradients are views of `flat`."""
        if self._stage is not None:
            loss = loss_with_gradients(trainer.model_wrapped, weights, gradients)
            trainer.accelerator.backward(loss, scale_wrt_gas=False)
            return
        if trainer.args.world_size > 1:
            dist.all_reduce(flat.div_(trainer.args.world_size))
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient

    def update(self) -> None:
        """After the step's last backward pass. Here the engine has done it, or Trainer will."""

    def applied_grad_norm(self, trainer: Trainer) -> Tensor | float | None:
        if self._stage == 0:
            return self.unreported_grad_norm
        if not self._stage:
            return None
        norm = trainer.model_wrapped.get_global_grad_norm()
        return math.nan if norm is None else norm

    def was_skipped(self, trainer: Trainer) -> Tensor | bool:
        """Of the step that has just been queued."""
        if self._stage or not self.scale:
            return bool(trainer.accelerator.optimizer_step_was_skipped)
        # A fused optimizer skips inside its own step, where Accelerate cannot see it.
        return self.scale.on_device() < self._scale_before

    def catch_up(self, skipped: bool) -> None:
        """Call once for each step, when `was_skipped` has been read."""

    def may_search_scale(self) -> bool:
        """A scale that the JSON fixes, or starts above the default, is taken as meant."""
        scale = self.scale
        return bool(scale and scale.is_dynamic and scale.value() <= _DEFAULT_LOSS_SCALE)

    def lowers_scale(self, trainer: Trainer, before: State, value: float) -> bool:
        """If the backward passes just made overflowed at `value`, undo them and go lower."""
        assert self.scale is not None
        lower = self.scale.with_value(before, value / _SCALE_SEARCH_FACTOR)
        is_lowest = value < _SCALE_SEARCH_FACTOR or lower == self.scale.with_value(before, value)
        if is_lowest or not self._has_overflowed(trainer):
            return False
        if not self._stage:
            self.model.zero_grad()
        self.scale.load(lower)
        return True

    def _has_overflowed(self, trainer: Trainer) -> bool:
        if self._stage:
            return bool(trainer.accelerator.optimizer_step_was_skipped)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite()

    def loss_scaler_state(self) -> State | None:
        return self.scale.state() if self.scale else None

    def load_loss_scaler_state(self, stored: State | None) -> None:
        """A scale from the other kind of scaler is left behind: this one finds its own."""
        if self.scale and stored and stored.keys() == self.scale.state().keys():
            self.scale.load(stored)

    def _clip(self, *_hook_arguments: object) -> None:
        """Stage 0's own clipping, which is turned off, keeps the norm to itself."""
        self.unreported_grad_norm = torch.nn.utils.clip_grad_norm_(
            self.model.parameters(), self._max_norm or math.inf
        )
