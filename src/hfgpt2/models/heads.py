"""Which head a config stands for, and the stock class that has it. Tasks may share a head."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)
from transformers.models.auto import modeling_auto

from hfgpt2.errors import UserError


class Head(StrEnum):
    """Each is named after the plainest task that trains it."""

    CAUSAL = "clm"
    MASKED = "mlm"
    CLASSIFIER = "classification"


class _Stock(NamedTuple):
    auto_class: Any
    class_names: dict[str, str]
    description: str
    modules: set[str]  # that this head adds to BERT, GPT-2 and their kin


_STOCK = {
    Head.CAUSAL: _Stock(
        AutoModelForCausalLM,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "a causal language model. Use one such as gpt2",
        set(),
    ),
    Head.MASKED: _Stock(
        AutoModelForMaskedLM,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        "a masked language model. Use one such as bert-base-uncased",
        {"cls", "lm_head", "vocab_transform", "vocab_layer_norm", "vocab_projector"},
    ),
    Head.CLASSIFIER: _Stock(
        AutoModelForSequenceClassification,
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        "a model that classifies texts. Use one such as bert-base-uncased or gpt2",
        {"classifier", "pre_classifier", "score", "pooler"},
    ),
}


def head_of(config: PreTrainedConfig) -> Head:
    if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return Head.CLASSIFIER
    return Head.MASKED if _sees_ahead(config) else Head.CAUSAL


def _sees_ahead(config: PreTrainedConfig) -> bool:
    """BERT and its kin load as causal models too, and then see the tokens they are to predict."""
    return config.model_type in _STOCK[Head.MASKED].class_names and not getattr(
        config, "is_decoder", False
    )


def model_class(config: PreTrainedConfig) -> Any:
    return _STOCK[head_of(config)].auto_class


def class_name(config: PreTrainedConfig, task: Head) -> str | None:
    """Of the stock class, or of the model's own."""
    if custom := getattr(config, "auto_map", {}).get(_STOCK[task].auto_class.__name__):
        return custom.rpartition(".")[2]
    return _STOCK[task].class_names.get(config.model_type)


def require_head(config: PreTrainedConfig, task: Head, source: object) -> None:
    looks_right = task == Head.CLASSIFIER or _sees_ahead(config) == (task == Head.MASKED)
    if not (class_name(config, task) and looks_right) or config.is_encoder_decoder:
        is_bert = task == Head.CAUSAL and _sees_ahead(config) and not config.is_encoder_decoder
        other = "; this one trains with --task mlm or --task classification" if is_bert else ""
        raise UserError(f"{source}: {config.model_type} is not {_STOCK[task].description}{other}.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{source}: quantized weights cannot be trained. Use the original model.")


def set_head(config: PreTrainedConfig, task: Head) -> None:
    name = class_name(config, task)
    config.architectures = [name] if name else None
    if task != Head.CLASSIFIER:
        vars(config).pop("text_pairs", None)


def labels_of(config: PreTrainedConfig) -> list[str]:
    """A classifier's labels, numbers where it has no names. Any other model has none."""
    picks_one = config.problem_type in (None, "single_label_classification")
    if head_of(config) != Head.CLASSIFIER or not picks_one or config.num_labels < 2:
        return []
    names = [str(name) for _, name in sorted(dict(config.id2label or {}).items())]
    return [str(at) if name == f"LABEL_{at}" else name for at, name in enumerate(names)]


def set_labels(config: PreTrainedConfig, labels: Sequence[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: at for at, label in enumerate(labels)}
    config.problem_type = "single_label_classification"


def is_new_head(name: str, config: PreTrainedConfig) -> bool:
    """Whether this weight may be absent from the starting model, and start random."""
    return not _STOCK[head_of(config)].modules.isdisjoint(name.split("."))
