"""One GPT-2 or GPT-Neo block on our kernels.

Every layer that has weights is still called as a module, so ZeRO-3's hooks and adapters work.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import FastGELUActivation, GELUTanh, NewGELUActivation

from hfgpt2.compat.compiler import mark_varying_length
from hfgpt2.kernels import attention
from hfgpt2.kernels.documents import Layout
from hfgpt2.kernels.dropout import dropout
from hfgpt2.kernels.gelu import gelu
from hfgpt2.kernels.precision import matmul_dtype
from hfgpt2.kernels.recompute import forgetting

TANH_GELUS = (NewGELUActivation, FastGELUActivation, GELUTanh)


class Pass(NamedTuple):
    """What all blocks share during one forward pass."""

    documents: Layout
    attention: str
    fused: bool
    compiled: bool
    recompute_activations: bool
    recompute_norms: bool
    wanted: Tensor | None = None  # the positions whose outputs are read; by default, all


def run_block(block: Any, hidden: Tensor, this: Pass) -> Tensor:
    layer = _attention_layer(block)
    options = _options(layer)
    if this.compiled and _compiles_whole(layer, this, options):
        documents = this.documents.for_card(hidden.shape[1])
        if documents.borders is not None:
            mark_varying_length(documents.borders)
        return compiled_once(_whole_block)(
            block, hidden, this._replace(documents=documents), options
        )
    before, after = map(compiled_once, _HALVES) if this.compiled else _HALVES
    recompute = this.recompute_norms, this.recompute_activations
    attended = _attend(block, before(block, hidden, this.recompute_norms), this, options)
    if this.wanted is not None:
        hidden, attended = hidden[this.wanted][None], attended[this.wanted][None]
    return after(block, hidden, attended, this.fused, *recompute)


def _whole_block(block: Any, hidden: Tensor, this: Pass, options: attention.Options) -> Tensor:
    recompute = this.recompute_norms, this.recompute_activations
    attended = _attend(block, _before_attention(block, hidden, this.recompute_norms), this, options)
    return _after_attention(block, hidden, attended, this.fused, *recompute)


def _compiles_whole(layer: Any, this: Pass, options: attention.Options) -> bool:
    """Otherwise attention runs between two compiled halves: the compiler cannot follow its kernel,
    or each layer would compile anew for its own scale, or make its own copy of the mask."""
    if this.wanted is not None or getattr(layer, "scale_attn_by_inverse_layer_idx", False):
        return False
    is_plain_sdpa = this.attention == "sdpa" and attention.is_plain(this.documents, options)
    return is_plain_sdpa or this.attention in ("cudnn", "torch_flash")


def _attend(
    block: Any, projections: Sequence[Tensor], this: Pass, options: attention.Options
) -> Tensor:
    if len(projections) == 1:
        projections = projections[0].chunk(3, -1)
    size = _attention_layer(block).head_dim
    q, k, v = (tensor.unflatten(-1, (-1, size)) for tensor in projections)
    return attention.KERNELS[this.attention](q, k, v, this.documents, options).flatten(2)


def drop(module: Any, values: Tensor, fused: bool) -> Tensor:
    return dropout(values, _rate(module)) if fused else module(values)


def _rate(module: Any) -> float:
    return module.p if module.training else 0.0


def _attention_layer(block: Any) -> Any:
    """GPT-Neo keeps it one level deeper."""
    return getattr(block.attn, "attention", block.attn)


def _is_gpt2(layer: Any) -> bool:
    return hasattr(layer, "c_attn")


def _options(layer: Any) -> attention.Options:
    # reorder_and_upcast_attn asks for scores in fp32, which is how every kernel here sums them.
    rate = _rate(layer.attn_dropout)
    if _is_gpt2(layer):
        return attention.Options(layer.scaling, None, rate)
    window = layer.config.window_size if layer.attention_type == "local" else None
    return attention.Options(1.0, window, rate)


def _feed(
    layers: list[nn.Module],
    function: Callable[[Tensor], Tensor],
    source: Tensor,
    recompute: bool,
    again: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """Each layer's output for `function(source)`, which with `recompute` they do not keep.
    The backward pass then calls `again`, or the function itself."""

    def make(source: Tensor) -> Tensor:
        # Cast once and here: autocast would make each layer a copy of its own to keep.
        inputs = function(source)
        return inputs.to(matmul_dtype(inputs))

    if recompute and torch.compiler.is_compiling():
        inputs = checkpoint(make, source, use_reentrant=False)
        return [layer(inputs) for layer in layers]
    inputs = make(source)
    if not recompute:
        return [layer(inputs) for layer in layers]
    with forgetting(inputs, partial(again or function, source)):
        return [layer(inputs) for layer in layers]


def _normalize_again(norm: nn.LayerNorm, hidden: Tensor) -> Tensor:
    """The norm's own arithmetic, whatever its class, without its hooks."""
    return norm.forward(hidden.to(norm.weight.dtype))


def _before_attention(block: Any, hidden: Tensor, recompute_norm: bool = False) -> list[Tensor]:
    layer = _attention_layer(block)
    layers = [layer.c_attn] if _is_gpt2(layer) else [layer.q_proj, layer.k_proj, layer.v_proj]
    return _feed(layers, block.ln_1, hidden, recompute_norm, partial(_normalize_again, block.ln_1))


def _after_attention(
    block: Any,
    hidden: Tensor,
    attended: Tensor,
    fused: bool,
    recompute_norm: bool = False,
    recompute_activation: bool = False,
) -> Tensor:
    layer, mlp = _attention_layer(block), block.mlp
    projection = layer.c_proj if _is_gpt2(layer) else layer.out_proj
    hidden = hidden + drop(layer.resid_dropout, projection(attended), fused)

    again = partial(_normalize_again, block.ln_2)
    (wide,) = _feed([mlp.c_fc], block.ln_2, hidden, recompute_norm, again)
    activate = gelu if fused and isinstance(mlp.act, TANH_GELUS) else mlp.act
    # An activation with weights of its own may not be at hand in the backward pass.
    recompute_activation = recompute_activation and not list(mlp.act.parameters())
    (update,) = _feed([mlp.c_proj], activate, wide, recompute_activation)
    return hidden + drop(mlp.dropout, update, fused)


_HALVES: tuple[Callable[..., Any], ...] = (_before_attention, _after_attention)


@cache
def compiled_once(part: Callable[..., Any]) -> Callable[..., Any]:
    """All blocks share one compiled copy. It draws PyTorch's own dropout masks, not the compiler's,
    so that it can be compared with the plain path at the run's dropout rate."""
    return torch.compile(part, options={"fallback_random": True})
