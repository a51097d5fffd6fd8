"""Put single layers of a stock model on our kernels, whatever its forward pass."""

from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hfgpt2.compat import onednn
from hfgpt2.errors import UserError
from hfgpt2.kernels.gelu import gelu
from hfgpt2.kernels.matmul import Library, affine, library_for
from hfgpt2.models.fast.block import TANH_GELUS, drop
from hfgpt2.models.fast.choice import KernelChoice

_USUAL_ROWS = 2048
_OVERRIDES: WeakSet[Callable[..., object]] = WeakSet()


def install(model: nn.Module, choice: KernelChoice) -> None:
    """For masked models and classifiers, which keep Transformers' own forward pass."""
    use_library(model, choice.matmul)
    for layer in model.modules():
        if choice.fused_kernels and type(layer) is nn.Dropout:
            override(layer, lambda self, values: drop(self, values, fused=True))
        elif choice.fused_kernels and type(layer) in TANH_GELUS:
            override(layer, lambda self, values: gelu(values))
        elif choice.attention == "sdpa" and type(layer).__name__ == "MegatronBertSelfAttention":
            override(layer, _megatron_attention)


def use_library(module: nn.Module, library: Library) -> None:
    for layer in module.modules() if library != "torch" else ():
        if type(layer) in (Conv1D, nn.Linear):
            override(layer, _linear_forward(library))


def pack_for_good(blocks: nn.Module) -> None:
    """Give each linear layer's weight to oneDNN, which otherwise lays it out anew at each call.
    The layers then only run forward, and cannot be saved."""
    for layer in blocks.modules():
        if type(layer) in (Conv1D, nn.Linear):
            _pack(layer)


def _pack(layer: Any) -> None:
    weight = layer.weight.detach() if type(layer) is nn.Linear else layer.weight.detach().T
    layer.forward, layer.weight = onednn.packed_linear(weight, layer.bias, _USUAL_ROWS), None


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        if is_ours(module):
            del module.forward


def is_ours(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) in _OVERRIDES


def override(module: nn.Module, forward: Callable[..., Any]) -> None:
    if "forward" in vars(module):
        raise UserError(
            f"optimize: another library has already wrapped {type(module).__name__}.forward. Call "
            "optimize first, before accelerator.prepare, and load the model on one device."
        )
    # Pickle stores a method by its name, so a pickled model comes back as the stock one.
    forward.__name__ = "forward"
    _OVERRIDES.add(forward)
    module.forward = MethodType(forward, module)


def _linear_forward(chosen: Library) -> Callable[[Any, Tensor], Tensor]:
    def forward(self: Any, inputs: Tensor) -> Tensor:
        library = library_for(inputs, chosen)
        # Decoding multiplies too few rows to repay the libraries' packed copy of the weights.
        if library == "torch" or inputs.shape[-2] == 1:
            return type(self).forward(self, inputs)
        outputs_first = type(self) is nn.Linear
        return affine(inputs, self.weight, self.bias, outputs_first=outputs_first, library=library)

    return forward


def _megatron_attention(
    self: Any, hidden: Tensor, attention_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Transformers has only eager attention for Megatron-BERT."""
    rate = self.dropout.p if self.training else 0.0
    asks_more = any(value is not None and value is not False for value in (*args, *kwargs.values()))
    # With dropout, the CPU's sdpa is eager attention too, on slower random numbers than ours.
    if asks_more or (rate and hidden.is_cpu):
        return type(self).forward(self, hidden, attention_mask, *args, **kwargs)
    q, k, v = (
        layer(hidden).unflatten(-1, (-1, self.attention_head_size)).transpose(1, 2)
        for layer in (self.query, self.key, self.value)
    )
    mask = None if attention_mask is None else attention_mask.to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, mask, rate).transpose(1, 2).flatten(2), None
