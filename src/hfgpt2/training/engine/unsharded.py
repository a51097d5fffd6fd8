"""ZeRO's arithmetic on one device, where there is nothing to shard and so no need for its engine.

As under ZeRO, the model and its gradients are in the run's precision, the optimizer has fp32 master
weights, and a gradient that is not finite makes no update.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from hfgpt2.compat.deepspeed_config import loss_scaler
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.engine.loss_scale import LateScale
from hfgpt2.training.engine.step import Stepper
from hfgpt2.training.engine.tensors import WholeTensors

# Gradients are widened to fp32 this many elements at a time, or one larger tensor at a time.
PIECE_ELEMENTS = 2**25
_ALIGNMENT = 16  # elements; fused kernels are slower on tensors that start elsewhere
_CLIPPING_EPSILON = 1e-6  # PyTorch's and DeepSpeed's


class Alone(nn.Module):
    """Under a launcher, Trainer would wrap even one process's model in DDP and its buckets."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, **inputs: object) -> object:
        return self.module(**inputs)


class _Pair(NamedTuple):
    weight: Tensor
    master: Tensor


class UnshardedStepper(Stepper):
    scale: LateScale | None

    def __init__(self, model: PreTrainedModel, settings: Settings, device: torch.device) -> None:
        super().__init__(model, settings)
        assert settings.engine is not None
        self.wrapper, dtype = Alone(model), DTYPES[settings.precision]
        self._is_wide = dtype == torch.float32  # then each weight is its own master
        self._pairs: list[_Pair] = []
        for weight in model.parameters():  # not the buffers: rotary frequencies need fp32
            exact = weight.data.to(device)
            weight.data = exact.to(dtype)
            if weight.requires_grad:
                master = weight if self._is_wide else nn.Parameter(exact.float())
                self._pairs.append(_Pair(weight, master))
        model.to(device)
        self._overflowed: Tensor | bool = False
        self._skips_overflows = settings.skips_overflows
        if self._is_scaled:
            self.scale = LateScale(loss_scaler(settings.engine), device)

    def attach(self, trainer: Trainer) -> None:
        self._optimizer = optimizer = trainer.optimizer.optimizer
        masters = dict(self._pairs)
        for group in optimizer.param_groups:
            group["params"] = [masters[weight] for weight in group["params"]]
        self.tensors = _MasterTensors(self.model, masters, optimizer)
        self.tensors.locate_for_muon(trainer.args.device)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.scale.on_device() if self.scale else loss

    @torch.no_grad()
    def update(self) -> None:
        pairs = [pair for pair in self._pairs if pair.weight.grad is not None]
        norms = torch._foreach_norm(_gradients(pairs), dtype=torch.float32)
        unscale = 1 / self.scale.on_device() if self.scale else 1.0
        self.unreported_grad_norm = norm = torch.stack(norms).norm() * unscale
        factor = unscale
        if self._max_norm:
            factor = unscale * (self._max_norm / (norm + _CLIPPING_EPSILON)).clamp(max=1)
        if self._skips_overflows:
            self._overflowed = overflowed = norm.isfinite().logical_not()
            if self.scale:
                self.scale.advance(overflowed)
            if self._optimizer.defaults.get("fused"):
                self._optimizer.found_inf = overflowed.float()  # as GradScaler tells it
            elif overflowed:
                pairs = []
        if pairs and self._is_wide:
            torch._foreach_mul_(_gradients(pairs), factor)
            self._optimizer.step()
        elif pairs:
            for piece in _pieces(pairs):
                self._update_piece(piece, factor)
        for pair in self._pairs:  # Trainer's own update must find nothing to do
            pair.weight.grad = None

    def _update_piece(self, pairs: list[_Pair], factor: Tensor | float) -> None:
        weights, masters = [pair.weight for pair in pairs], [pair.master for pair in pairs]
        flat, wide = side_by_side(masters)
        torch._foreach_copy_(wide, _gradients(pairs))
        flat.mul_(factor)
        for weight, master, gradient in zip(weights, masters, wide, strict=True):
            weight.grad, master.grad = None, gradient
        self._optimizer.step()
        for master in masters:
            master.grad = None
        torch._foreach_copy_(weights, masters)

    def applied_grad_norm(self, trainer: Trainer) -> Tensor | None:
        return self.unreported_grad_norm

    def was_skipped(self, trainer: Trainer) -> Tensor | bool:
        return self._overflowed

    def catch_up(self, skipped: bool) -> None:
        if self.scale:
            self.scale.catch_up(skipped)


def side_by_side(like: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One new flat tensor, not filled, and views of it in these shapes."""
    sizes = [tensor.numel() + -tensor.numel() % _ALIGNMENT for tensor in like]
    flat = like[0].new_empty(sum(sizes))
    views, start = [], 0
    for tensor, size in zip(like, sizes, strict=True):
        views.append(flat.as_strided(tensor.shape, tensor.stride(), start))
        start += size
    return flat, views


def _gradients(pairs: list[_Pair]) -> list[Tensor]:
    return [pair.weight.grad for pair in pairs if pair.weight.grad is not None]


def _pieces(pairs: list[_Pair]) -> Iterator[list[_Pair]]:
    most = max(PIECE_ELEMENTS, *(pair.master.numel() for pair in pairs))
    piece: list[_Pair] = []
    size = 0
    for pair in pairs:
        if size + pair.master.numel() > most:
            yield piece
            piece, size = [], 0
        piece.append(pair)
        size += pair.master.numel()
    yield piece


class _MasterTensors(WholeTensors):
    """Those of a copy of the model that has the master weights for its parameters."""

    def __init__(
        self, model: nn.Module, masters: dict[Tensor, Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        tensors = (*model.parameters(), *model.buffers())
        shared = {id(tensor): masters.get(tensor, tensor) for tensor in tensors}
        super().__init__(copy.deepcopy(model, shared), optimizer)
        self._masters = masters

    def _master(self, weight: Tensor) -> Tensor:
        return self._masters[weight]

    @torch.no_grad()
    def load_weights(self, stored: Mapping[str, Tensor]) -> None:
        super().load_weights(stored)
        for weight, master in self._masters.items():
            weight.copy_(master)
