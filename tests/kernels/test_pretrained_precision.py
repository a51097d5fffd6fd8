"""Pretrained gpt2's loss in bf16 against fp32. Rounding errors average out over many tokens."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hfgpt2.models.fast.apply import apply_kernels, choose_kernels
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tiny

pytestmark = pytest.mark.pretrained


@torch.no_grad()
def mean_loss(model, rows, dtype):
    options = {"device": "cpu", "dtype": dtype, "fused_loss": True, "planned_tokens": None}
    apply_kernels(model, choose_kernels(model.config, KernelSettings(), **options))
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != model.dtype):
        return torch.stack([model(ids, labels=ids).loss for ids in rows.split(2)]).mean().item()


def test_bf16_arithmetic_is_within_three_thousandths(pretrained_gpt2):
    model = AutoModelForCausalLM.from_pretrained(pretrained_gpt2)
    tokens = AutoTokenizer.from_pretrained(pretrained_gpt2)(tiny.prose(12_000)).input_ids
    rows = torch.tensor(tokens[:2048]).view(8, 256)
    expected = mean_loss(model, rows, torch.float32)
    assert mean_loss(model, rows, torch.bfloat16) == pytest.approx(expected, abs=0.003)


@pytest.mark.slow
def test_so_are_bf16_weights_on_varied_text(pretrained_gpt2):
    """Rounding the embeddings shifts each token's logit a little, which narrow text adds up."""
    lines = tiny.shared_file("openwebtext-1000.jsonl").read_text().split("\n")[:100]
    tokenizer = AutoTokenizer.from_pretrained(pretrained_gpt2)
    documents = tokenizer([json.loads(line)["text"] for line in lines]).input_ids
    rows = torch.tensor([tokens[:256] for tokens in documents if len(tokens) >= 256][:40])
    model = AutoModelForCausalLM.from_pretrained(pretrained_gpt2)
    expected = mean_loss(model, rows, torch.float32)
    assert mean_loss(model.bfloat16(), rows, torch.bfloat16) == pytest.approx(expected, abs=0.003)
