"""What autograd does with the tensors that it keeps."""

import torch


def are_intercepted() -> bool:
    """Whether gradient checkpointing or offloading has its hooks on them now."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
