"""RMSNorm as one operation. Transformers spells out six, and keeps two more copies of the input."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from hfgpt2.kernels.precision import at_least_fp32


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    squares = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square_()
    return squares.div_(rows.shape[-1]).add_(eps).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, values: Tensor, weight: Tensor, eps: float, offset: float
    ) -> Tensor:
        wide = at_least_fp32(values)
        inverse = _inverse_rms(wide, eps)
        # The parameter itself: ZeRO-3 swaps its data out and in again.
        ctx.save_for_backward(values, weight, inverse)
        ctx.offset = offset  # type: ignore[attr-defined]
        return (wide * inverse).mul_(at_least_fp32(weight) + offset)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, inverse = ctx.saved_tensors  # type: ignore[attr-defined]
        gain = at_least_fp32(weight) + ctx.offset  # type: ignore[attr-defined]
        normed = values * inverse
        along = grad * normed
        grad_weight = along.flatten(0, -2).sum(0)
        mean = along.mul_(gain).mean(-1, keepdim=True)
        grad_values = torch.mul(grad, gain, out=along).addcmul_(normed, mean, value=-1)
        return grad_values.mul_(inverse), grad_weight, None, None


def rms_norm(values: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """The gain is `offset + weight`. The result has the wider of the two tensors' types."""
    dtype = torch.promote_types(values.dtype, weight.dtype)
    with torch.autocast(values.device.type, enabled=False):
        if values.is_cuda and not offset and values.dtype == weight.dtype:
            return torch.nn.functional.rms_norm(values, weight.shape, weight, eps)
        return _RMSNorm.apply(values, weight, eps, offset).to(dtype)
