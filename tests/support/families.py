"""Tiny models of the listed families, and of architectures that each break one assumption."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny

_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
LISTED = {
    "llama": ("llama", _GROUPED | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", _GROUPED | _WINDOWS | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "gemma3": ("gemma3_text", _GROUPED | _WINDOWS | {"head_dim": 16, "num_key_value_heads": 1}),
    "neox": ("gpt_neox", {"intermediate_size": 48}),
    "bigcode": ("gpt_bigcode", _NO_DROPOUT),
    "bigcode_all_heads": ("gpt_bigcode", _NO_DROPOUT | {"multi_query": False}),
}
# Also the parts that must stay on stock code, and whether documents can share a row.
STRANGERS = {
    "mistral": ("mistral", _GROUPED | {"sliding_window": 8}, (), True),
    "mixtral": ("mixtral", _GROUPED | _EXPERTS, (), True),
    "capped": ("gemma2", _GROUPED | _WINDOWS | {"head_dim": 8}, ("attention", "loss"), True),
    "scaled": ("granite", _GROUPED | {"logits_scaling": 4.0}, ("loss",), True),
    "head_bias": ("phi", _GROUPED, ("loss",), True),
    "sinks": ("gpt_oss", _GROUPED | _WINDOWS | _EXPERTS | {"head_dim": 8}, ("attention",), True),
    "positions_from_mask": ("opt", {"ffn_dim": 48, "dropout": 0.0}, (), True),
    "alibi": ("bloom", {}, ("attention",), False),
    "convolution": (
        "lfm2",
        _GROUPED | {"layer_types": ["conv", "full_attention"]},
        (),
        False,
    ),
}


def build(name, **changes):
    kind, options = (LISTED | STRANGERS)[name][:2]
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
    shape |= {"max_position_embeddings": 64, "pad_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **shape | tiny.IDS | options | changes)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.15)  # so that the context matters
    return model.train()
