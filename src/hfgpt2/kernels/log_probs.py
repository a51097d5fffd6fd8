"""Each target's log-probability, a chunk of tokens at a time, for a loss that weighs them later.

The weights are not known while the logits exist. The hidden states' gradient can be scaled
afterwards, but the head's cannot, so for that all chunks but the last are made again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hfgpt2.kernels import loss
from hfgpt2.kernels.matmul import Library, add_product, library_for, product
from hfgpt2.kernels.precision import at_least_fp32, matmul_dtype


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, library: Library
    ) -> Tensor:
        head = loss.ChunkedHead(weight, hidden.dtype, library)
        grad_hidden, losses, grad = torch.empty_like(hidden), [], None
        for chunk in head.chunks(len(hidden)):
            del grad
            each, grad = head.softmax(head.logits(hidden[chunk]), targets[chunk])
            grad_hidden[chunk] = product(grad, head.matrix, library)
            losses.append(each)
        ctx.save_for_backward(grad_hidden, hidden, targets)
        # In fp32 the head's matrix is the parameter itself, which ZeRO-3 will gather again.
        ctx.head, ctx.last = (head, grad) if ctx.needs_input_grad[1] else (None, None)
        return -torch.cat(losses)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, hidden, targets = ctx.saved_tensors
        head, scales, grad_weight = ctx.head, -grad[:, None], None
        if ctx.needs_input_grad[1]:
            # The loss scale is in these, and would overflow fp16.
            unit = scales.abs().max().clamp(min=torch.finfo(scales.dtype).tiny) * head.headroom
            inputs = (hidden * (scales / unit)).to(hidden.dtype)
            with torch.autocast(hidden.device.type, enabled=False):
                slopes, ctx.head, ctx.last = ctx.last, None, None
                for chunk in reversed(head.chunks(len(hidden))):
                    if slopes is None:
                        _, slopes = head.softmax(head.logits(hidden[chunk]), targets[chunk])
                    grad_weight = add_product(grad_weight, slopes.T, inputs[chunk], head.library)
                    slopes = None
            assert grad_weight is not None
            grad_weight = grad_weight[: head.vocabulary].mul_(unit).contiguous()
        return at_least_fp32(grad_hidden) * scales, grad_weight, None, None


def head_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, library: Library = "torch"
) -> Tensor:
    """log_softmax(hidden @ weight.T) at each row's target, in fp32 or better.

    hidden is [tokens, width] and targets is [tokens], with none ignored.
    """
    if not torch.is_grad_enabled():
        return -loss.head_scores(hidden, weight, targets, library)[0]
    library, rows = library_for(hidden, library), hidden.to(matmul_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _LogProbs.apply(rows, weight, targets[:, None], library)
