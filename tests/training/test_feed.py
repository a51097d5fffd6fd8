import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hfgpt2.data.order.blocks import Concatenated, RowBlocks, collate
from hfgpt2.data.order.steps import IndexedData, Step
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.kernels.documents import Borders, Documents
from hfgpt2.models.fast.apply import optimize
from hfgpt2.models.fast.forward import BORDERS, TARGETS
from hfgpt2.training.engine.feed import BatchFormat, Feed
from tests.support import tiny
from tests.support.agreement import assert_agree

ROWS, LENGTH = 3, 24
BLOCKS = st.lists(st.lists(st.integers(2, 4), min_size=1, max_size=6), max_size=ROWS)


def batch_of(layout, isolated):
    random = np.random.default_rng(0)
    runs = [[random.integers(tiny.VOCAB, size=size) for size in row] for row in layout]
    return collate(runs, isolated)


@pytest.fixture(scope="module")
def model():
    return optimize(tiny.gpt_neo(), fused_loss=True).train()


@settings(max_examples=20)
@given(BLOCKS.filter(bool), st.booleans())
def test_padding_and_borders_change_neither_loss_nor_gradients(model, layout, isolated):
    def outcome(batch):
        loss = model(**batch).loss
        gradients = torch.autograd.grad(loss, [*model.parameters()])
        return {"loss": loss, "gradients": torch.cat([each.flatten() for each in gradients])}

    batch = batch_of(layout, isolated)
    padded = BatchFormat((ROWS, LENGTH), with_borders=True).apply(batch)
    assert padded["input_ids"].shape == (ROWS, LENGTH) and (BORDERS in padded) == isolated
    assert_agree(outcome(padded), outcome(batch), 1e-4)


@given(st.sets(st.integers(0, ROWS * LENGTH - 1), min_size=1))
def test_targets_come_in_few_counts_and_each_is_there_once(learned):
    labels = torch.full((ROWS * LENGTH,), -100).index_fill(0, torch.tensor([*learned]), 1)
    batch = {"input_ids": labels.clamp(min=0), "labels": labels}
    batch = {name: values.view(ROWS, LENGTH) for name, values in batch.items()}
    batch = BatchFormat((ROWS, LENGTH), with_borders=True).apply(batch)
    before_target = sorted(at - 1 for at in learned if at % LENGTH)
    assert (TARGETS in batch) == (0 < len(before_target) <= 63)
    if TARGETS in batch:
        assert len(batch[TARGETS]) % 9 == 0
        assert [at for at in batch[TARGETS].tolist() if at != ROWS * LENGTH - 1] == before_target


@given(BLOCKS)
def test_borders_come_in_few_lengths_and_give_the_documents(layout):
    batch = BatchFormat((ROWS, LENGTH), with_borders=True).apply(batch_of(layout, True))
    assert len(batch[BORDERS]) - 1 in (16, 32)
    expected = Documents.of(batch["input_ids"], batch["position_ids"]).lengths
    assert Borders(batch[BORDERS], LENGTH).lengths == expected


@given(st.integers(2, 9), st.integers(1, 4), st.integers(3, 12), st.booleans())
def test_the_fixed_shape_is_that_of_the_largest_batch(row_length, rows, block_size, in_rows):
    tokens = Tokens([np.arange(rows * row_length, dtype=np.uint16)])
    blocks = (
        RowBlocks(tokens, row_length, block_size) if in_rows else Concatenated(tokens, block_size)
    )
    whole = blocks.batch(range(len(blocks)))["input_ids"]
    most_rows, longest = IndexedData(blocks).largest_batch(100, block_size)
    assert most_rows == len(whole) and 0 <= longest - whole.shape[1] <= 1


@pytest.mark.parametrize("kind", [OSError, BaseException])
def test_a_failure_to_read_waits_for_its_step(kind):
    def steps():
        yield from (Step([batch_of([[size]], False)], size - 1) for size in (2, 3))
        raise kind("gone")

    feed = Feed(steps(), BatchFormat(), lambda batch: batch["labels"].numel(), torch.device("cpu"))
    assert [feed.take().tokens, feed.take().tokens, feed.peek()] == [2, 3, None]
    with pytest.raises((OSError, RuntimeError), match="gone"):
        feed.take()
