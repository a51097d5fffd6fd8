"""Build a model without its weights, and make fresh ones a block at a time."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import deepspeed as integration
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from hfgpt2.compat.swapping import swapped

_Weights = Iterator[tuple[str, torch.Tensor]]


def unsharded() -> AbstractContextManager[None]:
    """Hide ZeRO-3 from Transformers. Under it, Transformers maps a whole checkpoint on the first
    rank, rounds it to the engine's type, and draws other initial weights than it does without."""
    return swapped(integration, "_hf_deepspeed_config_weak_ref", None)


def from_own_code(model_class: Any, config: PreTrainedConfig) -> Any:
    """What `from_config` does, but that would fetch the class itself: from the main branch, with
    no token, and into the default cache."""
    model_class.register_for_auto_class()  # which `is_remote_code` goes by
    return add_generation_mixin_to_remote_model(model_class)._from_config(
        config, dtype=torch.float32
    )


def is_remote_tokenizer(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Models and configs have `is_remote_code` for this."""
    return tokenizer._auto_class is not None


def set_value(parameter: torch.Tensor, value: torch.Tensor) -> None:
    """Onto or off the meta device, which `.data` refuses. Tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks(child)]


def fresh_weights(
    empty: PreTrainedModel, wanted: Collection[str], random_state: torch.Tensor
) -> _Weights:
    """What the model's own initializer makes of these parameters. It uses up `empty`.

    A module may set its children's weights again, as GPT-2 does to scale down its residual
    projections, so a weight is given out only when its whole block is done.
    """
    due = {parameter: name for name, parameter in empty.named_parameters() if name in wanted}
    units = {empty, *blocks(empty)}
    made: set[nn.Parameter] = set()
    head, embedding = empty.get_output_embeddings(), empty.get_input_embeddings()
    is_tied = head is not None and head.weight is embedding.weight

    def initialize(module: nn.Module, owner: PreTrainedModel) -> None:
        nonlocal random_state
        for parameter in module.parameters(recurse=False):
            if parameter in due and parameter not in made:
                set_value(parameter, torch.zeros_like(parameter, device="cpu"))
                made.add(parameter)
        # Whatever the consumer draws between two weights must not change them.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(random_state)
            owner._init_weights(module)
            random_state = torch.get_rng_state()

    def visit(module: nn.Module, owner: PreTrainedModel) -> _Weights:
        if not any(parameter in due for parameter in module.parameters()):
            return
        if isinstance(module, PreTrainedModel):
            owner = module
        for child in module.children():
            yield from visit(child, owner)
        if not (module is head and is_tied and getattr(head, "bias", None) is None):
            initialize(module, owner)
        for parameter in module.parameters() if module in units else ():
            if parameter in due:
                value = parameter.data
                set_value(parameter, value.to("meta"))
                yield due.pop(parameter), value

    return visit(empty, empty)
