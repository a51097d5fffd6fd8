"""The weights of a model's blocks that are linear maps, and the several maps in a fused one."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfgpt2.models import families


@dataclass(frozen=True)
class Matrix:
    """Its outputs come in `groups` equal runs, and `sizes` says how many of a run each map has."""

    shape: tuple[int, int]
    outputs_first: bool  # as in nn.Linear; Conv1D stores the transpose
    groups: int
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def maps(self, values: Tensor) -> tuple[Tensor, ...]:
        """Views of values that are laid out like the weight, as [groups, outputs, inputs]."""
        whole = values.view(self.shape)
        by_output = whole if self.outputs_first else whole.T
        return by_output.unflatten(0, (self.groups, -1)).split(self.sizes, dim=1)


def block_matrices(model: PreTrainedModel) -> dict[Tensor, Matrix]:
    """Those that are trained. Embeddings and heads lie outside any list of layers."""
    lists = (module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))
    return {
        layer.weight: _matrix(name, layer, model.config)
        for blocks in lists
        for name, layer in blocks.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer.weight.requires_grad
    }


def _matrix(name: str, layer: nn.Module, config: PreTrainedConfig) -> Matrix:
    outputs_first = isinstance(layer, nn.Linear)
    rows, columns = getattr(layer.weight, "ds_shape", layer.get_parameter("weight").shape)
    outputs, inputs = (rows, columns) if outputs_first else (columns, rows)
    family = families.family_of(config)
    groups, sizes = 1, [outputs]
    attention = family.block.attention if family else ()
    if len(attention) == 2 and name.endswith(f".{attention[0]}"):
        keys = (outputs - inputs) // 2
        # The nn.Linear ones go head by head, unless all heads share their keys and values.
        groups = config.num_attention_heads if outputs_first and keys == inputs else 1
        sizes = [size // groups for size in (inputs, keys, keys)]
    return Matrix((rows, columns), outputs_first, groups, tuple(sizes))
