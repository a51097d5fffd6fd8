"""oneDNN's fp32 matmul, which PyTorch ships but reaches only through a private operator."""

import torch
from torch import Tensor


def is_available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs @ weight.T + bias, without autograd."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
