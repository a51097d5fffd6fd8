from types import SimpleNamespace

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hfgpt2.errors import UserError
from hfgpt2.inference.sampling import Sampler
from hfgpt2.settings.commands.generation import SamplingSettings

DRAWS, VOCABULARY = 2000, 40


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1, 0), (0.5, 6, 1, 0), (2.0, 0, 0.6, 0), (1.3, 12, 0.9, 0.3), (1.0, 99, 1, 0.1)],
)
def test_tokens_are_drawn_with_transformers_probabilities(temperature, top_k, top_p, min_p):
    logits = 2 * torch.randn(1, VOCABULARY, generator=torch.manual_seed(0)) - 100
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or VOCABULARY)]
    warpers += [TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]
    expected = LogitsProcessorList(warpers)(None, logits).softmax(1)[0]

    # Evenly spread draws give each token its share, to within one of them.
    random = SimpleNamespace(random=iter(n / DRAWS for n in range(DRAWS)).__next__)
    rows = [SimpleNamespace(ids=[], random=random)] * DRAWS
    settings = SamplingSettings(top_k=top_k, top_p=top_p, min_p=min_p)
    sampler = Sampler(settings, temperature, known=VOCABULARY, vocabulary=VOCABULARY)
    tokens = torch.tensor(sampler.choose(rows, logits.repeat(DRAWS, 1)))
    shares = tokens.bincount(minlength=VOCABULARY) / DRAWS
    torch.testing.assert_close(shares, expected, atol=1.1 / DRAWS, rtol=0)
    assert (expected[tokens] > 0).all()


@pytest.mark.parametrize(
    "values",
    [
        {"max_new_tokens": 0},
        {"temperature": -1},
        {"top_p": 0},
        {"top_p": 90},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"min_new_tokens": 200},
        {"stop_strings": ("",)},
        {"temperature": 0.7, "do_sample": False},
    ],
)
def test_values_without_a_meaning_are_refused(values):
    with pytest.raises(UserError, match=f"--{next(iter(values))}"):
        SamplingSettings(**values)


@pytest.mark.parametrize(
    ("values", "has_encoder", "expected"),
    [
        ({}, False, 0.8),
        ({}, True, 0),
        ({"top_p": 0.9}, True, 0.8),
        ({"do_sample": False}, False, 0),
    ],
)
def test_the_default_temperature(values, has_encoder, expected):
    assert SamplingSettings(**values).temperature_for(is_encoder_decoder=has_encoder) == expected
