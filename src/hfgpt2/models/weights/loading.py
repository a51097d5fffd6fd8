"""Load or initialize a stock model's weights, a few at a time."""

import copy
import json
import logging
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.initialization import no_init_weights
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from hfgpt2.compat import model_init
from hfgpt2.compat.zero_shards import Sharder
from hfgpt2.errors import UserError
from hfgpt2.models.adapters import StoredAdapter
from hfgpt2.models.configs import load_config, require_causal, stored_config
from hfgpt2.models.families import family_of, name_in_files
from hfgpt2.models.heads import model_class
from hfgpt2.models.sources import Source, quiet
from hfgpt2.models.tokenizers import load_tokenizer
from hfgpt2.models.weights.files import Stored, held, list_tensors
from hfgpt2.models.weights.fitting import Places, by_model_names, fitted, is_old_mask
from hfgpt2.models.weights.positions import extend_positions
from hfgpt2.settings.model import ModelSettings
from hfgpt2.storage.shards import Named

__all__ = ["is_old_mask", "load_config", "load_model", "load_tokenizer", "require_causal"]

log = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def load_model(
    settings: ModelSettings,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    auto_class: Any = None,
) -> PreTrainedModel:
    """The model in float32, with its adapter merged if the settings name one; in shards where
    TrainingArguments has asked for ZeRO-3."""
    if settings.dtype in ("bfloat16", "float16"):
        log.info("--dtype %s sets the precision; the weights are kept in float32.", settings.dtype)
    model = empty_model(settings, config, auto_class)
    fill(model, weights_for(model, _starting_weights(settings, model, auto_class)))
    return model


def weight_stream(
    settings: ModelSettings,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    auto_class: Any = None,
    new_head: bool = True,
) -> Named:
    """Each weight of the model that `load_model` would give now, tied ones once, in any order.
    Without `new_head`, a head that is not stored is an error."""
    model = empty_model(settings, config, auto_class)
    return weights_for(model, _starting_weights(settings, model, auto_class, new_head))


def empty_model(
    settings: ModelSettings, config: PreTrainedConfig, auto_class: Any = None
) -> PreTrainedModel:
    """The model with its buffers and generation config, and its parameters on the meta device.
    Where the stored head must be untied, `config` is corrected to say so."""
    source, first = Source.named_by(settings, "model_name_or_path"), copy.deepcopy(config)
    positions = getattr(config, "max_position_embeddings", None)
    stored = positions and source and stored_config(settings).max_position_embeddings
    if must_extend := stored and stored != positions:
        first.max_position_embeddings = stored
    with init_empty_weights(include_buffers=False), no_init_weights():
        model = _construct(settings, first, auto_class)
    model.tie_weights()
    if positions and must_extend:
        extend_positions(model, positions)
    if source:
        _untie_distinct_head(model, config, source.base())
    if source and model.can_generate():
        has_own = source.file("generation_config.json")  # an adapter may stop at other tokens
        model.generation_config = _generation_config(source if has_own else source.base())
    return model.train(source is None)


def weights_for(empty: PreTrainedModel, stored: Stored) -> Named:
    """The stored weights, and fresh ones for the rest. It leaves the random state as it is."""
    read = ((name, tensor.read()) for name, tensor in stored.items())
    if not (new := dict(empty.named_parameters()).keys() - stored.keys()):
        return read
    return chain(model_init.fresh_weights(copy.deepcopy(empty), new, torch.get_rng_state()), read)


def fill(
    empty: PreTrainedModel, weights: Named, dtypes: Mapping[str, torch.dtype] | None = None
) -> None:
    """Put each weight in its place, sharding it at once under ZeRO-3."""
    slots = empty.state_dict(keep_vars=True)
    sharder = Sharder(empty) if is_deepspeed_zero3_enabled() else None
    for name, value in weights:
        if isinstance(slot := slots[name], torch.nn.Parameter):
            model_init.set_value(slot, value.to((dtypes or {}).get(name, value.dtype)))
            if sharder:
                sharder.shard(slot)
        else:
            slot.copy_(value)
        del value


def model_weights(source: Source, empty: PreTrainedModel, auto_class: Any = None) -> Stored:
    """What a source that is no adapter has for this model, in its stored shapes."""
    config = empty.config
    is_stock = not (
        empty.is_remote_code()
        or (not family_of(config) and get_model_conversion_mapping(empty, add_legacy=False))
        or any(
            getattr(config, key, None) for key in ("quantization_config", "transformers_weights")
        )
    )
    stored = list_tensors(source, *_WEIGHT_FILES) if is_stock else None
    if stored is None:
        stored = _read_by_transformers(source, empty, auto_class or model_class(config))
    return by_model_names(stored, empty, source)


def _starting_weights(
    settings: ModelSettings, empty: PreTrainedModel, auto_class: Any, new_head: bool = True
) -> Stored:
    source = Source.named_by(settings, "model_name_or_path")
    if source is None:
        return _made_by_own_code(settings, empty, auto_class) if empty.is_remote_code() else {}
    stored = model_weights(source.base(), empty, auto_class)
    if adapter := StoredAdapter.find(source):
        log.info("Merging the adapter %s into %s.", source.name, source.base().name)
        stored = adapter.merged_into(stored, empty)
    return fitted(stored, empty, stored_config(settings), source, new_head)


def _untie_distinct_head(empty: PreTrainedModel, config: PreTrainedConfig, source: Source) -> None:
    """As Transformers does where both are stored and differ. FLAN-T5 depends on it."""
    head: Any = empty.get_output_embeddings()
    if head is None or head.weight is not empty.get_input_embeddings().weight:
        return
    name = next(f"{name}.weight" for name, module in empty.named_modules() if module is head)
    stored, places = list_tensors(source, *_WEIGHT_FILES) or {}, Places(empty)
    name = name if name in stored else name_in_files(name, config)
    tied = [stored[key] for key in stored if key != name and places.of(key) == places.of(name)]
    if name not in stored or not tied or torch.equal(stored[name].read(), tied[0].read()):
        return
    head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    # To T5 the key means something else, and to BERT it would untie the head's bias too.
    if not config.is_encoder_decoder and getattr(head, "bias", None) is None:
        log.info("%s: its head differs from its embeddings, so they are not tied.", source)
        config.tie_word_embeddings = empty.config.tie_word_embeddings = False


def _construct(settings: ModelSettings, config: PreTrainedConfig, auto_class: Any) -> Any:
    auto_class, trust = auto_class or model_class(config), settings.trust_remote_code
    own_class = trust and getattr(config, "auto_map", {}).get(auto_class.__name__)
    source = Source.named_by(settings, "model_name_or_path", "config_name")
    try:
        with quiet(), model_init.unsharded(), torch.random.fork_rng(devices=[]):
            if own_class and source and not Path(source.name).is_file():
                return model_init.from_own_code(source.base().own_class(own_class), config)
            return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"--config_name or --config_overrides: no model can be built from it ({error!r}). "
            "Correct that value."
        ) from error


def _made_by_own_code(settings: ModelSettings, empty: PreTrainedModel, auto_class: Any) -> Stored:
    """Foreign code may set weights in its constructors, so they must really run."""
    _note_whole("This model has code of its own")
    whole = _construct(settings, copy.deepcopy(empty.config), auto_class)
    return held(dict(whole.named_parameters()))


def _read_by_transformers(source: Source, empty: PreTrainedModel, auto_class: Any) -> Stored:
    """For files in an old format, or whose tensors must be converted. It also explains best why
    a source has no weights."""
    config, stored = copy.deepcopy(empty.config), stored_config(source.settings)
    for key in ("vocab_size", "max_position_embeddings"):
        if getattr(stored, key, None) != getattr(config, key, None):
            setattr(config, key, getattr(stored, key))
    with model_init.unsharded(), torch.random.fork_rng(devices=[]):
        whole, report = source.load(
            auto_class,
            "weights",
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    _note_whole(f"{source}: its files cannot be read a weight at a time")
    made_up = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    unused = dict.fromkeys(report["unexpected_keys"], torch.empty(0))
    tensors = {k: v for k, v in whole.state_dict().items() if k not in made_up}
    return held(tensors | unused)


def _note_whole(reason: str) -> None:
    if is_deepspeed_zero3_enabled():
        log.warning("%s, so each rank holds all of it in host memory while it loads.", reason)


def _generation_config(source: Source) -> GenerationConfig:
    if path := source.file("generation_config.json"):
        with source.reading("generation config"), quiet():
            return GenerationConfig.from_dict(json.loads(path.read_bytes()))
    # Old models keep their generation settings in the model's config.
    path = source.file("config.json")
    with source.reading("config"), quiet():
        return GenerationConfig.from_model_config(json.loads(path.read_bytes()) if path else {})
