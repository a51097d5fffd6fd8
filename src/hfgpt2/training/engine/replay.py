"""A micro-batch's forward and backward passes as one CUDA graph, which costs the host one launch.

Gradients add up in a buffer of our own, past the hooks of DDP and ZeRO. Those get the sum once a
step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hfgpt2.compat.cuda_graphs import captured
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.kernels import trial
from hfgpt2.training.engine.unsharded import side_by_side

SPEED_UP = "a CUDA graph"

# A batch's share of the loss, given the model's forward pass and the global batch's targets.
Loss = Callable[[Callable[..., object], MicroBatch, Tensor], Tensor]


class Accumulator:
    """The work that a graph holds, run one operation at a time."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self._model, self._loss_of = model, loss
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.names = list(trained)
        self.weights: list[Tensor] = list(trained.values())
        if len({weight.dtype for weight in self.weights}) > 1:
            raise trial.Rejected("it needs weights of one type")
        self.flat, self.gradients = side_by_side(self.weights)
        self.device = self.flat.device
        self.loss, self._targets, self._scale = torch.zeros(3, device=self.device)

    def zero(self, targets: Tensor, scale: Tensor | float) -> None:
        """Start a step whose gradients are to come out multiplied by `scale`."""
        self.flat.zero_()
        self.loss.zero_()
        self._targets.copy_(targets)
        self._scale.fill_(scale)

    def add(self, batch: MicroBatch) -> None:
        self.compute({name: x.to(self.device, non_blocking=True) for name, x in batch.items()})

    def release(self) -> None:
        """Give back the memory that is held between steps."""

    def compute(self, batch: MicroBatch) -> None:
        with _without_hooks(self._model) as twins:
            share = self._loss_of(self._model.forward, batch, self._targets)
        wanted = [twins[weight] for weight in self.weights]
        torch._foreach_add_(self.gradients, torch.autograd.grad(share * self._scale, wanted))
        self.loss += share.detach()


class Replay(Accumulator):
    """There is a graph for each count of borders and of targets. All share one pool of memory."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__(model, loss)
        self.stream = torch.cuda.Stream()
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, MicroBatch]] = {}
        self._everything = [*model.parameters()]
        self._addresses = [weight.data_ptr() for weight in self._everything]
        self._has_failed = False

    def zero(self, targets: Tensor, scale: Tensor | float) -> None:
        super().zero(targets, scale)
        addresses = [weight.data_ptr() for weight in self._everything]
        if addresses != self._addresses:  # a graph would go on reading the old ones
            self.release()
            self._addresses = addresses

    def add(self, batch: MicroBatch) -> None:
        if not self._has_failed and (reason := trial.objection(lambda: self.capture(batch))):
            trial.step_aside(SPEED_UP, reason)
            self._has_failed = True
            self.release()
        (super().add if self._has_failed else self.replay)(batch)

    def capture(self, batch: MicroBatch) -> None:
        if _shapes(batch) not in self._graphs:
            inputs = {name: x.to(self.device, copy=True) for name, x in batch.items()}
            other = next((graph for graph, _ in self._graphs.values()), None)
            graph = captured(lambda: self.compute(inputs), self.stream, other)
            self._graphs[_shapes(batch)] = graph, inputs

    def replay(self, batch: MicroBatch) -> None:
        graph, inputs = self._graphs[_shapes(batch)]
        for name, tensor in inputs.items():
            tensor.copy_(batch[name], non_blocking=True)
        graph.replay()

    def release(self) -> None:
        if self._graphs:
            torch.cuda.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()


def _shapes(batch: MicroBatch) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in batch.values())


@contextmanager
def _without_hooks(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Swap each weight that learns for a twin on the same memory. DDP and ZeRO hook the weights,
    and tie their gradients to a stream that may not take part in a capture."""
    twins: dict[Tensor, Tensor] = {}
    places: Sequence[tuple[nn.Module, str, Tensor]] = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.requires_grad
    ]
    try:
        for module, name, weight in places:
            setattr(module, name, twins.setdefault(weight, nn.Parameter(weight.detach())))
        yield twins
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)
