"""Share a model's blocks among pipeline stages, and cut the model down to one of them.

What is left keeps its class, its parameters' names and its forward pass, stock or fast. The parts
that other stages hold give way to modules that pass the hidden state along.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hfgpt2.errors import UserError
from hfgpt2.models import families
from hfgpt2.models.families import FAMILIES
from hfgpt2.wording import counted


def stage_costs(config: PreTrainedConfig, layers: list[int], block_size: int) -> list[float]:
    """Each stage's multiplications for one token. GPT-2's head is worth about five blocks."""
    width, size = config.hidden_size, families.head_size(config)
    inner = getattr(config, "n_inner", None) or getattr(config, "intermediate_size", None)
    queries, keys = config.num_attention_heads * size, families.key_value_heads(config) * size
    mlp = len(FAMILIES[config.model_type].block.mlp) * width * (inner or 4 * width)
    block = 2 * width * (queries + keys) + mlp + block_size * queries
    costs = [float(count * block) for count in layers]
    costs[-1] += config.vocab_size * width
    return costs


def stage_layers(config: PreTrainedConfig, stages: int, block_size: int) -> list[int]:
    """How many blocks each stage has, so that the slowest stage is as fast as can be. The first
    also embeds, and the last also has the head."""
    if config.model_type not in FAMILIES:
        raise UserError(
            f"--pipeline_stages: only these can be staged: {families.TITLES}. This model is "
            f"{config.model_type}. To split it, use --deepspeed zero3."
        )
    blocks = config.num_hidden_layers
    if stages > blocks + 1:
        raise UserError(
            f"--pipeline_stages {stages}: the model has only {counted(blocks, 'layer')} and a "
            f"head. Give at most {blocks + 1}."
        )
    layers = [1] * (stages - 1) + [0]
    for _ in range(blocks - sum(layers)):
        costs = stage_costs(config, layers, block_size)
        # Of equals the later one: an early stage holds more micro-batches' activations.
        layers[min(reversed(range(stages)), key=costs.__getitem__)] += 1
    return layers


class Received(nn.Module):
    """In the embedding's place, it gives the hidden state that the stage before has sent."""

    hidden: Tensor | None = None

    def __init__(self, tied_weight: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = tied_weight  # the head's, under the name that checkpoints give it

    def forward(self, _input_ids: Tensor) -> Tensor | None:
        hidden, self.hidden = self.hidden, None
        return hidden


class _NoPositions(nn.Module):
    def forward(self, positions: Tensor) -> Tensor:
        return torch.zeros((), device=positions.device)


class _Absent(nn.Identity):
    weight = None


class _Elsewhere(nn.Module):
    """In another stage's block's place, since Transformers finds a block's kind by its number."""

    def forward(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return hidden


def cut_to_stage(model: Any, layers: list[int], stage: int) -> nn.Parameter | None:
    """Keep `layers[stage]` blocks. Returns the tied embedding, if this stage has a copy of it."""
    family, trunk = FAMILIES[model.config.model_type], model.base_model
    weight, is_last = model.get_input_embeddings().weight, stage == len(layers) - 1
    is_shared = model.get_output_embeddings().weight is weight and (stage == 0 or is_last)
    tied = weight if is_shared else None
    first, blocks = sum(layers[:stage]), family.blocks_of(model)
    for number in range(sum(layers)):
        if first <= number < first + layers[stage]:
            continue
        if family.has_own_blocks:
            delattr(blocks, str(number))  # `del` would renumber the others
        else:
            blocks[number] = _Elsewhere()
    if stage > 0:
        setattr(trunk, family.embedding, Received(tied))
        if family.positions:
            setattr(trunk, family.positions, _NoPositions())
        if family.embedding_dropout:
            setattr(trunk, family.embedding_dropout, nn.Dropout(0.0))
    if not is_last:
        setattr(trunk, family.final_norm, _Absent())
        model.set_output_embeddings(_Absent())
    return tied


def stage_output(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The hidden state for the next stage."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return model.base_model(**inputs, use_cache=False).last_hidden_state
