"""Put single layers of a stock model on our kernels, whatever its forward pass."""

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import GELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

from hfgpt2.compat import onednn
from hfgpt2.errors import UserError
from hfgpt2.kernels.gating import SILU, TANH_GELU, gated
from hfgpt2.kernels.gelu import gelu
from hfgpt2.kernels.matmul import Library, affine, library_for
from hfgpt2.kernels.precision import matmul_dtype
from hfgpt2.kernels.recompute import forgetting, recipe_of, remakeable
from hfgpt2.kernels.rms_norm import rms_norm
from hfgpt2.models.fast.block import TANH_GELUS, drop
from hfgpt2.models.fast.choice import KernelChoice

_USUAL_ROWS = 2048
_GATES = {nn.SiLU: SILU, SiLUActivation: SILU} | dict.fromkeys(TANH_GELUS, TANH_GELU)
_OVERRIDES: WeakSet[Callable[..., object]] = WeakSet()


def install(model: nn.Module, choice: KernelChoice) -> None:
    """For models that keep Transformers' own forward pass."""
    if choice.stock or "layers" in choice.stock_parts:
        use_library(model, choice.matmul)
    else:
        _install_in_causal(model, choice)
    for layer in model.modules() if "layers" not in choice.stock_parts else ():
        if is_ours(layer):
            continue
        if choice.fused_kernels and type(layer) is nn.Dropout:
            override(layer, lambda self, values: drop(self, values, fused=True))
        elif choice.fused_kernels and type(layer) in TANH_GELUS:
            override(layer, lambda self, values: gelu(values))
        elif choice.attention == "sdpa" and type(layer).__name__ == "MegatronBertSelfAttention":
            override(layer, _megatron_attention)


def _install_in_causal(trunk: nn.Module, choice: KernelChoice) -> None:
    """With selective checkpointing, a norm or an activation notes on its result how to make it
    again, and a linear layer that is given such a result does not keep it."""
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    selective, fused = choice.checkpointing == "selective", choice.fused_kernels
    for layer in trunk.modules():
        kind, function = type(layer), None
        if kind in (Conv1D, nn.Linear) and (selective or choice.matmul != "torch"):
            override(layer, _linear_forward(choice.matmul))
        elif _has_code_of(kind, LlamaMLP):
            if (fused or selective) and type(layer.act_fn) in _GATES:
                override(layer, _gated_forward(selective))
        elif _has_code_of(kind, LlamaRMSNorm):
            function = _llama_norm if fused else kind.forward
        elif _has_code_of(kind, Gemma3RMSNorm):
            function = _gemma_norm if fused else kind.forward
        elif kind in TANH_GELUS and fused:
            function = _gelu
        elif kind in (nn.LayerNorm, GELUActivation, *TANH_GELUS) and selective:
            function = kind.forward
        if function and (fused or selective):
            override(layer, _unary_forward(function, selective))


def _has_code_of(kind: type, original: type) -> bool:
    """Transformers copies these classes from model to model, under other names. Some copies have
    been changed in ways that show only on rare values, so the code itself is compared."""

    def code(owner: type, name: str) -> object:
        found = getattr(getattr(owner, name, None), "__code__", None)
        return found and (found.co_code, found.co_names, found.co_consts)

    return all(code(kind, name) == code(original, name) for name in ("forward", "_norm"))


def _llama_norm(self: Any, values: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return type(self).forward(self, values)
    return rms_norm(values, self.weight, self.variance_epsilon)


def _gemma_norm(self: Any, values: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return type(self).forward(self, values)
    return rms_norm(values, self.weight, self.eps, offset=1.0).type_as(values)


def _gelu(self: nn.Module, values: Tensor) -> Tensor:
    return gelu(values)


@cache
def _unary_forward(
    function: Callable[[Any, Tensor], Tensor], selective: bool
) -> Callable[[nn.Module, Tensor], Tensor]:
    def forward(self: nn.Module, values: Tensor) -> Tensor:
        # Under ZeRO-3 a weight exists only during its own module's call.
        if not selective or hasattr(getattr(self, "weight", None), "ds_id"):
            return function(self, values)
        return remakeable(partial(function, self), values)

    return forward


@cache
def _gated_forward(selective: bool) -> Callable[[Any, Tensor], Tensor]:
    def forward(self: Any, x: Tensor) -> Tensor:
        halves = self.gate_proj(x), self.up_proj(x)
        combine = partial(gated, activation=_GATES[type(self.act_fn)])
        return self.down_proj(remakeable(combine, *halves) if selective else combine(*halves))

    return forward


def use_library(module: nn.Module, library: Library) -> None:
    for layer in module.modules() if library != "torch" else ():
        if type(layer) in (Conv1D, nn.Linear):
            override(layer, _linear_forward(library))


def prepack_for_inference(blocks: nn.Module) -> None:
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


@cache
def _linear_forward(chosen: Library) -> Callable[[Any, Tensor], Tensor]:
    def forward(self: Any, inputs: Tensor) -> Tensor:
        if not (remake := recipe_of(inputs)):
            return multiply(self, inputs)
        inputs = inputs.to(matmul_dtype(inputs))  # or autocast would make a copy, and keep that
        with forgetting(inputs, remake):
            return multiply(self, inputs)

    def multiply(self: Any, inputs: Tensor) -> Tensor:
        library = "torch" if chosen == "torch" else library_for(inputs, chosen)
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
