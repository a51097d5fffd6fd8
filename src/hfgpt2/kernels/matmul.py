"""The choice of library for fp32 matrix products on the CPU.

PyTorch calls MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it.
"""

import time
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hfgpt2.compat import onednn

Library = Literal["torch", "onednn"]

# oneDNN must win by more than timing noise, so that one machine keeps making one choice.
_CLEAR_WIN = 1.15


def onednn_takes(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def product(left: Tensor, right: Tensor, library: Library) -> Tensor:
    """left @ right, without autograd."""
    if library == "torch":
        return left @ right
    if not left.is_contiguous() and left.numel() > right.numel():
        # oneDNN copies a transposed left operand, so let that be the smaller one.
        return onednn.linear(right.T, left).T
    return onednn.linear(left, right.T)


class _OneDnnAffine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, outputs_first: bool
    ) -> Tensor:
        # The parameter itself and no view of it: ZeRO-3 swaps its data out and in again.
        ctx.save_for_backward(inputs, weight)
        ctx.outputs_first = outputs_first
        return onednn.linear(inputs, weight if outputs_first else weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, grad = inputs.flatten(0, -2), grad.flatten(0, -2).contiguous()
        grad_inputs = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            matrix = weight if ctx.outputs_first else weight.T
            grad_inputs = product(grad, matrix, "onednn").view(inputs.shape)
        if ctx.needs_input_grad[1]:
            left, right = (grad, rows) if ctx.outputs_first else (rows, grad)
            grad_weight = product(left.T, right, "onednn").contiguous()
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_inputs, grad_weight, grad_bias, None


def onednn_affine(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, *, outputs_first: bool
) -> Tensor:
    """A linear layer. nn.Linear stores its weight with the outputs first; Conv1D does not."""
    return _OneDnnAffine.apply(inputs, weight, bias, outputs_first)


def _layer_seconds(library: Library) -> float:
    """The three products of one layer's forward and backward passes."""
    inputs, weight, grad = torch.ones(512, 768), torch.ones(768, 1536), torch.ones(512, 1536)
    start = time.perf_counter()
    for left, right in (inputs, weight), (grad, weight.T), (inputs.T, grad):
        product(left, right, library).contiguous()
    return time.perf_counter() - start


@cache
def fastest_library() -> Library:
    if not onednn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return "torch"
    rounds = [(_layer_seconds("torch"), _layer_seconds("onednn")) for _ in range(4)]
    torch_seconds, onednn_seconds = map(min, zip(*rounds, strict=True))
    return "onednn" if onednn_seconds * _CLEAR_WIN < torch_seconds else "torch"
