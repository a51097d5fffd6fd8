"""The fast path on Transformers' own forward pass, for models other than GPT-2 and GPT-Neo.

Our attention is registered with Transformers. A call on the fast path hands it a `Pass`, which the
model carries down with its other keywords. Every other call, such as cached generation, gets sdpa.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import ModelOutput

from hfgpt2.compat import block_checkpointing
from hfgpt2.compat.compiler import mark_varying_length
from hfgpt2.kernels import attention, trial
from hfgpt2.kernels.precision import matmul_dtype
from hfgpt2.models.families import family_of
from hfgpt2.models.fast.block import Pass, compiled_once
from hfgpt2.models.fast.layers import override
from hfgpt2.models.sources import quiet

ATTENTION = "hfgpt2"
# Models pass these on to attention, though they do not bear on it.
_BYSTANDERS = {"position_ids", "cache_position", "output_router_logits", "output_hidden_states"}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    fast_pass: Pass | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if fast_pass is None:
        if attention_mask is not None and not attention_mask.numel():
            raise trial.Rejected("its blocks pass no keywords on to their attention")
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **others
        )
    window = others.pop("sliding_window", None)
    for name, given in others.items():
        if given is not None and given is not False and name not in _BYSTANDERS:
            raise trial.Rejected(f"its attention takes {name}")
    if attention_mask is None or attention_mask.numel() or not getattr(module, "is_causal", False):
        raise trial.Rejected("its attention is masked in a way of its own")
    if query.shape[2:] != value.shape[2:]:
        raise trial.Rejected("its values have another shape than its queries")
    # Under autocast, rotary positions leave the queries and keys in fp32.
    q, k, v = (each.transpose(1, 2).to(matmul_dtype(query)) for each in (query, key, value))
    assert window is None or isinstance(window, int)
    if window and window >= q.shape[1]:
        window = None
    options = attention.Options(q.shape[3] ** -0.5 if scaling is None else scaling, window, dropout)
    return attention.KERNELS[fast_pass.attention](q, k, v, fast_pass.documents, options), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def install(model: PreTrainedModel) -> None:
    with quiet():
        model.set_attn_implementation(ATTENTION)
    if model.config._attn_implementation != ATTENTION:
        raise trial.Rejected("it has attention code of its own")
    if family := family_of(model.config):
        for block in family.blocks_of(model):
            if hasattr(block, "gradient_checkpointing"):  # not another pipeline stage's
                override(block, _block_forward)


def run_trunk(trunk: PreTrainedModel, given: Mapping[str, object], this: Pass) -> ModelOutput:
    # Transformers takes a mask of four dimensions as it is, so it builds none of its own.
    no_mask = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=trunk.device)
    inputs = {**given, "attention_mask": no_mask, "use_cache": False, "fast_pass": this}
    if "position_ids" not in inputs:  # some models would count them from the mask
        length = cast(Tensor, given["input_ids"]).shape[1]
        inputs["position_ids"] = torch.arange(length, device=trunk.device)[None]
    return type(trunk).forward(trunk, **inputs)


def _block_forward(self: nn.Module, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
    this = kwargs.get("fast_pass")
    if not (isinstance(this, Pass) and this.compiled):
        return type(self).forward(self, hidden, *args, **kwargs)
    if hidden.is_cuda and this.documents.packed and this.documents.borders is not None:
        mark_varying_length(this.documents.borders)
    if hidden.is_leaf:
        hidden.requires_grad_()  # or frozen embeddings would compile the first block apart
    # Without Transformers' decorators, so that checkpointing stays outside the compiled code.
    forward: Callable[..., Tensor] = compiled_once(inspect.unwrap(type(self).forward))
    return block_checkpointing.run(self, partial(_call, forward, self, args, kwargs), hidden)


def _call(
    forward: Callable[..., Tensor],
    block: nn.Module,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    hidden: Tensor,
) -> Tensor:
    return forward(block, hidden, *args, **kwargs)
