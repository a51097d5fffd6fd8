"""Describe a model with only some of another's layers, each of which computes what it did."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedConfig

from hfgpt2.errors import UserError
from hfgpt2.models.sources import Source, quiet

# Lists in a config that may happen to be as long as the model is deep.
_NOT_BY_LAYER = re.compile(r"architectures|attention_types|.*token.*")


def layer_count(config: PreTrainedConfig, source: Source) -> int:
    count = getattr(config, "num_hidden_layers", None)
    if not isinstance(count, int) or config.is_encoder_decoder:
        raise no_plain_list(config, source)
    return count


def no_plain_list(config: PreTrainedConfig, source: Source) -> UserError:
    return UserError(
        f"{source}: this {config.model_type} model is not one plain list of layers. "
        "Name one that is, such as GPT-2, GPT-Neo, Llama or BERT."
    )


@dataclass(frozen=True)
class FewerLayers:
    config: PreTrainedConfig
    kept: list[int]
    list_name: str  # within the base model, such as h or encoder.layer

    @classmethod
    def of(cls, config: PreTrainedConfig, kept: list[int], source: Source) -> "FewerLayers":
        count = layer_count(config, source)
        lists = {
            name: module
            for name, module in _empty_model(config, source).named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == count
            if not re.search(r"\.\d+\.", name)  # not one inside a layer
        }
        if len(lists) != 1:
            raise no_plain_list(config, source)
        ((name, old_layers),) = lists.items()
        small = _config_with(config, kept)
        new_layers: Any = _empty_model(small, source).get_submodule(name)
        for new, old in enumerate(kept):
            trait = _changed_trait(old_layers[old], new_layers[new], old - new, small)
            if trait:
                raise UserError(
                    f"{source}: a {config.model_type} layer depends on its place: layer {old} "
                    f"would have another {trait} as layer {new}. Keep the first layers, as in "
                    f"--keep_layers 0-{len(kept) - 1}."
                )
        return cls(small, kept, name)

    def layer_of(self, name: str) -> int | None:
        """The layer that a stored weight belongs to, if any."""
        match = self._find(name)
        return int(match[1]) if match else None

    def moved(self, name: str, tensor: Tensor) -> tuple[str, Tensor]:
        """A weight outside the layers, or in a kept one, as the smaller model has it."""
        if not (match := self._find(name)):
            return name, tensor
        old = int(match[1])
        new, rest = self.kept.index(old), name[match.end(1) :]
        if _divides_by_place(self.config) and re.match(r"\.(attn\.c|crossattention\.q)_attn", rest):
            # Scores are divided by the layer's number, so the queries make up for a new number.
            tensor = tensor.clone()
            tensor[..., : self.config.hidden_size] *= (new + 1) / (old + 1)
        return f"{name[: match.start(1)]}{new}{rest}", tensor

    def _find(self, name: str) -> re.Match[str] | None:
        """Names are stored with the base model's prefix, or without."""
        return re.match(rf"(?:\w+\.)?{re.escape(self.list_name)}\.(\d+)\.", name)


def _config_with(config: PreTrainedConfig, kept: list[int]) -> PreTrainedConfig:
    small = copy.deepcopy(config)
    for key, value in vars(config).items():
        is_by_layer = isinstance(value, list | tuple) and len(value) == config.num_hidden_layers
        if is_by_layer and not _NOT_BY_LAYER.fullmatch(key):
            setattr(small, key, [value[layer] for layer in kept])
    small.num_hidden_layers = len(kept)
    if config.model_type == "gpt_neo":
        small.attention_types = [[small.attention_layers, 1]]  # loading expands the list from it
    return small


def _empty_model(config: PreTrainedConfig, source: Source) -> nn.Module:
    is_custom = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    with torch.device("meta"), quiet():
        model = (AutoModelForCausalLM if is_custom else AutoModel).from_config(
            copy.deepcopy(config), trust_remote_code=source.settings.trust_remote_code
        )
    return model.base_model


def _divides_by_place(config: PreTrainedConfig) -> bool:
    return config.model_type == "gpt2" and config.scale_attn_by_inverse_layer_idx


def _changed_trait(
    old: nn.Module, new: nn.Module, moved_by: int, config: PreTrainedConfig
) -> str | None:
    """The first thing but its own number that the architecture builds otherwise in a new place."""
    before, after = _traits(old), _traits(new)
    for name in sorted(before.keys() | after.keys()):
        one, other = before.get(name), after.get(name)
        is_number = type(one) is type(other) is int and one - other == moved_by
        is_made_up_for = _divides_by_place(config) and name.endswith(".scaling")
        if one != other and not is_number and not is_made_up_for:
            return name.strip(".")
    return None


def _traits(layer: nn.Module) -> dict[str, Any]:
    return {name: weight.shape for name, weight in layer.named_parameters()} | {
        f"{name}.{key}": value
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str)
    }
