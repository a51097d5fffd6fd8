"""Refuse to save tensors that the model's config does not describe.

A sharded parameter looks like an empty tensor, which safetensors writes without complaint.
"""

import copy

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from hfgpt2.compat.model_init import unsharded
from hfgpt2.errors import RunError
from hfgpt2.models.adapters import has_adapter
from hfgpt2.models.heads import model_class
from hfgpt2.models.sources import quiet
from hfgpt2.settings.optimizers import state_bytes
from hfgpt2.storage.shards import Named

# The state that has a number for each element of its weight, in any optimizer.
_ELEMENTWISE_STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")


class ExpectedShapes:
    def __init__(self, model: torch.nn.Module, config: PreTrainedConfig) -> None:
        if has_adapter(model):
            weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        else:
            weights = dict(_empty_like(model, config).named_parameters())
        self._shapes = {name: tuple(getattr(p, "ds_shape", p.shape)) for name, p in weights.items()}

    # Plain loops: `yield from` would close the source, which other ranks are still feeding.
    def checked_weights(self, weights: Named) -> Named:
        missing = set(self._shapes)
        for name, tensor in weights:
            self._check(name, tensor, self._shapes.get(name))
            missing.discard(name)
            yield name, tensor
        if missing:
            raise _not_whole(f"the model lacks {min(missing)}")

    def checked_state(self, state: Named, optim: str) -> Named:
        is_empty = True
        for entry, tensor in state:
            name, _, key = entry.partition("/")
            if key in _ELEMENTWISE_STATE:
                self._check(entry, tensor, self._shapes.get(name))
            is_empty = False
            yield entry, tensor
        if is_empty and state_bytes(optim, [1]):
            raise _not_whole("the optimizer's state is empty")

    @staticmethod
    def _check(name: str, tensor: torch.Tensor, shape: tuple[int, ...] | None) -> None:
        if shape is not None and tensor.shape != shape:
            raise _not_whole(
                f"{name} is {list(tensor.shape)}, but the config makes it {list(shape)}"
            )


def _empty_like(model: torch.nn.Module, config: PreTrainedConfig) -> PreTrainedModel:
    """A pipeline's model is one stage, and no class of Transformers."""
    build = type(model) if isinstance(model, PreTrainedModel) else model_class(config).from_config
    with unsharded(), quiet(), init_empty_weights(include_buffers=False), no_init_weights():
        empty = build(copy.deepcopy(config))
    empty.tie_weights()
    return empty


def _not_whole(problem: str) -> RunError:
    return RunError(
        f"{problem}, so nothing was saved. Earlier checkpoints are intact. Something has sharded "
        "or changed the model without hfgpt2 knowing: ask for ZeRO with --deepspeed alone."
    )
