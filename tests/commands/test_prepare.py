import errno
import io
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hfgpt2.commands.prepare import main
from hfgpt2.data.store import prepared, tokenizing
from hfgpt2.errors import RunError, UserError
from tests.support import tiny
from tests.support.corpora import documents, encode, encode_rows, flat, load

ROWS = documents(200)
JSONL = "".join(json.dumps({"text": row}) + "\n" for row in ROWS)


@pytest.fixture
def rows_file(tmp_path):
    (tmp_path / "rows.jsonl").write_text(JSONL)
    return tmp_path / "rows.jsonl"


@pytest.fixture
def prepare(tmp_path, model_dir):
    def prepare(*words, out="out", tokenizer=model_dir):
        flags = ["--output_dir", tmp_path / out, "--cache_dir", tmp_path / "cache"]
        flags += ["--tokenizer_name", tokenizer] if tokenizer else []
        main(list(map(str, [*flags, "--train_file", *words])))
        return tmp_path / out

    return prepare


def ids_in(folder, dtype="<u2"):
    files = [folder / name for name in ("train.bin", "val.bin") if (folder / name).exists()]
    return [id_ for file in files for id_ in np.fromfile(file, dtype).tolist()]


def test_prepare_gives_what_train_would_and_stores_it_once(
    prepare, rows_file, tmp_path, tokenizer, capsys
):
    out = prepare(rows_file, "--json")
    assert ids_in(out) == encode_rows(tokenizer, ROWS)
    names = ["train.bin", "train.bin.json", "val.bin", "val.bin.json"]
    assert sorted(path.name for path in out.iterdir()) == names
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/*/*")) < 100
    printed = json.loads(capsys.readouterr().out)
    assert printed["val.bin"] == json.loads((out / "val.bin.json").read_text())
    assert str(tmp_path) not in json.dumps(printed)

    direct = load(tmp_path, tokenizer, rows_file, evaluate=True)
    stored = load(tmp_path, tokenizer, dataset_name=str(out), evaluate=True)
    assert flat(stored.train.blocks) == flat(direct.train.blocks)
    assert flat(stored.validation) == flat(direct.validation)
    assert stored.description["train_documents"] == direct.description["train_documents"]
    with pytest.raises(UserError, match="--dataset_name"):
        load(tmp_path, tokenizer, out)


def test_standard_input_and_token_files_are_merged(prepare, tmp_path, tokenizer, monkeypatch):
    np.save(tmp_path / "ids.npy", [7, 8, 9])
    (tmp_path / "a.txt").write_text("A text")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(JSONL.encode())))
    out = prepare(tmp_path / "a.txt", tmp_path / "ids.npy", "-", "--validation_split_percentage", 0)
    expected = [*encode_rows(tokenizer, ["A text"]), 7, 8, 9, *encode_rows(tokenizer, ROWS)]
    assert ids_in(out) == expected
    assert not (out / "val.bin").exists()


def test_the_same_file_may_serve_both_parts(prepare, rows_file, tokenizer):
    out = prepare(rows_file, "--validation_file", rows_file)
    assert ids_in(out) == encode_rows(tokenizer, ROWS) * 2


def test_rows_keep_their_length(prepare, tmp_path, tokenizer):
    np.arange(200, dtype="<u2").tofile(tmp_path / "a.map")
    out = prepare(tmp_path / "a.map", "--row_length", 10)
    assert len(load(tmp_path, tokenizer, out / "train.bin").train.blocks) == 19


def test_other_data_is_not_overwritten_unasked(prepare, rows_file, text_file, tokenizer):
    out = prepare(rows_file)
    written = (out / "train.bin").stat().st_mtime_ns
    assert (prepare(rows_file) / "train.bin").stat().st_mtime_ns == written
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        prepare(text_file)
    prepare(text_file, "--overwrite_output_dir", "--validation_split_percentage", 0)
    assert ids_in(out) == encode(tokenizer, tiny.prose(12_000))


@pytest.mark.parametrize(("name", "out"), [("", ""), ("", "tokens"), ("*", ""), ("**", "tokens")])
def test_a_second_run_does_not_read_the_firsts_output(prepare, tmp_path, name, out):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").write_text(JSONL)
    flags = [tmp_path / "data" / name, "--add_tokens", "<|user|>", "--overwrite_output_dir"]
    first = ids_in(prepare(*flags, out=f"data/{out}"))
    assert ids_in(prepare(*flags, "--overwrite_cache", out=f"data/{out}")) == first


def test_anothers_tokenizer_is_not_overwritten_unasked(prepare, rows_file, tmp_path, tokenizer):
    tokenizer.save_pretrained(tmp_path / "out")
    with pytest.raises(UserError, match=r"holds a tokenizer.*--overwrite_output_dir"):
        prepare(rows_file, "--add_tokens", "<|user|>")


def test_an_interrupted_run_leaves_no_token_file_and_continues(
    prepare, rows_file, tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizing, "SAVE_EVERY_SECONDS", 0)
    firsts, real = [], tokenizing._map_chunk

    def fail_once(chunk, encoder):
        firsts.append(chunk[0].text)
        if len(firsts) == 6:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(chunk, encoder)

    monkeypatch.setattr(tokenizing, "_map_chunk", fail_once)
    with pytest.raises(RunError, match="No space left"):
        prepare(rows_file, "--preprocessing_num_workers", 1)
    assert ids_in(tmp_path / "out") == []
    (partial,) = tmp_path.glob("out/.preparing/*.partial")
    with partial.open("ab") as file:
        file.write(b"half a write")
    assert ids_in(prepare(rows_file)) == encode_rows(tokenizer, ROWS)
    assert [firsts.count(text) for text in firsts[:6]] == [1, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("dying_write", [0, 1])
def test_a_kill_while_the_files_take_their_names_is_mended(
    prepare, rows_file, tmp_path, tokenizer, monkeypatch, dying_write
):
    writes, real = iter(range(9)), prepared.write_json

    def write_and_die(*args):
        real(*args)
        if next(writes) == dying_write:
            raise KeyboardInterrupt

    monkeypatch.setattr(prepared, "write_json", write_and_die)
    with pytest.raises(KeyboardInterrupt):
        prepare(rows_file)
    assert not (tmp_path / "out" / "train.bin").exists()
    assert ids_in(prepare(rows_file)) == encode_rows(tokenizer, ROWS)


def test_too_little_disk_is_found_first(prepare, rows_file, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.delattr(tokenizing, "_map_chunk")
    with pytest.raises(UserError, match="Make room"):
        prepare(rows_file)


def test_the_sidecar_guards_the_file(prepare, rows_file, tmp_path):
    out = prepare(rows_file)
    extended = tiny.tokenizer()
    extended.add_tokens(["<|user|>"])
    assert (
        flat(load(tmp_path, extended, out / "train.bin").train.blocks)
        == ids_in(out)[: (out / "train.bin").stat().st_size // 2]
    )
    other = prepare(rows_file, "--train_tokenizer", tiny.VOCAB, out="other", tokenizer=None)
    with pytest.raises(UserError, match="another tokenizer"):
        load(tmp_path, extended, other / "train.bin")
    os.truncate(out / "train.bin", 100)
    with pytest.raises(UserError, match="cut off"):
        load(tmp_path, extended, out / "train.bin")
    for text, message in [('{"version": 3}', "newer hfgpt2"), ("{", "damaged")]:
        (out / "val.bin.json").write_text(text)
        with pytest.raises(UserError, match=message):
            load(tmp_path, extended, out / "val.bin")


def test_a_large_vocabulary_gets_32_bits(prepare, tmp_path):
    backend = Tokenizer(models.WordLevel({str(n): n for n in range(70_000)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    wide = PreTrainedTokenizerFast(tokenizer_object=backend)
    wide.save_pretrained(tmp_path / "wide")
    (tmp_path / "a.txt").write_text("1 65536 2 69999")
    out = prepare(tmp_path / "a.txt", tokenizer=tmp_path / "wide")
    assert ids_in(out, "<u4") == [1, 65_536, 2, 69_999]
    assert flat(load(tmp_path, wide, out / "val.bin").train.blocks) == ids_in(out, "<u4")[-2:]


def test_a_learned_tokenizer_is_repeatable_and_saved_with_its_tokens(prepare, tmp_path):
    text = f"Съешь же ещё этих мягких булок.{tiny.END}да выпей чаю\n" * 30
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    flags = [tmp_path / "a.txt", "--train_tokenizer", 290]
    out = prepare(*flags, tokenizer=None)
    learned = AutoTokenizer.from_pretrained(out)
    assert len(learned) == 290
    assert learned.decode(ids_in(out)) == text
    assert ids_in(out).count(learned.eos_token_id) == 30
    assert not any("endof" in token for token in learned.get_vocab() if token != tiny.END)
    assert learned.decode(encode(learned, "unseen 語")) == "unseen 語"
    assert flat(load(tmp_path, learned, out / "val.bin").train.blocks)
    again = prepare(*flags, "--overwrite_cache", out="again", tokenizer=None)
    assert (again / "tokenizer.json").read_text() == (out / "tokenizer.json").read_text()
    with pytest.raises(UserError, match="learns from text"):
        prepare(out / "train.bin", "--train_tokenizer", 290, tokenizer=None)
    with pytest.raises(UserError, match="--tokenizer_name"):
        prepare(*flags)


@pytest.mark.parametrize(
    ("words", "message"), [([], "--output_dir"), (["--output_dir", "x"], "--train_file")]
)
def test_missing_flags(words, message):
    with pytest.raises(UserError, match=message):
        main(words)
