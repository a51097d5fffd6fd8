"""Give DeepSpeed's engine gradients that were computed without it. It has no call for that."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx


def loss_with_gradients(
    engine: nn.Module, weights: Sequence[Tensor], gradients: Sequence[Tensor]
) -> Tensor:
    """A stand-in for a loss. Its backward pass yields these gradients, whatever scales it."""

    class Given(torch.autograd.Function):
        @staticmethod
        def forward(ctx: FunctionCtx, *_weights: Tensor) -> Tensor:
            return torch.zeros((), device=weights[0].device)

        @staticmethod
        def backward(ctx: FunctionCtx, *_: Tensor) -> tuple[Tensor, ...]:
            # Autograd copies a gradient that anything else refers to, but takes over a new view.
            return tuple(gradient.detach() for gradient in gradients)

    # The engine prepares its backward pass only for what its own forward pass has returned.
    model = engine.get_submodule("module")
    own = model.forward
    model.forward = lambda: Given.apply(*weights)
    try:
        return engine()
    finally:
        model.forward = own
