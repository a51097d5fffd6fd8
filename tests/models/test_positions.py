import json

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from hfgpt2.errors import UserError
from hfgpt2.models.weights.positions import KEPT_ROWS, extend_positions, stretch
from tests.support import tiny


def test_first_rows_stay_and_the_rest_are_spread_evenly():
    rows = torch.arange(64.0)[:, None] * torch.tensor([1.0, -2.0])
    stretched = stretch(rows, 200)
    assert torch.equal(stretched[:KEPT_ROWS], rows[:KEPT_ROWS])
    expected = torch.linspace(KEPT_ROWS, 63, 200 - KEPT_ROWS)[:, None] * torch.tensor([1.0, -2.0])
    torch.testing.assert_close(stretched[KEPT_ROWS:], expected)


@pytest.mark.parametrize("count", [1, 2, KEPT_ROWS])
def test_a_very_short_table_stretches_too(count):
    rows = torch.randn(count, 4, dtype=torch.bfloat16)
    stretched = stretch(rows, 40)
    assert stretched.shape == (40, 4) and stretched.dtype == torch.bfloat16
    assert torch.equal(stretched[[0, -1]], rows[[0, -1]])


@pytest.mark.parametrize("build", [tiny.gpt2, tiny.gpt_neo])
def test_the_extended_model_equals_its_stock_reload(build, tmp_path):
    """The reload builds GPT-Neo's global and local masks afresh, so it checks ours."""
    model = build().eval()
    ids = torch.randint(tiny.VOCAB, (1, 150))
    opening = model(ids[:, :KEPT_ROWS]).logits

    extend_positions(model, 150)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)

    assert reloaded.config.max_position_embeddings == 150
    torch.testing.assert_close(model(ids).logits, reloaded(ids).logits)
    torch.testing.assert_close(model(ids).logits[:, :KEPT_ROWS], opening)
    model(ids, labels=ids).loss.backward()
    assert model.transformer.wpe.weight.grad[148].any()


def test_n_ctx_follows(tmp_path):
    model = tiny.gpt2(n_ctx=64)
    extend_positions(model, 128)
    model.config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["n_positions"], saved["n_ctx"]) == (128, 128)


def test_the_same_count_changes_nothing():
    model = tiny.gpt2()
    weight = model.transformer.wpe.weight
    extend_positions(model, 64)
    assert model.transformer.wpe.weight is weight


def test_fewer_positions_are_refused():
    with pytest.raises(UserError, match="already has 64 positions"):
        extend_positions(tiny.gpt2(), 32)


def test_other_models_are_refused():
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **shape))
    with pytest.raises(UserError, match="this model is llama"):
        extend_positions(model, 4096)
