"""Selective checkpointing: a layer's input is made again in the backward pass instead of kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hfgpt2.compat import saved_tensors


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


def remakeable(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, marked so that a layer which is given it need not keep it."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    if torch.compiler.is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    result = function(*inputs)
    # Under full checkpointing, a recipe would keep the inputs that are meant to be dropped.
    if not saved_tensors.are_intercepted() and any(each.requires_grad for each in inputs):
        vars(result)["recipe"] = partial(function, *inputs), result._version
    return result


def recipe_of(tensor: Tensor) -> Callable[[], Tensor] | None:
    """What `remakeable` noted, unless the tensor has been changed since."""
    if torch.compiler.is_compiling():
        return None
    remake, version = vars(tensor).get("recipe", (None, None))
    return remake if remake and version == tensor._version else None
