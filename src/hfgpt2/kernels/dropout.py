"""Dropout for the CPU, where PyTorch draws one random number at a time, on one thread."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


def draw_seed() -> int:
    """From PyTorch's global generator, which seeding, checkpointing and resuming all restore."""
    return int(torch.randint(2**62, (), device="cpu"))


class MaskStream:
    """Masks from bulk random bits, 16 to an element. One seed gives the same masks again."""

    def __init__(self, rate: float, seed: int) -> None:
        self._bits = np.random.SFC64(seed)
        dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
        self._threshold = dropped_levels - _LEVELS // 2
        self.scale = 0.0 if rate == 1 else _LEVELS / (_LEVELS - dropped_levels)

    def fill(self, mask: Tensor) -> Tensor:
        """Write 1 to keep and 0 to drop. Floats multiply several times faster than booleans."""
        count = mask.numel()
        levels = self._bits.random_raw(-(-count // 4)).view(np.int16)[:count]
        return torch.ge(torch.from_numpy(levels).view(mask.shape), self._threshold, out=mask)


class _Dropout(torch.autograd.Function):
    """Keeps the mask's seed instead of the mask."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rate: float, seed: int) -> Tensor:
        ctx.rate, ctx.seed = rate, seed
        masks = MaskStream(rate, seed)
        return masks.fill(values.new_empty(values.shape)).mul_(values).mul_(masks.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, ctx.rate, ctx.seed), None, None


def dropout(values: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return values
    if not values.is_cpu or torch.compiler.is_compiling():
        return torch.nn.functional.dropout(values, rate)
    return _Dropout.apply(values, rate, draw_seed())
