"""What differs between the architectures that get everything. To add one, add an entry.

A causal model that is not listed may still take parts of the fast path: see `fast/probe.py`.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn
from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Slicing:
    """How `--mp_size` splits a block. The first two are patterns for the ends of layers' names."""

    by_outputs: str
    by_inputs: str
    head_counts: tuple[str, ...] = ()  # attributes of an attention module that grow with its heads
    keys_and_values: str | None = None  # split by outputs, unless all heads share one
    joint: str | None = None  # a layer with all queries first, then the keys, then the values


@dataclass(frozen=True)
class Block:
    """What a block is made of, by which `plan` counts its tensors. The defaults are Llama's."""

    # Linear layers, the output's last. Where attention has two, the first does the work of three.
    attention: tuple[str, ...] = tuple(f"self_attn.{each}_proj" for each in "qkvo")
    mlp: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    biased: str | None = None  # a pattern for their names; attention_bias and mlp_bias overrule it
    norm: Literal["layer", "rms", "fp32_rms"] = "rms"  # the last also applies its gain in fp32
    norms_heads: bool = False  # each head's queries and keys
    norms_outputs: bool = False  # those of the attention and the MLP


@dataclass(frozen=True)
class Family:
    """The names are those of the trunk's modules, and the defaults are Llama's."""

    title: str
    slicing: Slicing = Slicing(r"(q|gate|up)_proj", r"(o|down)_proj", keys_and_values=r"[kv]_proj")
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table of them
    embedding_dropout: str | None = None
    blocks: str = "layers"
    final_norm: str = "norm"
    stored_head: str = "lm_head"  # in files, where other programs look for it
    dropout_rates: tuple[str, ...] = ("attention_dropout",)  # in the config, attention's first
    block: Block = Block()
    # Its blocks run on `fast/block.py`, in place of Transformers' code, and so does the C decoder.
    has_own_blocks: bool = False

    def blocks_of(self, model: nn.Module) -> nn.ModuleList:
        return getattr(model.base_model, self.blocks)


_GPT2 = Family(
    "GPT-2",
    Slicing(r"mlp\.c_fc", r"(attn|mlp)\.c_proj", ("num_heads", "split_size"), joint=r"c_attn"),
    *("wte", "wpe", "drop", "h", "ln_f"),
    dropout_rates=("attn_pdrop", "resid_pdrop", "embd_pdrop"),
    block=Block(("attn.c_attn", "attn.c_proj"), ("mlp.c_fc", "mlp.c_proj"), ".", "layer"),
    has_own_blocks=True,
)
FAMILIES = {
    "gpt2": _GPT2,
    "gpt_neo": replace(
        _GPT2,
        title="GPT-Neo",
        slicing=Slicing(r"[qkv]_proj|mlp\.c_fc", r"out_proj|mlp\.c_proj", ("num_heads",)),
        dropout_rates=("attention_dropout", "resid_dropout", "embed_dropout"),
        block=replace(
            _GPT2.block,
            attention=tuple(f"attn.attention.{each}_proj" for each in ("q", "k", "v", "out")),
            biased="out_proj|mlp",
        ),
    ),
    "gpt_bigcode": replace(
        _GPT2,
        title="GPTBigCode",
        slicing=replace(_GPT2.slicing, head_counts=("num_heads", "split_size", "embed_dim")),
        has_own_blocks=False,
    ),
    "gpt_neox": Family(
        "GPT-NeoX",
        Slicing(r"query_key_value|dense_h_to_4h", r"attention\.dense|dense_4h_to_h"),
        embedding="embed_in",
        embedding_dropout="emb_dropout",
        final_norm="final_layer_norm",
        stored_head="embed_out",
        dropout_rates=("attention_dropout", "hidden_dropout"),
        block=replace(
            _GPT2.block,
            attention=("attention.query_key_value", "attention.dense"),
            mlp=("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
        ),
    ),
    "llama": Family("Llama"),
    "qwen2": Family("Qwen2", block=Block(biased="[qkv]_proj")),
    "qwen3": Family("Qwen3", block=Block(norms_heads=True)),
    "gemma3_text": Family(
        "Gemma 3", block=Block(norm="fp32_rms", norms_heads=True, norms_outputs=True)
    ),
}
TITLES = ", ".join(family.title for family in FAMILIES.values())


def family_of(config: PreTrainedConfig) -> Family | None:
    return FAMILIES.get(config.model_type)


def has_own_blocks(config: PreTrainedConfig) -> bool:
    family = family_of(config)
    return bool(family and family.has_own_blocks)


def name_in_files(weight_name: str, config: PreTrainedConfig) -> str:
    family = family_of(config)
    return re.sub(r"^lm_head\b", family.stored_head, weight_name) if family else weight_name


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def key_value_heads(config: PreTrainedConfig) -> int:
    if getattr(config, "multi_query", False):
        return 1
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def attention_dropout(config: PreTrainedConfig) -> float:
    name = (family_of(config) or FAMILIES["llama"]).dropout_rates[0]
    return getattr(config, name, None) or 0.0


def has_windows(config: PreTrainedConfig) -> bool:
    kinds = getattr(config, "attention_layers", None) or getattr(config, "layer_types", None)
    if kinds:
        return bool({"local", "sliding_attention"} & set(kinds))
    return bool(getattr(config, "sliding_window", None))
