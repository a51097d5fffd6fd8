"""Masked models and classifiers give the stock figures with their layers on our kernels."""

import copy
from dataclasses import replace

import pytest
import torch

from hfgpt2.errors import RunError
from hfgpt2.kernels.matmul import can_run
from hfgpt2.models.fast import check as kernel_check
from hfgpt2.models.fast.apply import apply_kernels, choose_kernels
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tasks

NAMES = ["BertForMaskedLM", "MegatronBertForMaskedLM", "GPT2ForSequenceClassification"]
ON_CPU = {"device": "cpu", "dtype": torch.float32}


def choice_for(model, **settings):
    model.config.architectures = [type(model).__name__]
    asked = KernelSettings(**settings)
    return choose_kernels(model.config, asked, fused_loss=True, planned_tokens=None, **ON_CPU)


def outcome(model):
    ids = torch.randint(5, 99, (3, 11), generator=torch.Generator().manual_seed(0))
    ids[1, 6:] = 0
    labels = ids if hasattr(model, "cls") else torch.tensor([0, 2, 1])
    torch.manual_seed(0)
    output = model(ids, attention_mask=(ids != 0).long(), labels=labels, use_cache=False)
    return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))


@pytest.mark.parametrize("library", ["torch", "native", "onednn"])
@pytest.mark.parametrize("name", [*NAMES, "BertForSequenceClassification"])
def test_outputs_and_gradients_are_stock(name, library, caplog):
    if not can_run(library, torch.float32):
        pytest.skip(f"{library} does not run here")
    stock = tasks.model(name, pad_token_id=0, initializer_range=0.2)
    fast = copy.deepcopy(stock)
    apply_kernels(fast, replace(choice_for(fast), matmul=library))
    assert not caplog.records
    changed = {type(layer).__name__ for layer in fast.modules() if "forward" in vars(layer)}
    assert "Dropout" in changed and ("Linear" in changed) == (library != "torch")
    torch.testing.assert_close(outcome(fast), outcome(stock), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_dropout_is_on_in_training_only_and_survives_checkpointing(name):
    plain, saving = (tasks.model(name, dropout=0.3, pad_token_id=0) for _ in range(2))
    without = outcome(plain.eval())
    apply_kernels(plain, choice_for(plain))
    apply_kernels(saving, choice_for(saving, checkpointing="full"))
    torch.testing.assert_close(outcome(plain), without)
    torch.testing.assert_close(outcome(saving), outcome(plain.train()))
    assert not torch.allclose(outcome(plain)[0], without[0], atol=1e-3)


def test_a_faulty_matmul_library_stops_the_run(monkeypatch):
    model = tasks.model(NAMES[0])
    choice = replace(choice_for(model), matmul="widened")
    kernel_check.check_against_stock(model.config, choice, **ON_CPU)
    monkeypatch.setattr(kernel_check, "product", lambda left, right, _: left @ right * 1.1)
    with pytest.raises(RunError, match="--fused_kernels false"):
        kernel_check.check_against_stock(model.config, choice, **ON_CPU)
