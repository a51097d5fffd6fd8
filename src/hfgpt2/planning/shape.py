"""The sizes of a model's tensors, from its config alone."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hfgpt2.models.heads import Head

Size = tuple[int, ...]

_KNOWN = ("gpt2", "gpt_neo", "bert", "megatron-bert")
_GATED_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")
_MLP = ("mlp.c_fc", "mlp.c_proj")
# In the order of `block_matrices`.
_LAYER_NAMES = {
    "gpt2": ("attn.c_attn", "attn.c_proj", *_MLP),
    "gpt_neo": (*(f"attn.attention.{name}_proj" for name in ("q", "k", "v", "out")), *_MLP),
}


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
        width, keys = self.width, self.key_width or self.width
        if self.kind == "gpt2":
            return [(width, 3 * width), (width, width)]
        return [(width, width), (width, keys), (width, keys), (width, width)]

    @cached_property
    def block_matrices(self) -> list[Size]:
        """Each as inputs by outputs."""
        mlp = [(self.width, self.inner)] * self.wide_matrices + [(self.inner, self.width)]
        return self.attention_matrices + mlp * self.experts

    def matrices_named(self, suffixes: tuple[str, ...]) -> list[Size]:
        """All of them, where the names are not known."""
        named = zip(_LAYER_NAMES.get(self.kind, ()), self.block_matrices, strict=False)
        endings = tuple(f".{suffix}" for suffix in suffixes)
        return [size for name, size in named if f".{name}".endswith(endings)] or self.block_matrices

    @cached_property
    def block_tensors(self) -> list[Size]:
        biases = [size[1:] for size in self.block_matrices][3 if self.kind == "gpt_neo" else 0 :]
        return self.block_matrices + biases + [(self.width,)] * 4

    def input_tensors(self) -> list[Size]:
        """Besides the token embedding."""
        if not self.is_known:
            return []
        positions: Size = self.positions or 0, self.width
        return [positions, (2, self.width)] if self.is_encoder else [positions]

    def output_tensors(self, task: str) -> list[Size]:
        """Besides the matrix of the vocabulary, and a classifier's few rows."""
        vector, square = (self.width,), (self.width, self.width)
        tensors: list[Size] = [vector] * 2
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

    width, layers = number("hidden_size", "d_model"), number("num_hidden_layers", "num_layers")
    if not (width and layers and number("vocab_size")):
        return None
    heads = number("num_attention_heads") or 1
    activation = getattr(text, "activation_function", None) or getattr(text, "hidden_act", "")
    inner = number("moe_intermediate_size", "n_inner", "intermediate_size", "ffn_dim")
    is_known = config.model_type in _KNOWN
    return Shape(
        kind=config.model_type,
        layers=layers,
        width=width,
        heads=heads,
        inner=inner or 4 * width,
        vocabulary=text.vocab_size,
        positions=number("max_position_embeddings"),
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        spelled_out_gelu=activation in ("gelu_new", "gelu_fast"),
        attention_dropout=bool(
            number("attn_pdrop", "attention_dropout", "attention_probs_dropout_prob")
        ),
        residual_dropout=bool(number("resid_pdrop", "resid_dropout", "hidden_dropout_prob")),
        wide_matrices=2 if activation in _GATED_ACTIVATIONS and not is_known else 1,
        experts=number("num_local_experts", "num_experts", "n_routed_experts") or 1,
        key_width=width * (number("num_key_value_heads") or heads) // heads,
    )
