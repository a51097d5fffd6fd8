"""oneDNN's matmul, which PyTorch ships but exposes only through private operators."""

import torch
from torch import Tensor


def is_available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def multiplies(dtype: torch.dtype) -> bool:
    """Whether PyTorch hands products of this 16-bit type to oneDNN on this processor."""
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, without autograd."""
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # one with gaps would get oneDNN's very slow reference loop
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
