"""Pointers, links, other tools' ids, files that change, and text in both parts."""

import json
import os
import random
import re
import shutil

import numpy as np
import pytest

from hfgpt2.data.inspection import require_text_kept
from hfgpt2.data.read.finding import find_sources
from hfgpt2.data.store.cache import DataCache
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.tasks.classification.corpus import warn_of_shared_rows
from hfgpt2.tasks.classification.records import Record
from hfgpt2.training.inputs import load_inputs
from tests.support import tasks
from tests.support.corpora import LFS_POINTER, global_batches, load, tokens_of


def inputs(*words):
    return load_inputs(resolve_settings([*map(str, words)]))


def lines(count, seed=0, words=8):
    draw = random.Random(seed)
    return [" ".join(str(draw.randrange(999)) for _ in range(words)) + "\n" for _ in range(count)]


@pytest.mark.parametrize("name", ["a.txt", "a.bin", "a.parquet", "a.jsonl.gz", "a.npz"])
def test_a_pointer_is_no_data(tmp_path, tokenizer, name):
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name}.*git lfs pull"):
        load(tmp_path, tokenizer, tmp_path / name)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/sub").mkdir(parents=True)
    for name in ("outside.txt", "data/a.txt", "data/sub/b.txt"):
        (tmp_path / name).write_text(name)
    return tmp_path / "data"


def found(folder, pattern):
    sources = find_sources("--train_file", [f"{folder}/{pattern}"], "auto", DataCache.at(None))
    return [os.path.relpath(source.path, folder) for source in sources]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.txt", "c.txt"])
def test_a_dangling_link_is_refused(folder, pattern):
    (folder / "c.txt").symlink_to("unmounted/c.txt")
    with pytest.raises(UserError, match=r"c\.txt: it is a link to unmounted/c\.txt"):
        found(folder, pattern)


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*", "**/*.txt"])
def test_links_that_lead_back_are_not_followed(folder, pattern):
    for name, target in {"up": "..", "self": ".", "sub/up": "..", "sub/top": "../.."}.items():
        (folder / name).symlink_to(target)
    assert found(folder, pattern) == ["a.txt", "sub/b.txt"]


def test_a_link_to_another_folder_is_followed_once(folder, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/c.txt").write_text("c")
    (tmp_path / "more/back").symlink_to(folder)
    (folder / "more").symlink_to(tmp_path / "more")
    (folder / "latest").symlink_to("sub")
    assert found(folder, "") == ["a.txt", "more/c.txt", "sub/b.txt"]


def test_character_ids_are_for_a_new_model_only(tmp_path, model_dir):
    path = tmp_path / "train.bin"
    (tmp_path / "meta.pkl").write_bytes(b"never opened")
    np.arange(65, dtype="<u2").tofile(path)
    with pytest.raises(UserError, match=r"meta\.pkl.*character ids"):
        inputs("--model_name_or_path", model_dir, "--train_file", path)
    new = inputs("--model_type", "gpt2", "--tokenizer_name", model_dir, "--train_file", path)
    assert new.corpus.description["train_tokens"] == 62
    np.arange(300, dtype="<u2").tofile(path)
    assert inputs("--model_name_or_path", model_dir, "--train_file", path).corpus.train


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_arrays_of_an_npz_are_texts_of_their_own(tmp_path, tokenizer, save):
    path = tmp_path / "a.npz"
    save(path, *([n, n] for n in range(1, 12)), [], [7, 0], np.array([8], "u2"))
    expected = [id_ for n in range(1, 12) for id_ in (n, n, 0)]
    assert tokens_of(tmp_path, tokenizer, path) == [*expected, 7, 0, 8]
    save(path, ids=[4, 5])
    assert tokens_of(tmp_path, tokenizer, path) == [4, 5]
    for arrays, message in [
        ({"input_ids": [1, 2], "mask": [1, 1]}, "'input_ids', 'mask'"),
        ({"arr_0": [1], "arr_1": np.array([None])}, "integer ids"),
        ({"arr_0": [1], "arr_1": [2**32 + 1]}, "beyond the vocabulary"),
    ]:
        save(path, **arrays)
        with pytest.raises(UserError, match=message):
            load(tmp_path, tokenizer, path)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_token_file_may_be_touched_but_not_replaced(tmp_path, tokenizer, in_place):
    path = tmp_path / "a.bin"

    def write(ids):
        target = path if in_place else tmp_path / "new"
        np.array(ids, "<u2").tofile(target)
        os.utime(target, (sum(ids), sum(ids) + random.random()))
        target.replace(path)

    write([1, 2, 3])
    blocks = load(tmp_path, tokenizer, path).train.blocks
    write([1, 2, 3])
    assert blocks[0][0].tolist() == [1, 2, 3]
    for other in ([1, 2, 4], [1, 2, 3, 4], [1, 2, 999]):
        write(other)
        with pytest.raises(RunError, match="replaced, moved or cut while in use"):
            blocks[0]


def test_a_streamed_file_must_stay_as_it_was(tmp_path, tokenizer):
    (path := tmp_path / "a.txt").write_text("one text")
    stream = load(tmp_path, tokenizer, path, streaming=True).train
    before = global_batches(stream, 1)
    os.utime(path, (0, 0))  # as a sync client does
    assert global_batches(stream, 1) == before
    path.write_text("two text")
    with pytest.raises(RunError, match="changed while in use"):
        global_batches(stream, 1)


@pytest.mark.parametrize(("repeated", "note"), [(0, None), (20, "about [45]"), (40, "about 100%")])
def test_validation_text_in_the_training_data_is_measured(
    tmp_path, tokenizer, caplog, repeated, note
):
    train = lines(2500)
    held = random.Random(1).sample(train, repeated) + lines(40 - repeated, seed=2)
    for name, rows in (("train.txt", train), ("held.txt", held)):
        (tmp_path / name).write_text("".join(rows))
    flags = {"validation_file": (str(tmp_path / "held.txt"),), "line_by_line": True}
    load(tmp_path, tokenizer, tmp_path / "train.txt", evaluate=True, **flags)
    assert [bool(re.match(note or "$^", text)) for text in caplog.messages] == [True] * bool(note)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_file_given_twice_under_two_names(tmp_path, tokenizer, caplog, streaming):
    (first := tmp_path / "a.txt").write_text("".join(lines(100)))
    copy = shutil.copy(first, tmp_path / "b.txt")
    load(tmp_path, tokenizer, first, copy, evaluate=True, streaming=streaming)
    assert f"{copy}, a copy of {first}" in caplog.text
    assert f"{'at least' if streaming else 'about'} 100% of the validation text" in caplog.text


def test_a_stream_is_not_searched_in_its_held_out_part(tmp_path, tokenizer, caplog):
    (path := tmp_path / "a.txt").write_text("".join(lines(400)))
    load(tmp_path, tokenizer, path, evaluate=True, streaming=True, line_by_line=True)
    assert "also stands" not in caplog.text


@pytest.mark.parametrize(("highest", "is_noted"), [(9, True), (100, False)])
def test_character_ids_without_their_table_draw_a_note(
    tmp_path, model_dir, caplog, highest, is_noted
):
    np.arange(1, highest + 1, dtype="<u2").repeat(10).tofile(path := tmp_path / "train.bin")
    inputs("--model_name_or_path", model_dir, "--train_file", path, "--do_train")
    assert ("may number characters" in caplog.text) == is_noted


def test_letters_that_were_added_as_tokens_count_as_kept(caplog):
    tokenizer = tasks.word_pieces()
    tokenizer.add_tokens(["고양이가", "노래한다"])
    require_text_kept("a.txt", ["고양이가 노래한다 [UNK] " * 10 + "쉰"], Encoder(tokenizer))
    assert not caplog.text


def test_labelled_rows_in_both_parts_are_counted(caplog):
    train = [Record("a", "b", "1", "line 2")]
    warn_of_shared_rows("test", train, [Record("a", "c", "1", "line 3")])
    assert not caplog.text
    warn_of_shared_rows("test", train, [Record("x", "b", "1", ""), Record("a", "b", "0", "line 4")])
    assert "1 of the 2 test rows also stands in the training data, such as line 4" in caplog.text


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ((), ", as the model sees it: 'One\\x1b\\ntwo<|endoftext|>Three"),
        (("--streaming", "--max_steps", 1), ", as the model sees it: 'One\\x1b\\ntwo'"),
        (("--task", "classification"), " (label 'b'), as the model sees it: 'One\\x1b\\ntwo'"),
    ],
)
def test_the_first_example_is_shown(tmp_path, model_dir, caplog, words, shown):
    caplog.set_level("INFO", "hfgpt2")
    rows = [{"text": "One\x1b\ntwo", "label": "b"}, {"text": "Three", "label": "a"}]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    inputs("--model_name_or_path", model_dir, "--train_file", path, "--do_train", *words)
    assert f"The first example{shown}" in caplog.text


@pytest.mark.parametrize(
    "words", [(), ("--streaming", "--max_steps", 1), ("--task", "classification")]
)
def test_text_that_the_tokenizer_loses_is_refused(tmp_path, model_dir, words):
    tasks.word_pieces().save_pretrained(tmp_path / "latin")
    rows = [{"text": f"the 고양이가 노래한다 {n}", "label": n} for n in range(2)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    model = ("--model_name_or_path", model_dir, "--tokenizer_name", tmp_path / "latin")
    with pytest.raises(UserError, match=r"does not know, 67% of the letters.*back as 'the 0'"):
        inputs(*model, "--train_file", path, "--do_train", *words)
