import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)

from hfgpt2.planning.shape import shape_of
from hfgpt2.settings.shipped import shipped
from tests.support import families

CLASSES = {
    "clm": AutoModelForCausalLM,
    "mlm": AutoModelForMaskedLM,
    "classification": AutoModelForSequenceClassification,
}


def real_count(config, task):
    with torch.device("meta"):
        return CLASSES[task].from_config(config).num_parameters()


@pytest.mark.parametrize(
    ("name", "task", "millions"),
    [
        ("gpt2", "clm", 124),
        ("gpt2", "classification", 124),
        ("gpt2-medium", "clm", 355),
        ("gpt2-large", "clm", 774),
        ("gpt2-xl", "clm", 1558),
        ("protgpt2", "clm", 774),
        ("gpt-neo-2.7b", "clm", 2651),
        ("smollm2-135m", "clm", 135),
        ("qwen3-0.6b", "clm", 596),
        ("megatron-gpt2-8.3b", "clm", 8314),
        ("megatron-bert-3.9b", "mlm", 3863),
        ("megatron-bert-3.9b", "classification", 3862),
    ],
)
def test_shipped_shapes_count_as_the_real_models_do(name, task, millions):
    config = AutoConfig.from_pretrained(shipped("config_name")[name])
    real = real_count(config, task)
    assert real / 1e6 == pytest.approx(millions, abs=1)
    assert shape_of(config).parameters(task) == pytest.approx(
        real, rel=0 if task == "clm" else 2e-5
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in families.LISTED),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("neox", {"attention_bias": False}),
    ],
)
def test_every_family_counts_as_its_real_model_does(name, changes):
    model = families.build(name, **changes)
    shape = shape_of(model.config)
    assert shape.is_known
    assert shape.parameters("clm") == model.num_parameters()


@pytest.mark.parametrize("kind", ["mistral", "opt"])
def test_other_models_are_counted_roughly(kind):
    config = AutoConfig.for_model(kind)
    shape = shape_of(config)
    assert not shape.is_known
    assert shape.parameters("clm") == pytest.approx(real_count(config, "clm"), rel=0.03)


def test_a_config_without_sizes_has_no_shape():
    assert shape_of(PreTrainedConfig()) is None
