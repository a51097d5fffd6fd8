import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from datasets import Dataset, DatasetDict

from hfgpt2.data.store import tokenizing
from hfgpt2.errors import UserError
from tests.support import tiny
from tests.support.corpora import documents, encode, encode_rows, flat, load, tokens_of

ROWS = documents(200)


@pytest.fixture
def rows_file(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps(ROWS))
    return path


@pytest.fixture
def chunks_mapped(monkeypatch):
    """Makes chunks small, and lists those that get tokenized."""
    calls, real = [], tokenizing._map_chunk
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr(tokenizing, "_map_chunk", lambda *args: calls.append(1) or real(*args))
    return calls


def test_the_held_out_part_is_whole_documents_apart_from_training(tmp_path, tokenizer, rows_file):
    corpus = load(tmp_path, tokenizer, rows_file, evaluate=True)
    kept = corpus.description["train_documents"]
    assert flat(corpus.train.blocks) == encode_rows(tokenizer, ROWS[:kept])
    assert flat(corpus.validation) == encode_rows(tokenizer, ROWS[kept:])
    assert corpus.description["validation_documents"] == 200 - kept
    assert len(flat(corpus.validation)) / len(encode_rows(tokenizer, ROWS)) == pytest.approx(
        0.05, abs=0.005
    )
    alone = load(tmp_path, tokenizer, rows_file, evaluate=True, train=False)
    assert alone.train is None
    assert flat(alone.validation) == flat(corpus.validation)


def test_nothing_is_held_out_without_evaluation_or_with_a_validation_file(
    tmp_path, tokenizer, rows_file, text_file
):
    assert load(tmp_path, tokenizer, rows_file).validation is None
    corpus = load(tmp_path, tokenizer, rows_file, evaluate=True, validation_file=(str(text_file),))
    assert flat(corpus.train.blocks) == encode_rows(tokenizer, ROWS)
    assert flat(corpus.validation) == encode(tokenizer, tiny.prose(12_000))


def test_a_text_shorter_than_a_block_trains_and_evaluates(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("A short text.")
    corpus = load(tmp_path, tokenizer, tmp_path / "a.txt", evaluate=True)
    assert flat(corpus.train.blocks) + flat(corpus.validation) == encode(tokenizer, "A short text.")
    assert len(flat(corpus.validation)) == 2


def test_limits_and_shares(tmp_path, tokenizer, text_file):
    limits = {"max_train_samples": 3, "max_eval_samples": 2, "validation_split_percentage": 50}
    corpus = load(tmp_path, tokenizer, text_file, evaluate=True, block_size=8, **limits)
    ids = encode(tokenizer, tiny.prose(12_000))
    half = len(ids) - round(len(ids) / 2)
    assert flat(corpus.train.blocks) == ids[:24]
    assert flat(corpus.validation) == ids[half : half + 16]


def test_block_size_follows_the_model(tmp_path, tokenizer, text_file):
    for positions, size in [(64, 64), (2048, 1024), (None, 1024)]:
        assert load(tmp_path, tokenizer, text_file, max_positions=positions).block_size == size
    with pytest.raises(UserError, match=r"--block_size 65: .* 64 positions"):
        load(tmp_path, tokenizer, text_file, block_size=65)


def test_missing_data_is_refused(tmp_path, tokenizer, text_file):
    with pytest.raises(UserError, match=r"--train_file .*nothing\.txt: no such file"):
        load(tmp_path, tokenizer, tmp_path / "nothing.txt")
    with pytest.raises(UserError, match="no training data"):
        load(tmp_path, tokenizer, validation_file=(str(text_file),))
    with pytest.raises(UserError, match="nothing to evaluate"):
        load(tmp_path, tokenizer, text_file, evaluate=True, validation_split_percentage=0)


def test_the_sample_says_what_it_is(tmp_path, tokenizer, caplog):
    caplog.set_level("INFO", "hfgpt2")
    corpus = load(tmp_path, tokenizer, evaluate=True)
    assert corpus.description["source"] == "sample"
    assert "--dataset_name openwebtext" in caplog.text
    assert f"{corpus.description['train_tokens']:,} tokens" in caplog.text
    assert "statement" in tokenizer.decode(flat(corpus.train.blocks)[:5000])


def test_folders_and_globs_give_sorted_files_with_an_end_between(tmp_path, tokenizer, caplog):
    books = tmp_path / "books"
    (books / "inner").mkdir(parents=True)
    for name in ("b.txt", "inner/c.txt", "a.txt", ".hidden.txt", "cover.jpg", "val.txt"):
        (books / name).write_text(f"text of {name}")
    texts = [f"text of {name}" for name in ("a.txt", "b.txt", "inner/c.txt")]
    flags = {"validation_file": (str(books / "val.txt"),)}
    for name in (books, books / "**" / "*.txt"):
        assert tokens_of(tmp_path, tokenizer, name, **flags) == encode(
            tokenizer, tiny.END.join(texts)
        )
    assert "skipped 1 file of unknown kind, such as cover.jpg" in caplog.text


def test_the_cache_inside_a_data_folder_is_not_data(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("Some text")
    for name in (tmp_path, tmp_path, tmp_path / "**"):
        corpus = load(tmp_path, tokenizer, name, cache="kept")
        assert flat(corpus.train.blocks) == encode(tokenizer, "Some text")


def test_repeats_and_likely_validation_files_in_training_are_named(tmp_path, tokenizer, caplog):
    for name in ("latest.txt", "part_test.txt"):
        (tmp_path / name).write_text("Some text")
    first = tmp_path / "latest.txt"
    load(tmp_path, tokenizer, first, tmp_path / "*.txt")
    assert "latest.txt is in the training data 2 times" in caplog.text
    assert "part_test.txt is trained on too" in caplog.text
    load(tmp_path, tokenizer, first, validation_file=(str(first),))
    assert "latest.txt is in both" in caplog.text


def test_a_data_set_folder_omits_validation_and_names_unused_files(tmp_path, tokenizer, caplog):
    folder = tmp_path / "set"
    folder.mkdir()
    for name in ("a.txt", "b.txt", "c.csv"):
        (folder / name).write_text(f"text\nof {name}")
    flags = {"dataset_name": str(folder), "validation_file": (str(folder / "b.txt"),)}
    corpus = load(tmp_path, tokenizer, evaluate=True, **flags)
    assert flat(corpus.train.blocks) == encode(tokenizer, "text\nof a.txt")
    assert "skipped 1 file that is in no split, such as c.csv" in caplog.text


def test_a_bad_last_file_stops_the_run_before_tokenizing(
    tmp_path, tokenizer, rows_file, chunks_mapped
):
    (tmp_path / "z.csv").write_text("a,b\nsome,words\n")
    with pytest.raises(UserError, match=r"z\.csv"):
        load(tmp_path, tokenizer, rows_file, tmp_path / "z.csv")
    assert not chunks_mapped


def test_local_data_sets(tmp_path, tokenizer):
    splits = {"train": ROWS[:50], "validation": ROWS[50:60], "test": ROWS[60:70]}
    tables = DatasetDict({name: Dataset.from_dict({"text": rows}) for name, rows in splits.items()})
    tables.save_to_disk(tmp_path / "saved")
    for name, table in tables.items():
        table.to_parquet(tmp_path / "shards" / f"{name}-00000-of-00001.parquet")
    for folder in ("saved", "shards"):
        corpus = load(tmp_path, tokenizer, dataset_name=str(tmp_path / folder), evaluate=True)
        assert flat(corpus.train.blocks) == encode_rows(tokenizer, splits["train"])
        assert flat(corpus.validation) == encode_rows(tokenizer, splits["validation"])
        assert str(tmp_path) not in json.dumps(corpus.description)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="--dataset_name"):
        load(tmp_path, tokenizer, dataset_name=str(tmp_path / "empty"))


@pytest.mark.parametrize("workers", [1, 3])
def test_tokens_do_not_depend_on_the_workers(
    tmp_path, tokenizer, rows_file, chunks_mapped, workers
):
    found = tokens_of(tmp_path, tokenizer, rows_file, preprocessing_num_workers=workers)
    assert found == encode_rows(tokenizer, ROWS)
    assert len(chunks_mapped) > 3


def test_the_cache_follows_content_tokenizer_and_options(tmp_path, tokenizer, chunks_mapped):
    path = tmp_path / "a.txt"
    path.write_text("one two\nthree")

    def run(file=path, tokenizer=tokenizer, **flags):
        chunks_mapped.clear()
        return load(tmp_path, tokenizer, file, **flags).fingerprint, bool(chunks_mapped)

    first, _ = run()
    assert run(shutil.copy(path, tmp_path / "moved.txt")) == (first, False)
    assert run(overwrite_cache=True) == (first, True)
    larger = tiny.tokenizer()
    larger.add_tokens(["three"])
    changed = [
        run(block_size=4),
        run(packing="isolated"),
        run(line_by_line=True),
        run(path, larger),
    ]
    stat = path.stat()
    path.write_text("one two\nthere")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed.append(run())
    assert [was_tokenized for _, was_tokenized in changed] == [False, False, True, True, True]
    assert len({first, *(fingerprint for fingerprint, _ in changed)}) == 6


def test_a_large_files_remembered_hash_follows_its_content(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("hfgpt2.data.read.sources._REHASH_BELOW_BYTES", 0)
    for text in ("first text", "first text", "another text"):
        (tmp_path / "a.txt").write_text(text)
        assert tokens_of(tmp_path, tokenizer, tmp_path / "a.txt") == encode(tokenizer, text)


def test_a_cut_cache_file_is_made_again(tmp_path, tokenizer, rows_file):
    expected = tokens_of(tmp_path, tokenizer, rows_file)
    (cached,) = tmp_path.glob(".cache/**/tokens-*.bin")
    assert cached.stat().st_size == 2 * len(expected)
    os.truncate(cached, 100)
    assert tokens_of(tmp_path, tokenizer, rows_file) == expected


def test_ranks_tokenize_once_even_when_told_to_overwrite(
    tmp_path, rows_file, chunks_mapped, monkeypatch
):
    load(tmp_path / "alone", tiny.tokenizer(), rows_file)
    once = len(chunks_mapped)
    monkeypatch.setenv("WORLD_SIZE", "3")

    def rank(_):
        return tokens_of(tmp_path, tiny.tokenizer(), rows_file, overwrite_cache=True)

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(rank, range(3))) == [encode_rows(tiny.tokenizer(), ROWS)] * 3
    assert len(chunks_mapped) == 2 * once
    with pytest.raises(UserError, match="hfgpt2 prepare"):
        load(tmp_path, tiny.tokenizer(), "-")


def test_the_caches_record_has_only_the_counts_of_its_version(tmp_path, tokenizer, text_file):
    load(tmp_path, tokenizer, text_file)
    (record,) = (tmp_path / ".cache").rglob("tokens-*.json")
    counts = json.loads(record.read_text())["tally"]
    assert counts.keys() == {"documents", "skipped", "markers", "columns"}
