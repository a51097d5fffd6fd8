"""Selective checkpointing: a layer's input is made again in the backward pass instead of kept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def forgetting(
    tensor: Tensor, remake: Callable[[], Tensor]
) -> torch.autograd.graph.saved_tensors_hooks:
    """Within this context autograd keeps neither `tensor` nor views of it, but calls `remake`.

    Unlike torch.utils.checkpoint, this runs no module twice and intercepts no operator, so it
    costs only `remake`, which must give the same values and layout.
    """
    # Autograd holds on to the hooks, so they must not refer to the tensor.
    address, dtype = tensor.untyped_storage().data_ptr(), tensor.dtype

    def pack(saved: Tensor) -> Any:
        if saved.dtype == dtype and saved.untyped_storage().data_ptr() == address:
            return saved.shape, saved.stride(), saved.storage_offset()
        # A parameter stays itself, because ZeRO-3 swaps its data out and in again.
        return saved if saved.is_leaf else saved.detach()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with torch.no_grad():
            return remake().to(dtype).as_strided(*packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
