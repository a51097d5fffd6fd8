"""What torch.compile offers under private names only."""

import torch
from torch import Tensor


def mark_varying_length(tensor: Tensor) -> None:
    """Compile once for any length, rather than again when a second one is seen."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
