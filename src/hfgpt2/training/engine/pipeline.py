"""What a run does differently when its model is split into pipeline stages."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import set_seed

from hfgpt2.models.fast.apply import KernelChoice, apply_kernels
from hfgpt2.models.stages import cut_to_stage, stage_layers, stage_output
from hfgpt2.models.weights.loading import empty_model, fill, weight_stream
from hfgpt2.parallel.pipeline import Batch, Pipeline, Work
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.storage.shards import Named
from hfgpt2.tasks.base import Inputs
from hfgpt2.training.engine.step import Stepper
from hfgpt2.training.engine.tensors import ZeroTensors

logger = logging.getLogger(__name__)


class StagedModel(Pipeline):
    """This rank's stage. No rank ever holds more of the model than that, and one other tensor."""

    def __init__(
        self, source: ModelSettings, inputs: Inputs, kernels: KernelChoice, ranks: Ranks
    ) -> None:
        layers = stage_layers(inputs.config, ranks.stages, inputs.corpus.block_size)
        logger.info("Blocks in each stage: %s, and the head.", ", ".join(map(str, layers)))
        model = empty_model(source, inputs.config)
        shapes = [weight.shape for weight in model.parameters()]
        multiplied = model.num_parameters(exclude_embeddings=True)
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        tied_weight = cut_to_stage(model, layers, ranks.stage)
        own, weights = model.state_dict().keys(), weight_stream(source, inputs.config)
        fill(model, ((name, weight) for name, weight in weights if name in own))
        apply_kernels(model, kernels)
        super().__init__(model, ranks, is_tied=is_tied, tied_weight=tied_weight)
        self.generation_config, self.shapes = model.generation_config, shapes
        self._multiplied, self._ranks = multiplied, ranks

    def num_parameters(self, **_: Any) -> int:
        """The whole model's, without the embeddings: Trainer counts operations by it."""
        return self._multiplied

    def get_input_embeddings(self) -> nn.Module:
        """Where NEFTune adds its noise, which only the first stage may do."""
        return self.stage.model.get_input_embeddings() if self._ranks.stage == 0 else nn.Identity()

    def take_step(
        self, engine: Any, batches: Sequence[Batch], loss: Callable[[Any, Batch], Tensor]
    ) -> None:
        self.learn(engine, batches, self._work(lambda *given: loss(*given) * len(batches)))

    def score(self, engine: Any, batch: Batch, score: Callable[[Any, Batch], Tensor]) -> Tensor:
        """The last stage's sums, and zeros on the others."""
        sums = torch.zeros(3, dtype=torch.float64, device=self._ranks.device)
        # In pieces, so that the stages work at the same time.
        pieces = zip(*(rows.chunk(2 * self._ranks.stages) for rows in batch.values()), strict=True)
        batches = [dict(zip(batch, piece, strict=True)) for piece in pieces]
        self.infer(engine, batches, self._work(lambda *given: sums.add_(score(*given))[0].float()))
        return sums

    def _work(self, finish: Callable[[Any, Batch], Tensor]) -> Work:
        model, is_last = self.stage.model, self._ranks.stage == self._ranks.stages - 1

        def work(hidden: Tensor | None, batch: Batch) -> Tensor:
            if hidden is not None:
                model.get_input_embeddings().hidden = hidden
            return (finish if is_last else stage_output)(model, batch)

        return work


@dataclass(frozen=True)
class StagedTask:
    """A task whose scores come through the pipeline."""

    task: Any

    def score(self, engine: Any, batch: Batch) -> Tensor:
        return engine.module.score(engine, batch, self.task.score)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)


class StagedStepper(Stepper):
    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        kernels: KernelChoice,
        ranks: Ranks,
        checkpoint: Path | None,
    ) -> None:
        source = settings.model
        if checkpoint:
            source = replace(source, model_name_or_path=str(checkpoint), config_name=None)
        set_seed(settings.trainer.seed)
        super().__init__(StagedModel(source, inputs, kernels, ranks), settings)
        self._ranks = ranks

    @property
    def stock_model(self) -> nn.Module:
        return self.model.stage.model

    @property
    def trained_shapes(self) -> list[torch.Size]:
        return self.model.shapes

    def scorer(self, task: Any) -> StagedTask:
        return StagedTask(task)

    def _whole_tensors(self, optimizer: Any) -> ZeroTensors:
        return StagedTensors(self.model, optimizer, self._ranks)


class StagedTensors(ZeroTensors):
    """Each rank loads its own stage's tensors, and gives those of all stages."""

    def __init__(self, model: StagedModel, optimizer: Any, ranks: Ranks) -> None:
        super().__init__(model.stage.model, optimizer)
        self._ranks = ranks

    def weights(self) -> Named:
        return self._of_all_stages(super().weights())

    def optimizer_state(self) -> Named:
        return self._of_all_stages(super().optimizer_state())

    def _of_all_stages(self, own: Named) -> Named:
        ranks, seen = self._ranks, set()
        for stage in range(ranks.stages):
            sender = stage * ranks.replicas
            while True:
                name, tensor = next(own, (None, None)) if stage == ranks.stage else (None, None)
                header: list[Any] = [None if tensor is None else (name, tensor.shape, tensor.dtype)]
                dist.broadcast_object_list(header, sender)
                if header[0] is None:
                    break
                name, shape, dtype = header[0]
                if name in seen:  # the last stage's copy of the tied embedding
                    continue
                seen.add(name)
                tensor = torch.empty(shape, dtype=dtype) if tensor is None else tensor
                tensor = tensor.to(ranks.device).contiguous()
                dist.broadcast(tensor, sender)
                yield name, tensor
