import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.order.packing import best_fit, pack_in_memory
from hfgpt2.data.order.steps import BatchPlan, collate
from hfgpt2.data.store.tokens import Tokens
from tests.support import tiny
from tests.support.corpora import documents, encode_rows, load


@given(st.lists(st.integers(1, 40), min_size=1), st.integers(3, 16), st.integers(5, 200))
def test_every_token_is_packed_once_and_only_long_documents_are_split(sizes, block_size, scanned):
    # An id tells its document and its place; 0 ends a document.
    rows = [[*range(100 * n + 1, 100 * n + size), 0] for n, size in enumerate(sizes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hfgpt2.data.store.tokens.SCAN_TOKENS", scanned)
        blocks = pack_in_memory(Tokens([np.concatenate(rows)]), block_size, 0)
    assert all(0 < sum(map(len, block)) <= block_size for block in blocks)
    runs = sorted(run.tolist() for block in blocks for run in block)
    assert all(len(run) > 1 and 0 not in run[:-1] for run in runs)
    for n, row in enumerate(rows):
        own = [run for run in runs if run[0] // 100 == n]
        assert [id_ for run in own for id_ in run] == (row if len(row) > 1 else [])
        assert len(own) <= -(-len(row) // block_size)
    assert blocks.skipped_tokens == sizes.count(1)


@given(st.lists(st.integers(2, 20), min_size=1))
def test_best_fit_fills_blocks_as_the_plain_algorithm_does(lengths):
    filled = []
    for length in sorted(lengths, reverse=True):
        fullest = max((used for used in filled if used + length <= 20), default=0)
        if fullest:
            filled.remove(fullest)
        filled.append(fullest + length)
    ours = np.bincount(best_fit(np.array(lengths), 20), weights=lengths)
    assert sorted(ours) == sorted(filled)


def test_rows_end_documents_too():
    blocks = pack_in_memory(Tokens([np.arange(1, 9)], row_length=4), 8, 0)
    assert [[run.tolist() for run in block] for block in blocks] == [[[1, 2, 3, 4], [5, 6, 7, 8]]]


def test_positions_restart_and_no_target_crosses_a_border():
    batch = collate([[np.array([5, 6, 0]), np.array([7, 0])], [np.array([8, 0])]], isolated=True)
    assert batch["input_ids"].tolist() == [[5, 6, 0, 7, 0], [8, 0, 0, 0, 0]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1], [0, 1, 0, 1, 2]]
    assert batch["labels"].tolist() == [[-100, 6, 0, -100, 0], [-100, 0, -100, -100, -100]]
    assert "attention_mask" not in batch


def test_the_stock_model_scores_packed_documents_as_it_does_each_alone(tmp_path, tokenizer):
    rows = documents(12, words=4)
    (tmp_path / "a.json").write_text(json.dumps(rows))
    data = load(tmp_path, tokenizer, tmp_path / "a.json", packing="isolated").train
    assert 1 < len(data.blocks) < len(rows)
    step = next(data.steps(BatchPlan(0, len(data.blocks), 1, 0, 1), 0))
    model = tiny.gpt2().eval()
    alone = [torch.tensor([encode_rows(tokenizer, [row])]) for row in rows]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    assert step.targets == sum(ids.numel() - 1 for ids in alone)
    packed = model(**step.batches[0], use_cache=False).loss
    torch.testing.assert_close(packed * step.targets, total)
