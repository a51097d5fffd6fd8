"""Which models llama.cpp computes as Transformers does, and how it wants them described."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from hfgpt2.errors import UserError
from hfgpt2.models.families import FAMILIES, has_windows, head_size, key_value_heads
from hfgpt2.models.heads import Head, head_of

_ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
SERVE_AS_IT_IS = "Leave out --output_format gguf, and serve the folder with `transformers serve`."
USE_CONVERTER = "Leave out --output_format gguf, and try llama.cpp's converter on the folder."

# Options that llama.cpp does not read, each with the values that mean what it computes.
_Fixed = dict[str, tuple[object, ...]]
_SILU: _Fixed = {"hidden_act": ("silu", "swish")}
_FIXED: dict[str, _Fixed] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": _SILU,
    "qwen2": _SILU,
    "qwen3": _SILU | {"attention_bias": (False,)},
}
_FIXED_YARN: _Fixed = {
    "attention_factor": (None,),
    "mscale_all_dim": (None, 0),
    "beta_fast": (32, None),
    "beta_slow": (1, None),
    "truncate": (True,),
}


@dataclass(frozen=True)
class Slot:
    """A weight's place in the file."""

    name: str
    shape: tuple[int, ...]
    is_matrix: bool = False  # Only these take the chosen type. llama.cpp wants the rest in float32.
    is_transposed: bool = False
    rotated_heads: int = 0
    needs_floats: bool = False

    def arranged(self, weight: torch.Tensor) -> torch.Tensor:
        if self.rotated_heads:
            # Transformers rotates a head's two halves against each other, and llama.cpp's Llama
            # rotates neighbours.
            halves = weight.unflatten(0, (self.rotated_heads, 2, -1))
            return halves.transpose(1, 2).reshape(self.shape)
        return weight.T if self.is_transposed else weight


def check_config(config: PreTrainedConfig, folder: Path) -> None:
    if config.model_type not in _ARCHITECTURES:
        titles = ", ".join(FAMILIES[name].title for name in _ARCHITECTURES)
        raise UserError(
            f"{folder}: this is a {config.model_type} model, and GGUF is written only for "
            f"{titles}. {USE_CONVERTER}"
        )
    if head_of(config) != Head.CAUSAL:
        raise UserError(
            f"{folder}: this is a classifier, and GGUF is written only for models that generate "
            "text. Leave out --output_format gguf."
        )
    if differences := list(_differences(config)):
        raise UserError(
            f"{folder}: llama.cpp would give other results for this model, because "
            f"{'; and '.join(differences)}. {SERVE_AS_IT_IS}"
        )


def _differences(config: PreTrainedConfig) -> Iterator[str]:
    kind = config.model_type
    yield from _unequal(config.to_dict(), _FIXED[kind] | {"is_causal": (True,)})
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        yield "auto_map names code of the model's own, which llama.cpp cannot run"
    if kind == "gpt2":
        return
    if has_windows(config) and (config.sliding_window or 0) < config.max_position_embeddings:
        yield f"sliding_window is {config.sliding_window}, where llama.cpp attends to every token"
    if kind == "qwen2":
        usual = config.hidden_size / config.num_attention_heads
        if head_size(config) != usual:
            yield f"head_dim is {head_size(config)}, where llama.cpp's Qwen2 needs {usual:g}"
    rope = config.rope_parameters
    # Only its Llama takes a table of frequencies.
    rope_types = ("default", "linear", "yarn", *(["llama3"] if kind == "llama" else []))
    yield from _unequal(rope, {"rope_type": rope_types, "partial_rotary_factor": (1.0, None)})
    if rope["rope_type"] == "yarn":
        yield from _unequal(rope, _FIXED_YARN)
        if _rope_factor(config) < 1:
            yield "the YaRN factor is below 1, where llama.cpp scales attention in another way"


def _unequal(options: dict[str, object], fixed: _Fixed) -> Iterator[str]:
    for name, allowed in fixed.items():
        if name in options and options[name] not in allowed:
            yield f"{name} is {options[name]!r}, where llama.cpp assumes {allowed[0]!r}"


def _rope_factor(config: PreTrainedConfig) -> float:
    rope = config.rope_parameters
    if rope["factor"] is None:
        return config.max_position_embeddings / rope["original_max_position_embeddings"]
    return float(rope["factor"])


def describe(config: PreTrainedConfig) -> gguf.GGUFWriter:
    """A writer that holds the model's sizes, and has no file yet."""
    # It gets no general.name: llama.cpp tokenizes differently if that contains "phi3", say.
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return writer
    writer.add_vocab_size(config.vocab_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(key_value_heads(config))
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(head_size(config))
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(_rope_factor(config))
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    return writer


def slots_of(model: PreTrainedModel) -> dict[str, Slot]:
    """By the model's names. A tied head has none, since llama.cpp then uses the embeddings."""
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    rotated = {}
    if config.model_type == "llama":
        rotated[gguf.MODEL_TENSOR.ATTN_Q] = config.num_attention_heads
        rotated[gguf.MODEL_TENSOR.ATTN_K] = key_value_heads(config)
    # In Q8_0, GPT-2's head alone raises its perplexity by 6%.
    float_head = model.get_output_embeddings() if config.model_type == "gpt2" else None
    slots = {}
    for name, weight in model.named_parameters():
        found = names.get_type_and_name(name, try_suffixes=(".weight", ".bias"))
        assert found, name
        role, stored_name = found
        is_transposed = weight.dim() == 2 and isinstance(
            model.get_submodule(name.rpartition(".")[0]), Conv1D
        )
        slots[name] = Slot(
            stored_name,
            tuple(weight.T.shape if is_transposed else weight.shape),
            is_matrix=weight.dim() == 2 and role != gguf.MODEL_TENSOR.POS_EMBD,
            is_transposed=is_transposed,
            rotated_heads=rotated.get(role, 0),
            needs_floats=float_head is not None and weight is float_head.weight,
        )
    return slots


def computed_tables(config: PreTrainedConfig) -> dict[Slot, torch.Tensor]:
    """What llama.cpp reads from the file, and Transformers computes from the config."""
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    name = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ROPE_FREQS]
    return {Slot(f"{name}.weight", (len(scaled),)): plain / scaled}
