"""Load a stock tokenizer, config and float32 model, as the flags describe them."""

import copy
import difflib
import logging
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from hfgpt2.compat import model_init
from hfgpt2.errors import UserError
from hfgpt2.models.overrides import apply_overrides
from hfgpt2.models.positions import extend_positions
from hfgpt2.models.sources import Source, quiet
from hfgpt2.settings.model import GPT2, ModelSettings

log = logging.getLogger(__name__)

_SHAPE = (
    "vocab_size",
    "max_position_embeddings",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
)


def load_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    source = Source.named_by(settings, "tokenizer_name", "model_name_or_path")
    tokenizer = _tokenizer_in(source or Source.named_by(settings, "config_name"))
    if tokenizer is None and source is None:
        log.info("No tokenizer is named, so this run uses GPT-2's (see --tokenizer_name).")
        source = Source("--tokenizer_name", GPT2, ModelSettings(cache_dir=settings.cache_dir))
        tokenizer = _tokenizer_in(source)
    if tokenizer is None:
        raise UserError(f"{source}: it has no tokenizer. Name one with --tokenizer_name.")
    if not settings.use_fast_tokenizer:
        log.info("--use_fast_tokenizer false has no effect: the slow tokenizers are gone.")
    if settings.add_tokens:
        before = len(tokenizer)
        # Adding a token again would strip it of its flags, such as being special.
        present = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in settings.add_tokens if token not in present])
        log.info(
            "--add_tokens: %d of %d are new.", len(tokenizer) - before, len(settings.add_tokens)
        )
    if settings.max_positions:
        tokenizer.model_max_length = max(tokenizer.model_max_length, settings.max_positions)
    return tokenizer


def _tokenizer_in(source: Source | None) -> PreTrainedTokenizerBase | None:
    if source is None:
        return None
    # AutoTokenizer would swallow a failure to read the config, which is the better message.
    options = (
        {} if source.flag == "--tokenizer_name" else {"config": source.load(AutoConfig, "config")}
    )
    path = Path(source.name)
    is_bare = not any(any(path.glob(name)) for name in ("tokenizer*", "vocab.*", "*.model"))
    if is_bare and (path.is_dir() or (path.is_file() and source.flag == "--config_name")):
        return None
    tokenizer = source.load(AutoTokenizer, "tokenizer", **options)
    # Given only a config, Transformers makes a tokenizer that turns any text into nothing.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) else None


def load_config(settings: ModelSettings, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    """The config as the model will have it, with the final vocabulary and positions."""
    stored = _stored_config(settings)
    with quiet():
        config = apply_overrides(stored, settings.overrides) if settings.overrides else stored
    require_causal(
        config, Source.named_by(settings, "config_name", "model_name_or_path", "model_type")
    )
    if settings.from_scratch:
        _follow_tokenizer(settings, config, tokenizer)
        _check_shape(config)
    else:
        _refuse_new_shape(stored, config)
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


def _stored_config(settings: ModelSettings) -> PreTrainedConfig:
    source = Source.named_by(settings, "config_name", "model_name_or_path")
    kind = (settings.model_type or "").lower()
    spellings = [kind, kind.replace("-", "_"), kind.replace("-", "")]
    kind = next((name for name in spellings if name in CONFIG_MAPPING), kind)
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
    kind = config.model_type
    has_head = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in getattr(
        config, "auto_map", {}
    )
    # BERT and its kin load as causal models, and then see the tokens that they are to predict.
    sees_ahead = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if not has_head or sees_ahead or config.is_encoder_decoder:
        raise UserError(f"{source}: {kind} is not a causal language model. Use one such as gpt2.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{source}: quantized weights cannot be trained. Use the original model.")


def _follow_tokenizer(
    settings: ModelSettings, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> None:
    """An architecture's default vocabulary and special ids describe some other tokenizer."""
    keys = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id")}
    if settings.config_name is None:
        keys["vocab_size"] = len(tokenizer)
    for key, value in keys.items():
        if key not in settings.overrides and getattr(config, key, None) != value:
            log.info("The new model takes %s=%s from the tokenizer.", key, value)
            setattr(config, key, value)


def _check_shape(config: PreTrainedConfig) -> None:
    flags = "--config_name or --config_overrides"
    for key in _SHAPE:
        if (value := getattr(config, key, 1)) is None or value < 1:
            name = config.attribute_map.get(key, key)
            raise UserError(f"{flags}: {name} is {value}. Give 1 or more.")
    if config.model_type in ("gpt2", "gpt_neo") and config.hidden_size % config.num_attention_heads:
        raise UserError(
            f"{flags}: a width of {config.hidden_size} does not divide among "
            f"{config.num_attention_heads} heads. Set {config.attribute_map['num_attention_heads']}"
            " to a divisor of it."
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


def load_model(
    settings: ModelSettings, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    """The model in float32; in float32 shards where TrainingArguments has asked for ZeRO-3."""
    if settings.dtype in ("bfloat16", "float16"):
        log.info("--dtype %s sets the precision; the weights are kept in float32.", settings.dtype)
    source = Source.named_by(settings, "model_name_or_path")
    with quiet(), model_init.float32_shards():
        if source is None:
            return _from_scratch(settings, copy.deepcopy(config))
        # Loading draws numbers on some paths only, which would move the run's dropout.
        with torch.random.fork_rng(devices=[]):
            return _from_pretrained(source, config)


def _from_scratch(settings: ModelSettings, config: PreTrainedConfig) -> PreTrainedModel:
    # Foreign code may set weights in its constructors.
    skip_init = nullcontext() if settings.trust_remote_code else no_init_weights()
    try:
        with torch.random.fork_rng(devices=[]), skip_init:
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=settings.trust_remote_code
            )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"--config_name or --config_overrides: no model can be built from it ({error!r}). "
            "Correct that value."
        ) from error
    model.tie_weights()
    model_init.initialize(model)
    return model


def _from_pretrained(source: Source, final: PreTrainedConfig) -> PreTrainedModel:
    config, stored = copy.deepcopy(final), _stored_config(source.settings)
    config.vocab_size = stored.vocab_size
    positions = getattr(final, "max_position_embeddings", None)
    if must_extend := positions != getattr(stored, "max_position_embeddings", None):
        config.max_position_embeddings = stored.max_position_embeddings
    model, report = source.load(
        AutoModelForCausalLM,
        "weights",
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    absent = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if absent:
        raise UserError(
            f"{source}: {len(absent)} of the model's weights, such as {absent[0]}, are missing or "
            "have another shape, and would start random. Use the config they were saved with."
        )
    if unused := sorted(key for key in report["unexpected_keys"] if not is_old_mask(key)):
        log.warning("%s: %d stored weights, such as %s, go unused.", source, len(unused), unused[0])
    if final.vocab_size > stored.vocab_size:
        # GPT-2's logits sit near -100, so a random row, with a logit near 0, would take all the
        # probability. The mean row gets the mean logit.
        model.resize_token_embeddings(final.vocab_size, mean_resizing=True)
    if must_extend:
        extend_positions(model, final.max_position_embeddings)
    model_init.shard_new_parameters(model)
    return model


def is_old_mask(name: str) -> bool:
    """Old checkpoints store their causal masks among the weights."""
    return name.endswith(("masked_bias", ".attn.bias", ".attention.bias"))
