import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.order.blocks import Concatenated
from hfgpt2.data.order.steps import BatchPlan, IndexedData, evaluation_batches, permutation
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.errors import UserError
from tests.support.corpora import global_batches, rows_of

PLAN = BatchPlan(seed=0, micro_batch=2, accumulation=2, rank=0, world_size=1)


def data(tokens):
    return IndexedData(Concatenated(Tokens([np.arange(tokens)]), 4))


@given(st.integers(1, 300), st.integers())
def test_the_shuffle_is_a_permutation(size, seed):
    order = permutation(size, BatchPlan(seed, 1, 1, 0, 1))
    assert sorted(map(order, range(size))) == list(range(size))


def test_the_shuffle_mixes_and_never_changes():
    order = permutation(9_000_000, PLAN, 0)
    first = list(map(order, range(2000)))
    assert np.histogram(first, 10, (0, 9_000_000))[0].min() > 150
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.1
    assert first[:3] == [344546, 905645, 3805012]  # saved runs resume in this order


@given(st.integers(2, 90), st.sampled_from([(1, 1, 12), (2, 3, 2), (4, 1, 3), (3, 4, 1)]))
def test_a_global_batch_does_not_depend_on_how_it_is_split(tokens, shape):
    micro, accumulation, world = shape
    split = global_batches(data(tokens), 5, micro=micro, accumulation=accumulation, world=world)
    assert split == global_batches(data(tokens), 5, micro=12, accumulation=1)


def test_each_epoch_has_every_token_once_in_a_new_order():
    source = data(89)
    assert source.steps_per_epoch(PLAN) == 6
    steps = [rows for rows, _ in global_batches(source, 12)]
    assert [len(rows) for rows in steps] == [4, 4, 4, 4, 4, 3] * 2
    for epoch in (steps[:6], steps[6:]):
        assert sorted(id_ for rows in epoch for row in rows for id_ in row) == list(range(89))
    assert steps[:6] != steps[6:]
    assert global_batches(source, 6, seed=1) != global_batches(source, 6)
    assert global_batches(source, 1, shuffle=False)[0][0][1] == (4, 5, 6, 7)


def test_drop_last():
    assert [len(rows) for rows, _ in global_batches(data(89), 7, drop_last=True)] == [4] * 7
    with pytest.raises(UserError, match="do not fill one batch"):
        global_batches(data(8), 1, drop_last=True)


def test_a_later_start_seeks():
    assert global_batches(data(89), 4, start=5) == global_batches(data(89), 9)[5:]
    assert len(global_batches(data(89), 1, start=6 * 10**15)[0][0]) == 4


def test_targets_count_the_shifted_labels_and_fillers_have_none():
    step = next(data(7).steps(PLAN, 0))
    real, filler = step.batches
    assert step.targets == 5 == (real["labels"][:, 1:] != -100).sum()
    assert (filler["labels"] == -100).all()
    assert {tensor.dtype for tensor in real.values()} == {torch.int64}
    assert set(real) == {"input_ids", "labels"}


def test_the_global_random_states_are_left_alone():
    def states():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before = states()
    global_batches(data(89), 8)
    assert states() == before


@given(st.integers(2, 90), st.integers(1, 5), st.integers(1, 4))
def test_evaluation_sees_each_token_once_in_equally_many_batches(tokens, batch_size, world):
    ranks = [evaluation_batches(data(tokens).blocks, batch_size, r, world) for r in range(world)]
    assert {len(list(batches)) for batches in ranks} == {len(ranks[0])}
    seen = [id_ for batches in ranks for batch in batches for row in rows_of(batch) for id_ in row]
    assert sorted(seen) == list(range(tokens))
