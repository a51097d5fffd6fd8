"""Freeze a model and put peft's LoRA layers into it, in place: its class stays the stock one."""

import copy
import logging
import math
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from hfgpt2.compat.model_init import blocks
from hfgpt2.compat.peft_import import import_peft
from hfgpt2.errors import UserError
from hfgpt2.models.adapters import LINEAR_LAYERS, StoredAdapter
from hfgpt2.models.configs import stored_config
from hfgpt2.models.heads import model_class
from hfgpt2.models.sources import Source, quiet
from hfgpt2.models.weights.fitting import fitted
from hfgpt2.models.weights.loading import empty_model, fill, model_weights, weights_for
from hfgpt2.settings.lora import LoraSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.sources.suggestions import suggestion

log = logging.getLogger(__name__)


def check_lora(settings: ModelSettings, lora: LoraSettings, output_dir: Path) -> None:
    """Refuse, before anything long, an adapter that would be saved without a base to load it on."""
    if not lora.lora_rank:
        return
    check_adaptable(settings, lora, stored_config(settings))
    source = Source.named_by(settings, "model_name_or_path")
    assert source
    base, folder = Path(source.base().name).resolve(), output_dir.resolve()
    if base == folder or (base.parent == folder and base.name.startswith("checkpoint-")):
        raise UserError(
            f"--output_dir {output_dir}: the adapter would replace the base model that it needs. "
            "Choose another folder."
        )


def check_adaptable(settings: ModelSettings, lora: LoraSettings, config: PreTrainedConfig) -> None:
    """What can be said from the config alone."""
    if settings.from_scratch:
        raise UserError(
            "--lora_rank adapts a pretrained model, and this one starts from random weights that "
            "would not be saved. Name one with --model_name_or_path, or leave the flag out."
        )
    if type(config) in MODEL_MAPPING:
        with quiet(), torch.device("meta"):
            model = AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False)
        _adapted_layers(model, lora)


def load_with_adapter(
    settings: ModelSettings,
    lora: LoraSettings,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    checkpoint: Path | None = None,
) -> PreTrainedModel:
    """The model, with a new adapter, the checkpoint's, or the one that the settings name.

    The blocks' frozen matrices are held in `dtype`, to which every product would round them.
    """
    source = Source.named_by(settings, "model_name_or_path")
    assert source is not None
    model = empty_model(settings, config)
    layers = _adapted_layers(model, lora)
    start = StoredAdapter.find(
        Source("the checkpoint", str(checkpoint), settings) if checkpoint else source
    )
    factors = _factors_to_go_on_from(start, model, layers, lora) if start else {}

    base = model_weights(source.base(), model)
    stored = base | (start.whole_weights(model) if start else {})
    stored = fitted(stored, model, stored_config(settings), source)
    heads = _task_heads(model)
    # What the base model cannot supply again must be saved, and so it is trained.
    whole = [
        name
        for name, _ in model.named_parameters()
        if name.partition(".")[0] in heads
        or name not in stored
        or stored[name] is not base.get(name)
    ]
    if clash := [name for name in whole if name.rpartition(".")[0] in layers]:
        raise UserError(
            f"{source}: it trains {clash[0]} as well as an adapter for that layer. Merge it with "
            "`hfgpt2 export`, and train from the result."
        )
    if whole:
        log.info("Trained whole, and saved with the adapter: %s.", ", ".join(whole))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in whole
    narrow = {f"{name}.weight" for name in _linear_layers(model)}.difference(whole)
    fill(model, weights_for(model, stored), dict.fromkeys(narrow, dtype))

    _inject(model, lora, layers, source.base(), heads)
    for name in whole:
        model.get_parameter(name).requires_grad = True
    for name in layers:
        layer: Any = model.get_submodule(name)
        # Autocast takes the input as it is, and a float32 copy would be kept for the backward pass.
        layer.cast_input_dtype_enabled = False
        for index, matrices in enumerate((layer.lora_A, layer.lora_B)):
            weight = matrices["default"].weight
            value = factors[name][index].read() if factors else weight.data
            weight.data = value.to(weight.device, torch.float32)
    # Trainer changes the model's own.
    model.config_as_loaded = copy.deepcopy(config)
    return model


def _linear_layers(model: PreTrainedModel) -> dict[str, str]:
    """Those of the blocks: each one's name within its block, by its full name."""
    inner = {
        layer: name
        for block in blocks(model)
        for name, layer in block.named_modules()
        if type(layer) in LINEAR_LAYERS
    }
    return {name: inner[layer] for name, layer in model.named_modules() if layer in inner}


def _adapted_layers(model: PreTrainedModel, lora: LoraSettings) -> dict[str, str]:
    layers, width = _linear_layers(model), model.config.hidden_size
    if not layers:
        raise UserError(
            f"--lora_rank: a {model.config.model_type} has no blocks of linear layers to adapt. "
            "Leave the flag out."
        )
    if lora.lora_rank > width:
        raise UserError(
            f"--lora_rank {lora.lora_rank}: the model is only {width} wide. Give less, such as 8."
        )
    known = sorted(set(layers.values()))
    chosen = set() if lora.targets else set(known)
    for target in lora.targets:
        if not (matches := [name for name in known if f".{name}".lower().endswith(f".{target}")]):
            hint = suggestion(target, {name.rpartition(".")[2] for name in known})
            raise UserError(
                f"--lora_target_modules {target}: the blocks have no such layer.{hint} "
                f"They have {', '.join(known)}."
            )
        chosen.update(matches)
    # By the end of their names, as peft will choose them.
    ends = tuple(f".{name}" for name in chosen)
    return {name: inner for name, inner in layers.items() if name.endswith(ends)}


def _factors_to_go_on_from(
    start: StoredAdapter, model: PreTrainedModel, layers: dict[str, str], lora: LoraSettings
) -> dict[str, Any]:
    factors, rank = start.factors(model), start.options["r"]
    is_scaled_alike = math.isclose(start.scale, lora.alpha / lora.lora_rank)
    if factors.keys() == layers.keys() and rank == lora.lora_rank and is_scaled_alike:
        log.info("The adapter starts from %s.", start.source.name)
        return factors
    inner = _linear_layers(model)
    targets = " ".join(sorted({inner.get(name, name) for name in factors}))
    raise UserError(
        f"{start.source}: to train this adapter on, give --lora_rank {rank} --lora_alpha "
        f"{start.scale * rank:.12g} --lora_target_modules {targets}. For a new one on top of it, "
        "merge it with `hfgpt2 export` and name the result."
    )


def _task_heads(model: PreTrainedModel) -> list[str]:
    """A classifier's. peft expects it in the adapter, even where the base model has one."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return []
    return [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]


def _inject(
    model: PreTrainedModel,
    lora: LoraSettings,
    layers: dict[str, str],
    base: Source,
    heads: list[str],
) -> None:
    peft = import_peft()
    is_causal = model_class(model.config) is AutoModelForCausalLM
    revision = base.settings.model_revision
    options = peft.LoraConfig(
        r=lora.lora_rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.lora_dropout,
        target_modules=sorted(set(layers.values())),
        fan_in_fan_out=isinstance(model.get_submodule(next(iter(layers))), Conv1D),
        revision=None if revision == "main" else revision,
    )
    peft.inject_adapter_in_model(options, model)
    # For those who load it. Here peft would train a copy of the head, under another name.
    options = model.peft_config["default"]
    options.task_type = "SEQ_CLS" if heads else "CAUSAL_LM" if is_causal else None
    options.modules_to_save = heads or None
    options.base_model_name_or_path = base.name
