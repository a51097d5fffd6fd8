"""The sizes of a model's tensors, from its config alone."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

from hfgpt2.models.families import FAMILIES, Block, Family
from hfgpt2.models.heads import Head

Size = tuple[int, ...]

_KNOWN = (*FAMILIES, "bert", "megatron-bert")
_GATED_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")
# BERT's, and a guess at any other model's.
_PLAIN_BLOCK = Block(attention=("",) * 4, mlp=(), norm="layer")


@dataclass(frozen=True)
class Shape:
    kind: str
    layers: int
    width: int
    heads: int
    inner: int
    vocabulary: int
    positions: int | None
    tied: bool
    spelled_out_gelu: bool  # as separate operations, each of which keeps a tensor
    attention_dropout: bool
    residual_dropout: bool
    wide_matrices: int = 1  # from width to inner: two in a gated MLP
    experts: int = 1
    key_width: int | None = None  # where heads share their keys
    query_width: int | None = None  # where the heads together are not as wide as the model
    attention_bias: bool | None = None  # None, as the family has it
    mlp_bias: bool | None = None
    parallel_residual: bool = False  # the attention and the MLP read the same input
    caps_logits: bool = False

    @property
    def family(self) -> Family | None:
        return FAMILIES.get(self.kind)

    @property
    def block(self) -> Block:
        return self.family.block if self.family else _PLAIN_BLOCK

    @property
    def has_own_blocks(self) -> bool:
        return bool(self.family and self.family.has_own_blocks)

    @property
    def is_rotary(self) -> bool:
        return bool(self.family and not self.family.positions)

    @property
    def is_joint(self) -> bool:
        """Whether one layer makes the queries, keys and values."""
        return len(self.block.attention) == 2

    @property
    def queries(self) -> int:
        """The width of all heads together."""
        return self.query_width or self.width

    @property
    def keys(self) -> int:
        return self.key_width or self.queries

    @property
    def is_known(self) -> bool:
        """Any other model is counted as if it were a plain Transformer of its sizes."""
        return self.kind in _KNOWN

    @property
    def is_encoder(self) -> bool:
        return "bert" in self.kind

    @property
    def embedding(self) -> Size:
        return self.vocabulary, self.width

    @property
    def attention_matrices(self) -> list[Size]:
        parts = [self.queries, self.keys, self.keys]
        outputs = [sum(parts)] if self.is_joint else parts
        return [*((self.width, each) for each in outputs), (self.queries, self.width)]

    @cached_property
    def block_matrices(self) -> list[Size]:
        """Each as inputs by outputs."""
        mlp = [(self.width, self.inner)] * self.wide_matrices + [(self.inner, self.width)]
        return self.attention_matrices + mlp * self.experts

    def matrices_named(self, suffixes: tuple[str, ...]) -> list[Size]:
        """All of them, where the names are not known."""
        named = zip((*self.block.attention, *self.block.mlp), self.block_matrices, strict=False)
        endings = tuple(f".{suffix}" for suffix in suffixes)
        return [size for name, size in named if f".{name}".endswith(endings)] or self.block_matrices

    @cached_property
    def block_tensors(self) -> list[Size]:
        block = self.block
        norms = self._norm_tensors(self.width) * (2 + 2 * block.norms_outputs)
        norms += self._norm_tensors(self.queries // self.heads) * 2 * block.norms_heads
        return self.block_matrices + self._biases() + norms

    def _norm_tensors(self, width: int) -> list[Size]:
        return [(width,)] * (2 if self.block.norm == "layer" else 1)

    def _biases(self) -> list[Size]:
        if not self.family:
            return [size[1:] for size in self.block_matrices]
        block = self.block
        parts = (block.attention, self.attention_bias), (block.mlp, self.mlp_bias)
        is_biased = [
            block.biased and re.search(block.biased, name) if configured is None else configured
            for names, configured in parts
            for name in names
        ]
        return [size[1:] for size in compress(self.block_matrices, is_biased)]

    def input_tensors(self) -> list[Size]:
        """Besides the token embedding."""
        if not self.is_known or self.is_rotary:
            return []
        positions: Size = self.positions or 0, self.width
        return [positions, (2, self.width)] if self.is_encoder else [positions]

    def output_tensors(self, task: str) -> list[Size]:
        """Besides the matrix of the vocabulary, and a classifier's few rows."""
        vector, square = (self.width,), (self.width, self.width)
        tensors = self._norm_tensors(self.width)
        if task == Head.MASKED:
            return [*tensors, square, vector, vector, vector, (self.vocabulary,)]
        return [*tensors, square, vector] if self.is_encoder else tensors

    def parameters(self, task: str) -> int:
        embeddings = 1 if self.tied or task == Head.CLASSIFIER else 2
        once = [*[self.embedding] * embeddings, *self.input_tensors(), *self.output_tensors(task)]
        return count(once) + self.layers * count(self.block_tensors)


def count(tensors: list[Size]) -> int:
    return sum(map(math.prod, tensors))


def shape_of(config: Any) -> Shape | None:
    """None if the config does not even give a width, a depth and a vocabulary."""
    text = config.get_text_config()

    def number(*names: str) -> Any:
        values = (getattr(text, name, None) for name in names)
        return next((v for v in values if isinstance(v, int | float) and v > 0), None)

    def declared(name: str) -> bool | None:
        """Published configs also carry keys that their architecture never reads."""
        return bool(getattr(text, name)) if hasattr(type(text), name) else None

    width, layers = number("hidden_size", "d_model"), number("num_hidden_layers", "num_layers")
    if not (width and layers and number("vocab_size")):
        return None
    heads = number("num_attention_heads") or 1
    activation = getattr(text, "activation_function", None) or getattr(text, "hidden_act", "")
    inner_names = ["moe_intermediate_size", "n_inner", "intermediate_size", "ffn_dim"]
    if family := FAMILIES.get(config.model_type):
        inner_names = list(filter(declared, inner_names))
        is_gated = len(family.block.mlp) == 3
    else:
        is_gated = activation in _GATED_ACTIVATIONS and config.model_type not in _KNOWN
    head_size = number("head_dim") or width / heads
    key_heads = number("num_key_value_heads") or heads
    if (has_one := declared("multi_query")) is not None:
        key_heads = 1 if has_one else heads
    return Shape(
        kind=config.model_type,
        layers=layers,
        width=width,
        heads=heads,
        inner=number(*inner_names) or 4 * width,
        vocabulary=text.vocab_size,
        positions=number("max_position_embeddings"),
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        spelled_out_gelu=activation in ("gelu_new", "gelu_fast"),
        attention_dropout=bool(
            number("attn_pdrop", "attention_dropout", "attention_probs_dropout_prob")
        ),
        residual_dropout=bool(
            number("resid_pdrop", "resid_dropout", "hidden_dropout_prob", "hidden_dropout")
        ),
        wide_matrices=1 + is_gated,
        experts=number("num_local_experts", "num_experts", "n_routed_experts") or 1,
        key_width=round(key_heads * head_size),
        query_width=round(heads * head_size),
        attention_bias=declared("attention_bias"),
        mlp_bias=declared("mlp_bias"),
        parallel_residual=bool(declared("use_parallel_residual")),
        caps_logits=bool(declared("final_logit_softcapping")),
    )
