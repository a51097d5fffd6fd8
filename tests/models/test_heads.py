"""A model goes from one task to another with its body intact."""

import pytest
import torch
from transformers import BertConfig, GPT2Config, T5Config

from hfgpt2.errors import UserError
from hfgpt2.models import heads
from hfgpt2.models.configs import load_config
from hfgpt2.models.tokenizers import load_tokenizer
from hfgpt2.models.weights.loading import load_model
from hfgpt2.settings.model import ModelSettings
from tests.support import tasks


@pytest.mark.parametrize(
    ("stored", "task", "becomes"),
    [
        ("BertForMaskedLM", "classification", "BertForSequenceClassification"),
        ("MegatronBertForPreTraining", "mlm", "MegatronBertForMaskedLM"),
        ("BertForSequenceClassification", "mlm", "BertForMaskedLM"),
        ("BertForSequenceClassification", "classification", "BertForSequenceClassification"),
        ("GPT2LMHeadModel", "classification", "GPT2ForSequenceClassification"),
        ("GPT2ForSequenceClassification", "clm", "GPT2LMHeadModel"),
    ],
)
def test_the_body_is_kept_under_a_new_head(tmp_path, stored, task, becomes):
    settings = ModelSettings(str(tasks.saved(tmp_path, stored)))
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer, task)
    if task == "classification":
        heads.set_labels(config, list("abcde"))
    model = load_model(settings, config, tokenizer)
    assert type(model).__name__ == becomes
    before, after = (each.base_model.state_dict() for each in (tasks.model(stored), model))
    assert all(torch.equal(before[name], after[name]) for name in before if "pooler" not in name)
    logits = model(torch.tensor([[5, 6]])).logits
    assert logits.shape[-1] == (5 if task == "classification" else len(tokenizer))
    assert 0 < logits.std() < 1


@pytest.mark.parametrize(
    ("config", "task", "message"),
    [
        (BertConfig(), "clm", "not a causal language model.*--task mlm"),
        (GPT2Config(), "mlm", "not a masked language model"),
        (T5Config(), "classification", "not a model that classifies"),
    ],
)
def test_an_architecture_that_cannot_do_the_task_is_refused(config, task, message):
    with pytest.raises(UserError, match=message):
        heads.require_head(config, task, "model")


def test_only_a_classifier_that_picks_one_label_has_labels():
    classifier = {"architectures": ["BertForSequenceClassification"]}
    assert heads.labels_of(BertConfig(**classifier)) == ["0", "1"]
    assert not heads.labels_of(BertConfig())
    assert not heads.labels_of(BertConfig(**classifier, num_labels=1))
    assert not heads.labels_of(BertConfig(**classifier, problem_type="multi_label_classification"))
