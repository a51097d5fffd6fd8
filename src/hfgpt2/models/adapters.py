"""Write and read LoRA adapters in peft's format. peft itself is imported only when needed."""

import copy
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hfgpt2.compat.error_messages import os_errors
from hfgpt2.compat.peft_import import import_peft
from hfgpt2.errors import UserError
from hfgpt2.models.sources import Source, quiet
from hfgpt2.models.weights.files import Stored, StoredTensor, list_tensors
from hfgpt2.models.weights.fitting import Places, by_model_names
from hfgpt2.storage import atomic, shards
from hfgpt2.storage.replacing import move_in
from hfgpt2.storage.stored import ADAPTED_MODEL_CONFIG, ADAPTER_CONFIG, ADAPTER_STEM

LINEAR_LAYERS = (nn.Linear, Conv1D)
_PREFIX = "base_model.model."
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
_EMBEDDINGS = re.compile(r"\b(wte|embed_tokens|embed_in|word_embeddings|shared)\.(\w+\.)?weight")
# Options that merging follows, or that show in the stored weights, or that only training reads.
_UNDERSTOOD = """
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode
    r lora_alpha use_rslora lora_dropout fan_in_fan_out bias modules_to_save
    target_modules exclude_modules layers_to_transform layers_pattern""".split()  # noqa: SIM905


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def stored_name(parameter_name: str) -> str:
    """What peft's files call a parameter of a model with an adapter."""
    return _PREFIX + parameter_name.replace(".default.weight", ".weight")


def save_adapter(
    folder: Path,
    tensors: Iterable[tuple[str, torch.Tensor]],
    model: Any,
    tokenizer: Any,
    generation_config: GenerationConfig | None = None,
) -> list[str]:
    """Save the adapter in place of the folder's model, and return the names written. Give a
    `generation_config` if the base model's no longer serves."""
    with atomic.scratch_folder(folder / "model") as staged, quiet():
        named = ((stored_name(name), tensor) for name, tensor in tensors)
        shards.write_shards(staged, ADAPTER_STEM, named, sys.maxsize)  # peft reads one file
        options = copy.deepcopy(model.peft_config["default"])
        options.inference_mode = True
        options.target_modules = sorted(options.target_modules)
        options.save_pretrained(staged)
        if not hasattr(model.config, "auto_map"):  # That refers to code beside the base's config.
            model.config_as_loaded.to_json_file(staged / ADAPTED_MODEL_CONFIG)
        if generation_config:
            generation_config.to_json_file(staged / "generation_config.json")
        with os_errors(folder):
            tokenizer.save_pretrained(staged)
        atomic.sync_tree(staged)
        return move_in(staged, folder)


@dataclass(frozen=True)
class StoredAdapter:
    source: Source
    options: dict[str, Any]
    tensors: Stored

    @classmethod
    def find(cls, source: Source) -> "StoredAdapter | None":
        if (options := source.adapter_options) is None:
            return None
        if reason := _unusual(options):
            raise _not_plain(source, reason)
        tensors = list_tensors(source, f"{ADAPTER_STEM}.safetensors", f"{ADAPTER_STEM}.bin")
        if not tensors:
            raise UserError(f"{source}: it has no {ADAPTER_STEM}.safetensors. Copy it again.")
        return cls(source, options, {name.removeprefix(_PREFIX): t for name, t in tensors.items()})

    @property
    def scale(self) -> float:
        rank = self.options["r"]
        return self.options["lora_alpha"] / (
            math.sqrt(rank) if self.options.get("use_rslora") else rank
        )

    def factors(self, model: PreTrainedModel) -> dict[str, tuple[StoredTensor, StoredTensor]]:
        """The two matrices of each adapted layer, by the model's name for that layer."""
        places, pairs = Places(model), {}
        layers = {name.rpartition(".lora_")[0] for name in self.tensors if ".lora_" in name}
        for stored in sorted(layers):
            down, up = (self.tensors.get(stored + end) for end in (_DOWN, _UP))
            name = (places.of(f"{stored}.weight") or "").removesuffix(".weight")
            layer: Any = model.get_submodule(name)
            if not (down and up) or (name and not isinstance(layer, LINEAR_LAYERS)):
                raise _not_plain(self.source, f"it adapts {stored}")
            shape, rank = (up.shape[0], down.shape[-1]), self.options["r"]
            wanted = name and (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).shape
            if shape != wanted or (up.shape[-1], down.shape[0]) != (rank, rank):
                raise UserError(
                    f"{self.source}: its {stored} does not fit {self.source.base().name} at rank "
                    f"{rank}. Correct base_model_name_or_path or r in its {ADAPTER_CONFIG}."
                )
            pairs[name] = down, up
        return pairs

    def whole_weights(self, model: PreTrainedModel) -> Stored:
        """Those that take the place of the base model's, such as a head."""
        copied = tuple(f".{name}" for name in self.options.get("modules_to_save") or ())
        named = dict(model.named_parameters(remove_duplicate=False))
        uses = Counter(named.values())
        for name, parameter in named.items():
            # peft trains a copy of such a module, and leaves its twin as it was.
            if uses[parameter] > 1 and f".{name}".rpartition(".")[0].endswith(copied):
                raise _not_plain(self.source, f"it has its own copy of the tied {name}")
        whole = {
            name.replace(".base_layer.", "."): tensor
            for name, tensor in self.tensors.items()
            if ".lora_" not in name
        }
        return by_model_names(whole, model, self.source)

    def merged_into(self, base: Stored, model: PreTrainedModel) -> Stored:
        merged = base | self.whole_weights(model)
        for layer, (down, up) in self.factors(model).items():
            if weight := merged.get(name := f"{layer}.weight"):
                inputs_first = isinstance(model.get_submodule(layer), Conv1D)
                read = partial(_merged, weight, down, up, self.scale, inputs_first)
                merged[name] = StoredTensor(weight.shape, read)
        return merged


def stored_vocabulary(source: Source) -> int:
    """peft stores the whole embeddings if tokens were added, but no config that says so. This is
    0 where the source has none, or is no adapter."""
    if source.adapter_options is None:
        return 0
    tensors = list_tensors(source, f"{ADAPTER_STEM}.safetensors", f"{ADAPTER_STEM}.bin") or {}
    return max((t.shape[0] for name, t in tensors.items() if _EMBEDDINGS.search(name)), default=0)


def _merged(
    weight: StoredTensor, down: StoredTensor, up: StoredTensor, scale: float, inputs_first: bool
) -> torch.Tensor:
    update = (up.read() @ down.read()).mul_(scale)
    return weight.read() + (update.T if inputs_first else update)


def _unusual(options: dict[str, Any]) -> str | None:
    if options.get("peft_type") != "LORA":
        return f"its peft_type is {options.get('peft_type')}"
    if (task := options.get("task_type")) in ("TOKEN_CLS", "QUESTION_ANS"):
        return f"its head is for {task}"
    numbers = [options.get(key) for key in ("r", "lora_alpha")]
    if not all(number and isinstance(number, int | float) for number in numbers):
        return "it gives no r or no lora_alpha"
    usual = import_peft().LoraConfig().to_dict()
    for key, value in options.items():
        if value and key not in _UNDERSTOOD and value not in (usual.get(key), "gaussian"):
            return f"it sets {key}"
    return None


def _not_plain(source: Source, reason: str) -> UserError:
    return UserError(
        f"{source}: hfgpt2 reads plain LoRA adapters of linear layers, and {reason}. Save it as a "
        "model after peft's merge_and_unload(), and name that."
    )
