"""BERT's masks, new at each step and the same however a batch is split."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.order.blocks import Concatenated
from hfgpt2.data.order.steps import BatchPlan, IndexedData
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.tasks.masked import MaskedBlocks, MaskedData, Masker
from hfgpt2.training.inputs import load_inputs
from tests.support import tasks, tiny

PAD, UNKNOWN, CLS, SEP, MASK = range(5)
MASKER = Masker(tasks.word_pieces(), 0.15)


def blocks(count, size=20):
    ids = np.random.default_rng(0).integers(MASK + 1, len(tasks.VOCABULARY), count * size - 3)
    return Concatenated(Tokens([ids]), size)


def rows_of(batches):
    return sorted(
        (ids[mask == 1].tolist(), labels[mask == 1].tolist())
        for b in batches
        for ids, labels, mask in zip(b["input_ids"], b["labels"], b["attention_mask"], strict=True)
        if (labels != IGNORED).any()
    )


def original(batch):
    return torch.where(batch["labels"] == IGNORED, batch["input_ids"], batch["labels"])


def test_the_shares_are_berts_and_special_tokens_are_spared():
    plain = blocks(400, size=100)
    batch = MaskedBlocks(plain, MASKER).batch(range(399))
    assert original(batch).tolist() == [[CLS, *plain[at][0], SEP] for at in range(399)]
    chosen = batch["labels"] != IGNORED
    assert set(chosen.sum(1).tolist()) == {15}
    assert chosen.any(0).tolist() == [False, *[True] * 100, False]
    given_ids, wanted = batch["input_ids"][chosen], batch["labels"][chosen]
    assert (given_ids == MASK).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (given_ids == wanted).float().mean() == pytest.approx(0.1, abs=0.02)
    assert given_ids.min() == MASK


@given(
    st.integers(1, 20), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.integers(0, 4)
)
def test_masks_depend_on_seed_step_and_block_alone(count, micro, accumulation, world, start):
    data = MaskedData(IndexedData(blocks(count)), MASKER)
    whole = next(
        islice(data.steps(BatchPlan(7, micro * accumulation * world, 1, 0, 1), 0), start, None)
    )
    parts = [
        next(data.steps(BatchPlan(7, micro, accumulation, r, world), start)) for r in range(world)
    ]
    assert rows_of(b for step in parts for b in step.batches) == rows_of(whole.batches)
    assert sum(step.targets for step in parts) == (whole.batches[0]["labels"] != IGNORED).sum()


def test_training_masks_change_and_validation_masks_do_not():
    data = MaskedData(IndexedData(blocks(1, size=60)), MASKER)
    seen = [
        next(data.steps(BatchPlan(seed, 1, 1, 0, 1), step)).batches[0]["labels"].tolist()
        for seed, step in ((0, 0), (0, 1), (1, 0))
    ]
    assert len(set(map(str, seen))) == 3
    fixed = MaskedBlocks(blocks(5), MASKER)
    assert rows_of([fixed.batch(range(5))]) == rows_of(fixed.batch([at]) for at in range(5))


def inputs_for(tmp_path, vocabulary, text, *more):
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
    words = ["--task", "mlm", "--model_type", "megatron_bert", "--train_file", text, "--do_train"]
    words += ["--tokenizer_name", tmp_path / "vocab.txt", *more]
    return load_inputs(resolve_settings([*map(str, words)]))


@pytest.mark.parametrize("streaming", [False, True])
def test_chinese_lines_become_framed_blocks_of_characters(tmp_path, streaming):
    (text := tmp_path / "corpus.txt").write_text("酒店很好\n房间太差 FILM\n", encoding="utf-8")
    more = ("--line_by_line", "--block_size", 9, "--streaming", streaming, "--max_steps", 1)
    inputs = inputs_for(tmp_path, tasks.VOCABULARY, text, *more)
    step = next(inputs.corpus.train.steps(BatchPlan(0, 2, 1, 0, 1, shuffle=False), 0))
    assert [
        *map(" ".join, map(inputs.tokenizer.convert_ids_to_tokens, original(step.batches[0])))
    ] == [
        "[CLS] 酒 店 很 好 [SEP] [PAD]",
        "[CLS] 房 间 太 差 film [SEP]",
    ]
    assert inputs.config.vocab_size == len(tasks.VOCABULARY)


def test_real_chinese_reviews_lose_nothing(tmp_path, caplog):
    reviews = tiny.shared_file("chnsenticorp/dev.tsv")
    characters = sorted(set(reviews.read_text(encoding="utf-8").lower()) - set(" \t\n"))
    vocabulary = [*tasks.VOCABULARY[:5], *characters, *(f"##{c}" for c in characters)]
    inputs_for(tmp_path, vocabulary, reviews)
    assert "[UNK]" not in caplog.text and "does not know" not in caplog.text
    with pytest.raises(UserError, match=r"does not know, 9\d% of the letters"):
        inputs_for(tmp_path, tasks.VOCABULARY, reviews)


def test_a_tokenizer_with_no_mask_is_refused(tokenizer):
    with pytest.raises(UserError, match=r"has no cls token.*vocab.txt"):
        Masker(tokenizer, 0.15)
