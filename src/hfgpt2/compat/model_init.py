"""Build a model in float32 with the same weights, sharded by ZeRO-3 or not."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled


@contextmanager
def float32_shards() -> Iterator[None]:
    """`zero.Init` takes its dtype from the ZeRO config, which would round the master weights."""
    config = deepspeed_config() or {}
    hidden = {key: config.pop(key) for key in ("fp16", "bf16", "bfloat16") if key in config}
    try:
        yield
    finally:
        config.update(hidden)


def gathered(parameters: Iterable[nn.Parameter]) -> AbstractContextManager:
    """Make sharded parameters whole for a while. Rank 0's changes are kept."""
    if not is_deepspeed_zero3_enabled():
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0)


def shard_new_parameters(model: nn.Module) -> None:
    """Transformers leaves a resized embedding whole on every rank."""
    if is_deepspeed_zero3_enabled() and not all(hasattr(p, "ds_id") for p in model.parameters()):
        import deepspeed

        deepspeed.zero.Init(module=model, config_dict_or_path=deepspeed_config())


@torch.no_grad()
def initialize(model: PreTrainedModel) -> None:
    """Run the model's own initializer, one gathered module at a time.

    Transformers draws other numbers under ZeRO-3 than without it, and on rank 0 alone. Version
    5.17 also misses GPT-2's scaled-down residual projections there, which the parent module sets.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = head is not None and head.weight is embedding.weight

    def visit(module: nn.Module, owner: PreTrainedModel) -> None:
        if isinstance(module, PreTrainedModel):
            owner = module
        for child in module.children():
            visit(child, owner)
        if module is head and is_tied and getattr(head, "bias", None) is None:
            return
        near = (p for m in (module, *module.children()) for p in m.parameters(recurse=False))
        with gathered(near):
            owner._init_weights(module)

    visit(model, model)
