import pytest
import torch

from hfgpt2.inference.generation import generate_text
from tests.support import tiny, zero_ranks


def generate(model, prompt="The value", **options):
    options = {"max_new_tokens": 8, "seed": 0} | options
    return generate_text(model, tiny.tokenizer(), prompt, **options)


def favouring(token, **overrides):
    model = tiny.gpt2(**overrides)
    with torch.no_grad():
        model.transformer.ln_f.bias += 1
        model.transformer.wte.weight[token] += 1
    return model


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.gpt_neo])
def test_greedy_text_is_that_of_a_loop_without_a_cache(make, tokenizer):
    model = make(initializer_range=0.5).eval()
    ids = tokenizer("The value")["input_ids"]
    for _ in range(8):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    result = generate(model, temperature=0)
    assert (result.text, result.new_tokens) == (tokenizer.decode(ids[-8:]), 8)
    assert 0 < result.first_token_seconds < result.seconds


def test_the_seed_alone_decides_and_nothing_is_disturbed():
    model = tiny.gpt2(dropout=0.5)
    model.transformer.h[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    text = generate(model).text
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert text == generate(model.eval()).text != generate(model, seed=1).text


@pytest.mark.parametrize(
    ("positions", "prompt", "expected"),
    [(64, "", 40), (64, "word " * 200, 32), (16, "a", 15), (2, "a b c", 1)],
)
def test_any_prompt_fits_any_model(positions, prompt, expected):
    model = tiny.gpt2(n_positions=positions)
    assert generate(model, prompt, max_new_tokens=40, stop_at_end=False).new_tokens == expected


def test_the_end_of_text_stops_it_unless_told_otherwise():
    result = generate(favouring(0))
    assert (result.text, result.new_tokens) == ("", 1)
    assert generate(favouring(0), stop_at_end=False).new_tokens == 8


def test_ids_beyond_the_tokenizer_are_never_drawn():
    assert len(generate(favouring(310, vocab_size=320), stop_at_end=False).text) >= 4


def test_zero3_ranks_give_the_unsharded_text():
    folder = zero_ranks.results()
    expected = zero_ranks.sample(zero_ranks.load(folder, "grown")).text
    assert torch.load(folder / "sample.pt") == expected != ""
