"""A gated MLP's `activation(gate) * up` as one operation that keeps only its two inputs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from hfgpt2.kernels.gelu import cached_pieces


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # of the incoming gradient and the input


SILU = Activation(F.silu, torch.ops.aten.silu_backward)
TANH_GELU = Activation(
    partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")
)


def _pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    return cached_pieces(*tensors) if tensors[0].is_cpu else [tensors]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation  # type: ignore[attr-defined]
        result = gate.new_empty(gate.shape)
        for gates, ups, out in _pieces(gate, up, result):
            torch.mul(activation.forward(gates), ups, out=out)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up), activation = ctx.saved_tensors, ctx.activation  # type: ignore[attr-defined]
        grad_gate, grad_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        for gates, ups, grads, to_gate, to_up in _pieces(gate, up, grad, grad_gate, grad_up):
            torch.mul(activation.forward(gates), grads, out=to_up)
            activation.backward(grads * ups, gates, grad_input=to_gate)
        return grad_gate, grad_up, None


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if torch.compiler.is_compiling() or gate.dtype != up.dtype:
        return activation.forward(gate) * up
    return _Gated.apply(gate, up, activation)
