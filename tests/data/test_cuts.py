"""A long text's pieces are a stream's stored positions, so the quick way must cut where the slow
way does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.read.documents import _find_cut
from hfgpt2.data.store.encoder import Encoder
from tests.support import tiny

PARTS = [*"ae'1 .\n_|é\u0301\u00a0", "'ll", "  ", "the", "tion", "Mr. X", "<a>", tiny.END]


@pytest.fixture(scope="module")
def encoders():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["Mr. X", "<a>"])
    slow, quick = Encoder(tokenizer), Encoder(tokenizer)
    quick.expect(2**30)
    return slow, quick


def test_only_a_known_pattern_is_trusted(encoders):
    slow, quick = encoders
    pairs = ["e ", "!\n", "s,", "ab", "1.", "é ", ". ", "a>"]
    assert [pair for pair in pairs if quick.always_parts(pair)] == pairs[:3]
    assert not any(map(slow.always_parts, pairs))


@given(st.lists(st.sampled_from(PARTS), min_size=2, max_size=12))
def test_both_ways_find_the_same_cut(encoders, parts):
    slow, quick = encoders
    text = "".join(parts) * 800
    for start in range(8):
        assert _find_cut(quick, "", text[start:][:1600]) == _find_cut(slow, "", text[start:][:1600])
