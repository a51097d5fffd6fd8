"""One rank's stage, as DeepSpeed's pipeline engine wants it.

Every stage of a replica reads the same micro-batches, so only the hidden state is sent.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfgpt2.parallel.ranks import Ranks

Batch = dict[str, Tensor]
# From the hidden state that arrived (None on the first stage) to the one to send, or to the loss.
Work = Callable[[Tensor | None, Batch], Tensor]


class _Shared(nn.Module):
    """Names the weight whose gradient the engine sums between the first and the last stage."""

    def __init__(self, weight: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs


class _Stage(nn.Module):
    model: PreTrainedModel
    work: Work

    def __init__(self, model: PreTrainedModel, is_first: bool) -> None:
        super().__init__()
        self.model, self._is_first = model, is_first
        self.batches: deque[Batch] = deque()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.work(None if self._is_first else inputs, self.batches.popleft())


class Pipeline(PipelineModule):
    def __init__(
        self,
        model: PreTrainedModel,
        ranks: Ranks,
        *,
        is_tied: bool,
        tied_weight: nn.Parameter | None,
    ) -> None:
        stage = _Stage(model, ranks.stage == 0)
        # Two layers a stage, split evenly. Each rank builds its own two alone.
        layers: list[nn.Module | TiedLayerSpec] = []
        for number in range(ranks.stages):
            is_shared = is_tied and number in (0, ranks.stages - 1)
            layers.append(
                TiedLayerSpec("wte", _Shared, tied_weight) if is_shared else _Shared(None)
            )
            layers.append(stage)
        # It prints the layers, and broadcasts the tied weight where autograd would record that.
        with redirect_stdout(io.StringIO()), torch.no_grad():
            # An epoch's last batch, and any validation batch, may have another shape.
            super().__init__(layers, ranks.stages, partition_method="uniform", dynamic_shape=True)
        self.config = model.config

    @property
    def stage(self) -> _Stage:
        return self.forward_funcs[-1]

    def learn(self, engine: PipelineEngine, batches: Sequence[Batch], work: Work) -> None:
        """One optimizer step. The engine divides the loss by the number of micro-batches."""
        engine.train_batch(self._queue(batches, work))

    def infer(self, engine: PipelineEngine, batches: Sequence[Batch], work: Work) -> None:
        engine.eval_batch(self._queue(batches, work), num_micro_batches=len(batches))

    def _queue(self, batches: Sequence[Batch], work: Work) -> Iterator[tuple[Tensor, None]]:
        self.stage.batches, self.stage.work = deque(batches), work
        return ((batch["input_ids"], None) for batch in batches)
