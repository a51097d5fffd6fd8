import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hfgpt2.inference.native_engine import decoder_of
from hfgpt2.kernels.native import library as native
from hfgpt2.kernels.native.decoding import library
from hfgpt2.kernels.native.decoding.decoder import TOKENS_AT_ONCE, Reading
from hfgpt2.kernels.native.decoding.packing import Format
from tests.support import generating, tiny

MODELS = {
    "gpt2": generating.gpt2,
    "odd sizes": lambda: generating.gpt2(n_embd=21, n_head=3, n_inner=203),
    "wide heads": lambda: generating.gpt2(n_embd=80, n_head=1, vocab_size=700),
    "scaled by layer": lambda: generating.gpt2(scale_attn_by_inverse_layer_idx=True),
    "untied": lambda: generating.gpt2(tie_word_embeddings=False, scale_attn_weights=False),
    "gpt_neo": generating.gpt_neo,
}


@pytest.fixture(autouse=True, scope="module")
def compiler():
    generating.need_decoder()


@pytest.fixture(params=["this processor", "AVX2"])
def vectors(request, monkeypatch):
    if request.param == "AVX2":
        code = library.build(native._VECTOR_FLAGS["AVX2"])
        monkeypatch.setattr(library, "load", lambda: code)


def some_ids(count, seed=0):
    return torch.randint(tiny.VOCAB, (count,), generator=torch.manual_seed(seed)).tolist()


def states(decoder, ids):
    cache = decoder.new_cache(len(ids))
    cache.memory.fill_(float("nan"))  # It comes with whatever was there.
    return decoder.read([Reading(cache, ids, len(ids))])


@torch.no_grad()
def stock_logits(model, ids):
    return model.float()(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("form", [Format.FP32, Format.BF16])
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_the_stock_models(name, form, vectors):
    model, ids = MODELS[name]().to(form.dtype), some_ids(64)
    decoder = decoder_of(model, form)
    actual = decoder.logits(states(decoder, ids))
    torch.testing.assert_close(actual, stock_logits(model, ids), atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_int8_logits_are_near(name, vectors):
    model, ids = MODELS[name](), some_ids(64)
    decoder, expected = decoder_of(model, Format.INT8), stock_logits(model, ids)
    error = (decoder.logits(states(decoder, ids)) - expected).norm() / expected.norm()
    assert 1e-4 < error < 0.03


@pytest.mark.parametrize("name", MODELS)
def test_int8_logits_are_the_stock_models_on_rounded_weights(name, vectors):
    model, ids = MODELS[name](), some_ids(64)
    decoder = decoder_of(model, Format.INT8)
    hidden, head = states(decoder, ids), model.lm_head.weight.detach().clone()
    generating.round_to_int8(model, decoder._outliers()).requires_grad_(False)
    expected = model.transformer(torch.tensor([ids])).last_hidden_state[0]
    assert (hidden - expected).norm() / expected.norm() < 5e-4

    logits, estimates = decoder.logits(hidden), model.lm_head(hidden)
    order = estimates.argsort(descending=True)
    best, rest = order[:, :60], order[:, 68:]  # Between them, a near tie may go either way.
    exact = (hidden @ head.T).gather(1, best)
    torch.testing.assert_close(logits.gather(1, best), exact, atol=2e-5, rtol=0)
    torch.testing.assert_close(logits.gather(1, rest), estimates.gather(1, rest), atol=1e-3, rtol=0)


@torch.no_grad()
def test_int8_keeps_the_predictions_of_a_model_with_outliers(vectors):
    """As in GPT-2, a few weights dwarf their neighbours, and so do a few of the head's inputs."""
    model, ids = generating.gpt2(n_inner=512), some_ids(64)
    for block in model.transformer.h:
        block.mlp.c_proj.weight[[3, 70]] *= 40
        block.mlp.c_fc.weight[:, [3, 70]] /= 40
    model.transformer.ln_f.bias[[5, 20]] = 30
    model.transformer.wte.weight[:, [5, 20]] *= 0.05
    decoder = decoder_of(model, Format.INT8)
    actual = decoder.logits(states(decoder, ids)).log_softmax(1)
    expected = stock_logits(model, ids).log_softmax(1)
    assert (expected.exp() * (expected - actual)).sum(1).mean() < 1e-3


def test_int8_sums_do_not_overflow():
    """Thousands of equal inputs, all at the top of their range, meet equal weights."""
    model, ids = generating.gpt2(n_inner=4096, n_layer=1), some_ids(4)
    mlp = model.transformer.h[0].mlp
    with torch.no_grad():
        mlp.c_fc.weight.zero_(), mlp.c_fc.bias.fill_(3)
        mlp.c_proj.weight.copy_(torch.linspace(-1, 1, 32) * 511 / 512)  # units round up to bf16
    decoder = decoder_of(model, Format.INT8)
    actual = decoder.logits(states(decoder, ids))
    torch.testing.assert_close(actual, stock_logits(model, ids), atol=0.05, rtol=0)


@pytest.mark.parametrize("form", Format)
def test_no_bit_depends_on_the_batch_the_steps_or_the_threads(form, vectors):
    decoder = decoder_of(generating.gpt_neo(max_position_embeddings=256), form)
    rows = [some_ids(size, size) for size in (TOKENS_AT_ONCE + 9, *range(2, 12))]
    alone = [decoder.logits(states(decoder, row)) for row in rows]
    caches = [decoder.new_cache(len(row)) for row in rows]
    threads = torch.get_num_threads()
    torch.set_num_threads(threads % 2 + 1)
    try:
        first = decoder.read([Reading(c, row[:-1]) for c, row in zip(caches, rows, strict=True)])
        last = decoder.read([Reading(c, row[-1:]) for c, row in zip(caches, rows, strict=True)])
    finally:
        torch.set_num_threads(threads)
    for index, together in (-2, first), (-1, last):
        assert torch.equal(decoder.logits(together), torch.stack([own[index] for own in alone]))


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 60), st.sampled_from([0, 1e-3, 0.02, 1]))
def test_the_screen_never_loses_one_of_the_best(seed, keep, spread):
    """The head's rows come in clusters, within which 8 bits cannot tell them apart."""
    model = generating.gpt2(tie_word_embeddings=False, n_layer=1)
    torch.manual_seed(seed)
    with torch.no_grad():
        centres = torch.randn(7, 32).repeat(43, 1)
        model.lm_head.weight.copy_(3 + centres + spread * torch.randn_like(centres))
    decoder = decoder_of(model, Format.FP32)
    hidden = torch.randn(9, 32) * torch.randn(32).mul(2).exp()
    whole, screened = decoder.logits(hidden), decoder.logits(hidden, keep)
    needed, kept = whole >= whole.topk(keep).values[:, -1:], screened.isfinite()
    assert kept[needed].all() and not kept.all()
    assert torch.equal(screened[kept], whole[kept])


def test_a_full_cache_is_refused():
    decoder = decoder_of(generating.gpt2(), Format.FP32)
    with pytest.raises(ValueError, match="do not fit"):
        decoder.read([Reading(decoder.new_cache(2), [1, 2, 3])])
