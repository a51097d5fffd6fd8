"""GPT-2's tanh GELU, which Transformers spells out as eight operations that each keep a tensor."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hfgpt2.kernels.native import calls as native

# gelu(x) = x * sigmoid(_LINEAR * x + _CUBIC * x**3). On the CPU, tanh costs four sigmoids.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_CACHED_ELEMENTS_PER_THREAD = 2**16


def cached_pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching slices, small enough to stay in the cache from one operation to the next."""
    size = _CACHED_ELEMENTS_PER_THREAD * torch.get_num_threads()
    return zip(*(tensor.reshape(-1).split(size) for tensor in tensors), strict=True)


def _odd_cubic(x: Tensor, linear: Tensor, cubic: float) -> Tensor:
    return torch.addcmul(linear, x, x, value=cubic).mul_(x)


class _SigmoidGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        if native.takes(values):
            return native.gelu(values)
        result = values.new_empty(values.shape)
        linear = torch.tensor(_LINEAR, dtype=torch.float32)
        for piece, out in cached_pieces(values, result):
            x = piece.float()
            torch.mul(_odd_cubic(x, linear, _CUBIC).sigmoid_(), x, out=out)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (values,) = ctx.saved_tensors
        if native.takes(values):
            return native.gelu(values, grad)
        result = values.new_empty(values.shape)
        linear = torch.tensor(_LINEAR, dtype=torch.float32)
        for piece, incoming, out in cached_pieces(values, grad, result):
            x = piece.float()
            gate = _odd_cubic(x, linear, _CUBIC).sigmoid_()
            slope = _odd_cubic(x, linear, 3 * _CUBIC)
            torch.ops.aten.sigmoid_backward(slope, gate, grad_input=slope)
            torch.mul(slope.add_(gate), incoming, out=out)
        return result


def gelu(values: Tensor) -> Tensor:
    if not values.is_cpu or values.dtype == torch.float64 or torch.compiler.is_compiling():
        return torch.nn.functional.gelu(values, approximate="tanh")
    return _SigmoidGelu.apply(values)
