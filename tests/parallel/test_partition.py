import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import BloomConfig, GPT2Config

from hfgpt2.errors import UserError
from hfgpt2.models.stages import stage_costs, stage_layers


def test_the_head_counts():
    assert stage_layers(GPT2Config(), 2, 1024) == [8, 4]


@given(st.integers(3, 9), st.integers(2, 4), st.integers(100, 60_000))
def test_no_split_has_a_faster_slowest_stage(blocks, stages, vocabulary):
    config = GPT2Config(n_layer=blocks, vocab_size=vocabulary, bos_token_id=0, eos_token_id=0)
    layers = stage_layers(config, stages, 512)
    splits = itertools.product(range(blocks + 1), repeat=stages)
    possible = [list(split) for split in splits if sum(split) == blocks and all(split[:-1])]
    assert layers in possible
    slowest = [max(stage_costs(config, split, 512)) for split in possible]
    assert max(stage_costs(config, layers, 512)) == min(slowest)


@pytest.mark.parametrize(
    ("config", "message"), [(GPT2Config(n_layer=2), "at most 3"), (BloomConfig(), "zero3")]
)
def test_refusals(config, message):
    with pytest.raises(UserError, match=message):
        stage_layers(config, 4, 512)
