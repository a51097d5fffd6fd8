"""PyTorch's GPU attention kernels, with the options that its public functions do not pass on."""

import torch
from torch import Tensor


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    borders: Tensor | None,
    longest: int,
    *,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    """Causal. Tensors are [rows, length, heads, head size]; with `borders`, the rows are joined.

    sdpa has no documents or windows, and `varlen_attn` has no dropout.
    """
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v, borders, borders, longest, longest, dropout),
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]


def causal_with_bias(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *, scale: float, dropout: float
) -> Tensor:
    """The memory-efficient kernel. Tensors are [rows, heads, length, head size].

    sdpa takes a mask or `is_causal`, and with a mask it also computes the half that is hidden.
    """
    bias = bias.expand(*q.shape[:3], -1)
    has_backward = q.requires_grad or k.requires_grad or v.requires_grad
    return torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, has_backward, dropout, is_causal=True, scale=scale
    )[0]
