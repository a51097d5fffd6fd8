"""The config of a run's model, as the flags describe it."""

import difflib
import logging

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)

from hfgpt2.errors import UserError
from hfgpt2.models.adapters import stored_vocabulary
from hfgpt2.models.config_files import architecture_name
from hfgpt2.models.end_tokens import end_id, follow_end_token
from hfgpt2.models.heads import Head, head_of, require_head, set_head
from hfgpt2.models.overrides import apply_overrides
from hfgpt2.models.sources import Source, quiet
from hfgpt2.settings.model import ModelSettings

log = logging.getLogger(__name__)

_SHAPE = (
    "vocab_size",
    "max_position_embeddings",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
)


def load_config(
    settings: ModelSettings, tokenizer: PreTrainedTokenizerBase, task: Head = Head.CAUSAL
) -> PreTrainedConfig:
    """The config as the model will have it, with the final vocabulary and positions."""
    stored = stored_config(settings)
    with quiet():
        config = apply_overrides(stored, settings.overrides) if settings.overrides else stored
    source = Source.named_by(settings, "config_name", "model_name_or_path", "model_type")
    require_head(config, task, source)
    set_head(config, task)
    if settings.from_scratch:
        _follow_tokenizer(settings, config, tokenizer)
        check_shape(config)
    else:
        _refuse_new_shape(stored, config)
        if task == Head.CAUSAL:
            follow_end_token(config, tokenizer, settings.overrides)
        if weights := Source.named_by(settings, "model_name_or_path"):
            config.vocab_size = max(config.vocab_size, stored_vocabulary(weights))
    if len(tokenizer) > config.vocab_size:
        log.info("The vocabulary grows from %d to %d tokens.", config.vocab_size, len(tokenizer))
        config.vocab_size = len(tokenizer)
    if wanted := settings.max_positions:
        present = getattr(config, "max_position_embeddings", None)
        if present is None:
            raise UserError(f"--max_positions: a {config.model_type} has no limit. Leave it out.")
        if wanted < present and not settings.from_scratch:
            log.info("--max_positions: the model keeps the %d positions that it has.", present)
        else:
            config.max_position_embeddings = wanted
    if config.model_type == "gpt2":
        config.n_ctx = config.n_positions
    config.dtype = torch.float32
    return config


def stored_config(settings: ModelSettings) -> PreTrainedConfig:
    source = Source.named_by(settings, "config_name", "model_name_or_path")
    kind = architecture_name(settings.model_type)
    if source is None:
        if kind not in CONFIG_MAPPING:
            close = difflib.get_close_matches(kind, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, n=1)
            raise UserError(
                f"--model_type {settings.model_type}: there is no such architecture. Try "
                f"{close[0] if close else 'gpt2'}; a pretrained model goes in --model_name_or_path."
            )
        return CONFIG_MAPPING[kind]()
    config = source.load(AutoConfig, "config")
    if kind and kind != config.model_type:
        raise UserError(
            f"--model_type {settings.model_type}: {source.name} is a {config.model_type} model. "
            "Leave --model_type out."
        )
    return config


def require_causal(config: PreTrainedConfig, source: Source | None) -> None:
    require_head(config, Head.CAUSAL, source)


def usable_positions(config: PreTrainedConfig) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    # These number their positions from after the padding id.
    is_shifted = config.model_type in ("roberta", "xlm-roberta", "camembert")
    return positions - config.pad_token_id - 1 if positions and is_shifted else positions


def _follow_tokenizer(
    settings: ModelSettings, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> None:
    """An architecture's default vocabulary and special ids describe some other tokenizer."""
    keys = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
    if head_of(config) != Head.CAUSAL:
        keys["pad_token_id"] = tokenizer.pad_token_id
    else:
        keys["eos_token_id"] = end_id(tokenizer)
    if settings.config_name is None:
        keys["vocab_size"] = len(tokenizer)
    for key, value in keys.items():
        if key not in settings.overrides and getattr(config, key, None) != value:
            log.info("The new model takes %s=%s from the tokenizer.", key, value)
            setattr(config, key, value)


def check_shape(config: PreTrainedConfig) -> None:
    flags = "--config_name or --config_overrides"
    for key in _SHAPE:
        if (value := getattr(config, key, 1)) is None or value < 1:
            name = config.attribute_map.get(key, key)
            raise UserError(f"{flags}: {name} is {value}. Give 1 or more.")
    is_known = config.model_type in ("gpt2", "gpt_neo", "bert", "megatron-bert")
    if is_known and config.hidden_size % config.num_attention_heads:
        heads = config.attribute_map.get("num_attention_heads", "num_attention_heads")
        raise UserError(
            f"{flags}: a width of {config.hidden_size} does not divide among "
            f"{config.num_attention_heads} heads. Set {heads} to a divisor of it."
        )
    groups = getattr(config, "num_key_value_heads", None)
    if isinstance(groups, int) and (groups < 1 or config.num_attention_heads % groups):
        raise UserError(
            f"{flags}: {config.num_attention_heads} heads cannot share {groups} keys. Set "
            "num_key_value_heads to a divisor of num_attention_heads."
        )


def _refuse_new_shape(stored: PreTrainedConfig, config: PreTrainedConfig) -> None:
    fixes = {"vocab_size": "Use --add_tokens", "max_position_embeddings": "Use --max_positions"}
    for key in _SHAPE:
        if getattr(stored, key, None) != getattr(config, key, None):
            raise UserError(
                f"--config_overrides: the pretrained weights need "
                f"{config.attribute_map.get(key, key)}={getattr(stored, key)}. "
                f"{fixes.get(key, 'Leave it out')}, or train from scratch with --model_type "
                f"{config.model_type} and no --model_name_or_path."
            )
