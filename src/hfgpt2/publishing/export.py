"""Turn stored weights into a plain model folder, one tensor at a time."""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hfgpt2.compat.zero_checkpoint import has_master_weights
from hfgpt2.errors import RunError, UserError
from hfgpt2.models.heads import Head, head_of, model_class, require_head
from hfgpt2.models.sources import Source, quiet
from hfgpt2.models.tokenizers import load_tokenizer
from hfgpt2.models.weights.fitting import Places, is_old_mask
from hfgpt2.models.weights.saving import CONFIG, save_model
from hfgpt2.publishing import card
from hfgpt2.settings.commands.export import ExportSettings
from hfgpt2.settings.model import ModelSettings, full_name
from hfgpt2.storage import atomic
from hfgpt2.storage.record import read_record
from hfgpt2.storage.stored import StoredModel
from hfgpt2.wording import counted

log = logging.getLogger(__name__)

_FIX = "Name the config that it was trained with in --config_name."

Weights = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Contents:
    """A model that is to be exported. Its weights are read as they are asked for, once."""

    origin: Source
    config: PreTrainedConfig
    generation_config: GenerationConfig | None
    tokenizer: PreTrainedTokenizerBase
    weights: Weights

    def skeleton(self) -> PreTrainedModel:
        return _empty_model(self.config, self.origin)

    def matched_weights(self) -> Weights:
        return _matched(self.weights, self.config, self.origin)


def export_model(stored: StoredModel, output: Path, settings: ExportSettings) -> None:
    folder, model = stored.folder, read_model(stored, settings)
    weights = model.weights
    if stored.zero_tag or settings.config_name:
        weights = model.matched_weights()
    # Quantized weights are packed into other shapes.
    elif not getattr(model.config, "quantization_config", None):
        weights = _of_right_shapes(weights, model.config, model.origin)
    try:
        save_model(
            output,
            finite(weights, folder),
            config=model.config,
            generation_config=model.generation_config,
            tokenizer=model.tokenizer,
            dtype=chosen_dtype(stored, settings),
        )
        if (folder / card.NAME).exists():  # It may have been edited.
            atomic.write_text(output / card.NAME, (folder / card.NAME).read_text(encoding="utf-8"))
        else:
            card.write_card(output, read_record(folder), head_of(model.config))
    except OSError as error:
        raise RunError(f"--output_dir {output}: cannot write ({error.strerror}).") from error


def read_model(stored: StoredModel, settings: ExportSettings) -> Contents:
    folder = stored.folder
    if not (settings.config_name or (folder / CONFIG).exists()):
        raise UserError(f"{folder}: it has no {CONFIG}. Name one with --config_name, such as gpt2.")
    origin = Source(
        "--config_name" if settings.config_name else "checkpoint",
        full_name(settings.config_name or str(folder)),
        ModelSettings(trust_remote_code=settings.trust_remote_code),
    )
    config = origin.load(AutoConfig, "config")
    _check_head(config, origin)
    tokenizer = load_tokenizer(_tokenizer_settings(folder, settings))
    if len(tokenizer) > config.vocab_size:
        raise UserError(
            f"--tokenizer_name: the tokenizer has {len(tokenizer)} tokens and the model only "
            f"{config.vocab_size}. Name the one that it was trained with."
        )
    if (
        not read_record(folder)
        and (folder / "trainer_state.json").exists()
        and not getattr(config, "use_cache", True)
    ):
        log.info("Trainer turned use_cache off; the exported config has it on again.")
        config.use_cache = True
    generation_config = None
    if (folder / "generation_config.json").exists():
        generation_config = Source("checkpoint", str(folder), origin.settings).load(
            GenerationConfig, "generation config"
        )
    return Contents(origin, config, generation_config, tokenizer, stored.weights())


def _check_head(config: PreTrainedConfig, origin: Source) -> None:
    require_head(config, task := head_of(config), origin)
    name = (config.architectures or ["ForMaskedLM"])[0]
    if task == Head.MASKED and not name.endswith(("ForMaskedLM", "ForPreTraining")):
        raise UserError(
            f"{origin}: a {name} is neither a language model nor a text classifier, which are "
            "what hfgpt2 exports. Save it with Transformers."
        )


def _tokenizer_settings(folder: Path, settings: ExportSettings) -> ModelSettings:
    trust = settings.trust_remote_code
    if settings.config_name and not any(folder.glob("tokenizer*")):
        return ModelSettings(
            config_name=settings.config_name,
            tokenizer_name=settings.tokenizer_name,
            trust_remote_code=trust,
        )
    return ModelSettings(
        str(folder), tokenizer_name=settings.tokenizer_name, trust_remote_code=trust
    )


def chosen_dtype(stored: StoredModel, settings: ExportSettings) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    # In 16 bits, much of an adapter's small update would round away.
    if stored.is_adapter or (stored.zero_tag and has_master_weights(stored.zero_tag)):
        return torch.float32
    # Causal masks in old files keep a type of their own, and have four dimensions.
    return next(
        (t.dtype for _, t in stored.weights() if t.dim() in (1, 2) and t.is_floating_point()),
        torch.float32,
    )


def finite(weights: Weights, folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        # In parts, since the test makes copies.
        if not all(part.isfinite().all() for part in tensor.flatten().split(1 << 20)):
            raise UserError(f"{folder}: {name} is not finite. Use a checkpoint from before that.")
        yield name, tensor


def _matched(
    weights: Weights, config: PreTrainedConfig, origin: Source
) -> Iterator[tuple[str, torch.Tensor]]:
    """Exactly the config's weights, tied ones once. Transformers would make up any others."""
    model = _empty_model(config, origin)
    slots = model.state_dict(keep_vars=True)
    places = Places(model)
    due = Counter(filter(None, map(places.of, slots)))  # a tied weight has several names
    tied: dict[str, torch.Tensor] = {}
    for stored_name, tensor in weights:
        name = places.of(stored_name.replace("_orig_mod.", ""))  # torch.compile's wrapper.
        if name is None:
            if is_old_mask(stored_name) or stored_name.endswith("inv_freq"):  # computed now
                continue
            raise UserError(
                f"{origin}: the config has no place for the weight {stored_name}. {_FIX}"
            )
        _require_shape(name, tensor, slots[name].shape, origin)
        if name in tied:
            if not torch.equal(tied[name], tensor):
                raise UserError(
                    f"{origin}: the config ties {name} to a weight that is stored with other "
                    "values. Set tie_word_embeddings to false in the config."
                )
            continue
        if due.pop(name, 0) > 1:
            tied[name] = tensor
        yield name, tensor
    if due:
        missing = counted(len(due), "weight is", "weights are")
        raise UserError(f"{origin}: {missing} missing, such as {min(due)}. {_FIX}")


def _of_right_shapes(
    weights: Weights, config: PreTrainedConfig, origin: Source
) -> Iterator[tuple[str, torch.Tensor]]:
    """A model folder's weights as they are, those that the config has no place for included."""
    model = _empty_model(config, origin)
    slots, places = model.state_dict(), Places(model)
    for stored_name, tensor in weights:
        if name := places.of(stored_name):
            _require_shape(name, tensor, slots[name].shape, origin)
        yield stored_name, tensor


def _empty_model(config: PreTrainedConfig, origin: Source) -> PreTrainedModel:
    with torch.device("meta"), quiet():
        return model_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=origin.settings.trust_remote_code
        )


def _require_shape(name: str, tensor: torch.Tensor, shape: torch.Size, origin: Source) -> None:
    if tensor.shape != shape:
        fix = (
            _FIX if tensor.numel() else "ZeRO-3 had sharded it when it was saved: use another copy."
        )
        raise UserError(
            f"{origin}: {name} is {list(tensor.shape)}, but the config makes it "
            f"{list(shape)}. {fix}"
        )
