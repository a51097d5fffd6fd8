"""What autocast would do, for code that autocast does not reach."""

import torch
from torch import Tensor


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product of this tensor would run now."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
