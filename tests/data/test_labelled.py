"""Labels, the held-out part, cut texts, and the order of a classifier's batches."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.errors import UserError
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.tasks.classification.examples import LabelledData, LabelledRows
from hfgpt2.tasks.classification.labels import find_labels, label_ids
from hfgpt2.tasks.classification.records import Record
from hfgpt2.training.inputs import load_inputs
from tests.support import tasks


def records(*labels):
    return [Record("", None, label, f"line {at}") for at, label in enumerate(labels, 2)]


def test_labels_are_sorted_and_a_classifier_keeps_its_own():
    assert find_labels(records("10", "2.0", "b", "2", "A", "-1")) == ["-1", "2", "10", "A", "b"]
    assert find_labels(records("no", "yes"), ["Yes", "Maybe", "No"]) == ["Yes", "Maybe", "No"]
    assert find_labels(records("no", "yes"), ["0", "1"]) == ["no", "yes"]
    assert label_ids(records("YES", "1.0", "so  so"), ["1", "so so", "yes"]) == [2, 0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", ""], "line 4: the label is empty"),
        (["good", "Good"], r"line 3: .* nearly the same as 'good' \(line 2\)"),
        (["1", "0", "\uff11"], "line 4: .* nearly the same as '1'"),
        ([*map(str, range(30))], "30 rows have 30 different labels"),
    ],
)
def test_doubtful_labels_are_refused(labels, message):
    with pytest.raises(UserError, match=message):
        find_labels(records(*labels))


@pytest.mark.parametrize(
    ("labels", "stray"),
    [("aabb", None), ("0011", None), ("aabcb", "line 5"), ([*"0101", "n/a", "n/a"], "line 6")],
)
def test_a_stray_label_is_pointed_out(labels, stray, caplog):
    find_labels(records(*labels))
    assert [message.partition(":")[0] for message in caplog.messages] == ([stray] if stray else [])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tasks.saved(tmp_path_factory.mktemp("bert"), "BertForMaskedLM")


@pytest.fixture
def load(bert, tmp_path):
    def load(rows, *more):
        words = ["--task", "classification", "--model_name_or_path", bert, *more]
        words += ["--train_file", tasks.write_tsv(tmp_path / "train.tsv", rows)]
        return load_inputs(resolve_settings([*map(str, words)]))

    return load


def test_a_sorted_file_holds_out_every_label_whatever_the_seed(load):
    rows = sorted(tasks.rows(300))
    one, other = (load(rows, "--seed", seed) for seed in (1, 2))
    held = [inputs.corpus.validation.batch(range(15)) for inputs in (one, other)]
    assert held[0]["input_ids"].equal(held[1]["input_ids"])
    assert held[0]["labels"].bincount().tolist() == [5, 5, 5]
    assert (len(one.corpus.train.blocks), len(one.corpus.validation)) == (285, 15)
    assert one.config.id2label == {0: "bad", 1: "good", 2: "so so"}


def test_cut_texts_and_unknown_tokens_are_counted(load, caplog):
    rows = [("a", "the " * 6), ("b", "the " * 7), ("a", "the " * 90), ("b", "да нет да")]
    corpus = load(rows, "--do_train", "--block_size", 8).corpus
    assert corpus.description["train_rows_cut"] == 2
    assert "2 cut to --block_size 8" in caplog.text and "tokens are [UNK]" in caplog.text
    assert corpus.train.blocks.lengths.tolist() == [8, 8, 8, 5]


def test_mistakes_are_refused_before_training(load, tmp_path):
    rows, other = tasks.rows(9), tmp_path / "other.tsv"
    tasks.write_tsv(other, [*rows[:2], ("superb", "the film")])
    for flag in ("--validation_file", "--test_file"):
        with pytest.raises(UserError, match=r"other.tsv, line 4: the label 'superb' was not seen"):
            load(rows, flag, other)
    with pytest.raises(UserError, match="has the label 'bad'"):
        load(sorted(rows), "--do_train", "--max_train_samples", 3)
    with pytest.raises(UserError, match="no classifier yet"):
        load(rows, "--do_eval")
    with pytest.raises(UserError, match="hfgpt2 predict"):
        load(rows, "--test_file", tasks.write_tsv(other, [("the film",)], ["text_a"]))
    with pytest.raises(UserError, match="holds pairs"):
        load(rows, "--test_file", tasks.write_tsv(other, rows, ("label", "text_a", "text_b")))


def numbered(count, grouped=True):
    """Each row's label is its number."""
    lengths = np.random.default_rng(0).integers(1, 60, count)
    rows = [[np.ones(n, int), np.zeros(n, int), np.array([at])] for at, n in enumerate(lengths)]
    return LabelledData(LabelledRows(rows, 0, False), grouped=grouped)


def global_batches(data, micro, accumulation, world, start, stop):
    plans = [BatchPlan(7, micro, accumulation, rank, world) for rank in range(world)]
    return [
        sorted(n for step in steps for b in step.batches for n in b["labels"].tolist() if n >= 0)
        for steps in islice(zip(*(data.steps(p, start) for p in plans), strict=True), stop - start)
    ]


@given(st.integers(1, 150), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.data())
def test_a_global_batch_depends_on_seed_and_step_alone(count, micro, accumulation, world, draw):
    data, size = numbered(count), micro * accumulation * world
    per_epoch = -(-count // size)
    whole = global_batches(data, size, 1, 1, 0, 2 * per_epoch)
    for epoch in (whole[:per_epoch], whole[per_epoch:]):
        assert sorted(row for batch in epoch for row in batch) == list(range(count))
    start = draw.draw(st.integers(0, 2 * per_epoch - 1))
    assert global_batches(data, micro, accumulation, world, start, 2 * per_epoch) == whole[start:]


def test_grouping_saves_padding_and_still_shuffles():
    def epoch(grouped, start=0):
        steps = numbered(800, grouped).steps(BatchPlan(7, 8, 1, 0, 1), start)
        return [step.batches[0] for step in islice(steps, 100)]

    def used(batches):
        masks = [batch["attention_mask"] for batch in batches]
        return sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)

    assert used(epoch(True)) > 0.95 and used(epoch(False)) < 0.65
    widths = [batch["input_ids"].shape[1] for batch in epoch(True)[:25]]
    assert widths not in (sorted(widths), sorted(widths, reverse=True))
    first, second = ({frozenset(b["labels"].tolist()) for b in epoch(True, s)} for s in (0, 100))
    assert not first & second
