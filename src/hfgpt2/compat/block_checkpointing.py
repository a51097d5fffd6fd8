"""Transformers' gradient checkpointing, whose name and place differ between supported versions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

# 5.17 checkpoints a block's whole call. Later versions checkpoint its class's forward method.
_WRAPS_THE_CALL = "__call__" in vars(GradientCheckpointingLayer)


def enable(model: Any) -> None:
    renamed = getattr(model, "activation_checkpointing_enable", None)
    (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})


def run(block: Any, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Run a replacement for the block's forward method, checkpointed if the stock one would be."""
    if block.gradient_checkpointing and block.training and not _WRAPS_THE_CALL:
        return block._gradient_checkpointing_func(forward, hidden)
    return forward(hidden)
