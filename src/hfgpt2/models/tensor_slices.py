"""Tensor parallelism: each rank keeps a slice of every block, in DeepSpeed AutoTP's layers.

A layer that widens is split by its outputs, so a rank gets whole attention heads. The layer after
it is split by its inputs, and the ranks sum its results. Embeddings and heads stay whole.
"""

import re
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from hfgpt2.errors import UserError
from hfgpt2.models import families
from hfgpt2.models.families import Slicing
from hfgpt2.parallel.launcher import place
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.storage.shards import Named
from hfgpt2.wording import counted

_BERT = Slicing(
    r"self\.(query|key|value)|intermediate\.dense",
    r"output\.dense",
    ("num_attention_heads", "all_head_size"),
)
_LAYOUTS = {
    **{kind: family.slicing for kind, family in families.FAMILIES.items()},
    "t5": Slicing(r"[qkv]|wi(_[01])?", r"w?o", ("n_heads", "inner_dim")),
    "bert": _BERT,
    "megatron-bert": _BERT,
}


def check_launch(slices: int) -> None:
    if (ranks := place().world_size) % slices:
        raise UserError(
            f"--mp_size {slices}: it needs a multiple of {slices} ranks, and this launch has "
            f"{ranks}. Start with `deepspeed --num_gpus {slices} --module hfgpt2`."
        )


def check_splittable(config: PreTrainedConfig, slices: int) -> None:
    if slices == 1:
        return
    if config.model_type not in _LAYOUTS or getattr(config, "add_cross_attention", False):
        kind = config.model_type + (" with cross-attention" * (config.model_type in _LAYOUTS))
        raise UserError(
            f"--mp_size {slices}: a {kind} cannot be split; {', '.join(_LAYOUTS)} can. Leave the "
            "flag out."
        )
    heads = config.num_attention_heads
    if heads % slices:
        divisors = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"--mp_size {slices}: the model's {counted(heads, 'attention head')} "
            f"{'does' if heads == 1 else 'do'} not divide among {slices} ranks. "
            f"Give one of {divisors}."
        )
    if (shared := families.key_value_heads(config)) > 1 and shared % slices:
        raise UserError(
            f"--mp_size {slices}: the model's {counted(shared, 'head')} of keys and values "
            f"{'does' if shared == 1 else 'do'} not divide among {slices} ranks. "
            f"Give a divisor of {shared}."
        )


def slicing(model: Any, weights: Named, ranks: Ranks) -> Named:
    """Pass on the weights that fill an empty model, and split each layer as soon as it is full.
    So a rank never holds more than one layer beyond its own slices."""
    layout = _LAYOUTS[model.config.model_type]
    # Every rank keeps the one head of keys and values that all query heads share.
    is_multi_query = families.key_value_heads(model.config) == 1
    by_outputs = [
        layout.by_outputs,
        layout.joint,
        None if is_multi_query else layout.keys_and_values,
    ]
    split = "|".join(filter(None, [*by_outputs, layout.by_inputs]))
    for module in model.modules():
        if is_multi_query and hasattr(module, "num_key_value_groups"):
            module.num_key_value_groups //= ranks.slices
        if all(hasattr(module, count) for count in layout.head_counts):
            for count in layout.head_counts:
                setattr(module, count, getattr(module, count) // ranks.slices)
    group, _ = dist.new_subgroups(ranks.slices)
    for name, value in weights:
        yield name, value
        del value
        path = name.rpartition(".")[0]
        layer = model.get_submodule(path)
        if any(weight.is_meta for weight in layer.parameters(recurse=False)):
            continue
        if path.endswith("relative_attention_bias"):  # T5's, with a column for each head
            own = layer.weight.data.chunk(ranks.slices, dim=1)[ranks.rank % ranks.slices]
            layer.weight.data, layer.embedding_dim = own.clone(), own.shape[1]
        elif is_multi_query and layout.joint and re.search(rf"\.({layout.joint})$", path):
            _keep_own_queries(layer, model.config.hidden_size, ranks)
        elif re.search(rf"\.({split})$", path):
            model.set_submodule(path, _sliced(layer, path, layout, group))


def _keep_own_queries(layer: nn.Linear, width: int, ranks: Ranks) -> None:
    for weight in layer.parameters():
        queries = weight.data[:width].chunk(ranks.slices)[ranks.rank % ranks.slices]
        weight.data = torch.cat([queries, weight.data[width:]])


def _sliced(layer: Any, path: str, layout: Slicing, group: Any) -> nn.Module:
    from deepspeed.module_inject import LinearAllreduce, LinearLayer, SubParamLinearLayer

    if isinstance(layer, Conv1D):  # AutoTP expects nn.Linear's layout, which is the transpose
        layer.weight.data = layer.weight.data.T
        # GPTBigCode's, an nn.Linear, has the three head by head instead.
        if layout.joint and re.search(rf"\.({layout.joint})$", path):
            return SubParamLinearLayer(layer, group, shape=(3, -1))
    by_inputs = re.search(rf"\.({layout.by_inputs})$", path)
    return (LinearAllreduce if by_inputs else LinearLayer)(layer, group)
