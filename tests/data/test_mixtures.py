"""Sources are drawn from by their weights, in one order on any ranks and after any restart."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.commands import prepare
from hfgpt2.data.order import stream
from hfgpt2.data.order.blocks import Concatenated
from hfgpt2.data.order.mixture import Mixture
from hfgpt2.data.order.steps import BatchPlan, IndexedData
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import resolve
from hfgpt2.tasks.choosing import with_chosen_task
from hfgpt2.tasks.mixing import source_names
from hfgpt2.training.inputs import load_inputs
from hfgpt2.training.resume.identity import changes, identity, validation_mark
from tests.support import answers, corpora, tasks

SOURCES = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=2, max_size=4).filter(
    lambda sources: any(weight for _, weight in sources)
)


def mixture(sources):
    """Each block holds its source's number and its own."""
    sizes, weights = zip(*sources, strict=True)
    ids = [np.array([(n, at) for at in range(size)]).ravel() for n, size in enumerate(sizes)]
    shares = DataSettings(train_file=("",) * len(sizes), data_weights=weights).shares
    return Mixture([IndexedData(Concatenated(Tokens([own]), 2)) for own in ids], shares), shares


@given(SOURCES)
def test_the_shares_hold_throughout_and_each_source_is_used_up_before_it_repeats(sources):
    data, shares = mixture(sources)
    drawn = [rows[0] for rows, _ in corpora.global_batches(data, 40, micro=1, accumulation=1)]
    for length in range(1, len(drawn)):
        counts = Counter(source for source, _ in drawn[:length])
        assert all(abs(counts[n] - share * length) < 1.5 for n, share in enumerate(shares))
    for number, (size, weight) in enumerate(sources):
        own = [block for source, block in drawn if source == number]
        assert weight or not own
        epochs = [own[at : at + size] for at in range(0, len(own), size)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


def assert_resumes_on_any_ranks(data, steps, stops):
    whole = corpora.global_batches(data, steps)
    for stop in stops:
        stored = json.loads(json.dumps(whole[stop - 1][1]))
        for layout in ({"at": stored, "world": 4, "micro": 1}, {"micro": 4}):
            rest = corpora.global_batches(data, steps - stop, start=stop, accumulation=1, **layout)
            assert rest == whole[stop:]
    return whole


@given(SOURCES, st.integers(1, 5))
def test_the_order_is_the_same_on_any_ranks_from_any_step(sources, stop):
    assert_resumes_on_any_ranks(mixture(sources)[0], 7, [stop])


def test_the_seed_shuffles_each_source_in_its_own_way():
    def orders(seed):
        batches = corpora.global_batches(mixture([(9, 1), (9, 1)])[0], 9, micro=1, seed=seed)
        return [tuple(rows[source][1] for rows, _ in batches) for source in (0, 1)]

    assert len({*orders(0), *orders(1)}) == 4


@pytest.fixture
def files(tmp_path):
    """Prose, digits, and a token file of one id."""
    prose, digits, ids = (tmp_path / name for name in ("prose.jsonl", "digits.jsonl", "ids.bin"))
    answers.write(prose, [{"text": text} for text in corpora.documents(40)])
    answers.write(digits, [{"text": str(7**n)} for n in range(20, 50)])
    np.full(400, 299, np.uint16).tofile(ids)
    return prose, digits, ids


@pytest.fixture
def load(model_dir, tmp_path):
    def load(*sources, **flags):
        usual = {"model_name_or_path": model_dir, "block_size": 16, "max_steps": 9}
        usual |= {"train_file": sources, "cache_dir": tmp_path / ".cache"}
        settings = with_chosen_task(resolve(usual | flags))
        return settings, load_inputs(settings).corpus

    return load


@pytest.mark.parametrize(
    "packing", ["concatenate", pytest.param("isolated", marks=pytest.mark.slow)]
)
def test_streams_and_token_files_mix_and_resume(load, files, monkeypatch, packing):
    monkeypatch.setattr(stream, "WINDOW_CHARACTERS", 300)
    _, corpus = load(*files, data_weights=[1, 6, 1], streaming=True, packing=packing)
    assert [source.is_estimate for source in corpus.mixture] == [True, True, False]
    whole = assert_resumes_on_any_ranks(corpus.train, 30, [1, 11, 25])
    position = whole[-1][1]
    assert [position[f"{number}.drawn"] for number in range(3)] == [15, 90, 15]
    assert position["1.epoch"] and not position["0.epoch"]
    assert sum(set(row) == {299} for rows, _ in whole for row in rows) == 15


def test_each_source_is_split_as_it_would_be_alone(load, files):
    _, mixed = load(*files, data_weights=[1, 0, 1])
    alone = [load(file)[1] for file in files]
    assert [part.name for part in mixed.validation.parts] == ["prose", "digits", "ids"]
    for part, corpus in zip(mixed.validation.parts, alone, strict=True):
        assert corpora.flat(part.examples) == corpora.flat(corpus.validation)
    assert corpora.flat(mixed.validation) == [n for c in alone for n in corpora.flat(c.validation)]
    sizes = [len(corpus.train.blocks) for corpus in alone]
    assert [source.examples for source in mixed.mixture] == sizes
    assert mixed.description["train_blocks"] == sum(sizes)
    assert mixed.train.steps_per_epoch(BatchPlan(0, 1, 1, 0, 1)) == sizes[0] + sizes[2]
    assert "prose" not in json.dumps(mixed.description)


def test_validation_files_are_paired_shared_or_prepared(load, files, model_dir, tmp_path):
    prose, digits, ids = files
    _, paired = load(prose, digits, data_weights=[1, 1], validation_file=[ids, prose])
    assert set(corpora.flat(paired.validation.parts[0].examples)) == {299}
    _, shared = load(prose, digits, data_weights=[1, 1], validation_file=ids)
    assert corpora.flat(shared.validation) == [299] * 400
    assert shared.description["validation_tokens"] == 400
    assert validation_mark(paired) != validation_mark(shared)

    words = ["--train_file", prose, "--tokenizer_name", model_dir, "--output_dir", tmp_path / "a"]
    prepare.main([*map(str, words)])
    _, stored = load(tmp_path / "a", digits, data_weights=[1, 1])
    held = np.fromfile(tmp_path / "a/val.bin", np.uint16).tolist()
    assert corpora.flat(stored.validation.parts[0].examples) == held
    with pytest.raises(UserError, match="Prepare each source"):
        prepare.main([*map(str, words), "--train_file", "a", "b", "--data_weights", "1", "1"])


def test_other_proportions_make_another_run(load, files):
    one, same, other = (
        identity(*load(*files[:2], data_weights=weights))
        for weights in ([7, 3], [0.7, 0.3], [1, 1])
    )
    assert not changes(one, same)
    assert changes(one, other) == ["--data_weights was 0.7 0.3, now 0.5 0.5"]
    joined = identity(*load(*files[:2]))
    assert changes(one, joined) and changes(joined, one)


def test_masks_are_the_same_on_any_ranks(load, files, tmp_path):
    bert = tasks.saved(tmp_path / "bert", "BertForMaskedLM")
    films = answers.write(tmp_path / "films.jsonl", [{"text": row[1]} for row in tasks.rows(20)])
    _, corpus = load(files[0], films, data_weights=[1, 3], task="mlm", model_name_or_path=bert)
    whole = assert_resumes_on_any_ranks(corpus.train, 4, [2])
    assert (whole[-1][1]["0.drawn"], whole[-1][1]["1.drawn"]) == (4, 12)


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_of_answers_are_mixed_by_the_row(load, tmp_path, caplog, streaming):
    plain = answers.write(tmp_path / "plain.jsonl", answers.completions(13))
    chats = answers.write(tmp_path / "chats.jsonl", answers.conversations(13))
    _, corpus = load(plain, chats, data_weights=[3, 1], block_size=64, streaming=streaming)
    assert corpus.chat_template and corpus.description["chat"]
    assert "some sources are plain prompts" in caplog.text
    if not streaming:
        alone = [load(file, block_size=64)[1].row_sizes for file in (plain, chats)]
        assert corpus.row_sizes.most_tokens(2) == alone[1].most_tokens(2) > alone[0].most_tokens(2)
    steps = list(islice(corpus.train.steps(BatchPlan(0, 4, 1, 0, 1), 0), 5))
    assert (steps[-1].position["0.drawn"], steps[-1].position["1.drawn"]) == (15, 5)
    resumed = next(corpus.train.steps(BatchPlan(0, 4, 1, 0, 1), 4, steps[3].position))
    assert resumed.batches[0]["labels"].equal(steps[4].batches[0]["labels"])


def test_stores_with_different_chat_templates_are_refused(load, model_dir, tmp_path):
    rows = answers.write(tmp_path / "chats.jsonl", answers.conversations(6))
    for name in ("plain", "alpaca"):
        words = ["--train_file", rows, "--tokenizer_name", model_dir, "--block_size", 64]
        prepare.main(
            [*map(str, words), f"--chat_template={name}", f"--output_dir={tmp_path / name}"]
        )
    with pytest.raises(UserError, match="different chat templates"):
        load(tmp_path / "plain", tmp_path / "alpaca", data_weights=[1, 1], block_size=64)


@pytest.mark.parametrize(
    ("order", "flags", "named"),
    [
        ([0, 1], {}, "digits.jsonl"),
        ([0, 2], {}, "ids.bin"),
        ([0, 1], {"streaming": True}, "prose.jsonl"),
        ([0, 1, 2], {"validation_split_percentage": 30}, "digits.jsonl and 1 more"),
        ([0, 1], {"validation_split_percentage": 80}, None),
        ([0, 1], {"data_weights": [1, 1]}, None),
        ([0, 1], {"do_train": True}, None),
        ([0], {}, None),
    ],
)
def test_a_held_out_part_from_some_of_the_files_draws_a_note(
    load, files, caplog, order, flags, named
):
    load(*(files[at] for at in order), **flags)
    assert ("the held-out part comes from" in caplog.text) == bool(named)
    assert not named or f"{named}, so the validation scores" in caplog.text


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["a/books.txt.gz", "news/*.jsonl", "my code/"], ["books", "news", "my_code"]),
        (["x/a/train.bin", "x/b/train.bin"], ["a_train", "b_train"]),
        (["a.txt", "a.csv"], ["source1", "source2"]),
        (["-", "a.txt"], ["source1", "source2"]),
    ],
)
def test_sources_are_named_after_their_paths(paths, names):
    assert source_names(paths) == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data_weights": [1, 2, 3]}, "has 3, and --train_file names 2"),
        ({"data_weights": [1, -1]}, "0 or more"),
        ({"data_weights": [0, 0]}, "at least one above 0"),
        ({"data_weights": [1, "nan"]}, "expected a number"),
        ({"validation_file": ["a", "b", "c"]}, "one for each of the 2 sources"),
        ({"train_file": None, "dataset_name": "c4"}, "--dataset_name is one source"),
        ({"task": "classification"}, "--data_weights: --task classification"),
    ],
)
def test_weights_that_do_not_fit_are_refused(load, flags, message):
    with pytest.raises(UserError, match=message):
        load("a.txt", "b.txt", **{"data_weights": [1, 1]} | flags)


def test_a_missing_source_is_found_before_any_is_tokenized(load, files, tmp_path):
    with pytest.raises(UserError, match="no such file"):
        load(files[0], tmp_path / "gone.txt", data_weights=[1, 1])
    assert not list(tmp_path.rglob("tokens-*"))
