"""The data pipeline under the real commands, in real processes."""

import json
import signal
import sys
from functools import partial

import numpy as np
import pytest

from tests.support import launch
from tests.support.corpora import die_in_chunk, documents, encode, encode_rows

ROWS = documents(300)


@pytest.fixture
def rows_file(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    return tmp_path / "rows.json"


def test_prepare_continues_after_a_kill(tmp_path, model_dir, tokenizer, rows_file):
    words = ["prepare", "--train_file", rows_file, "--tokenizer_name", model_dir]
    words += ["--output_dir", tmp_path / "out", "--preprocessing_num_workers", 1]
    assert launch.run(*words, before=partial(die_in_chunk, 8)).code == -signal.SIGKILL
    assert not list(tmp_path.glob("out/*.bin"))
    assert "Continuing after" in launch.run(*words, before=partial(die_in_chunk, None)).ok().stderr
    files = [np.fromfile(tmp_path / "out" / name, "<u2") for name in ("train.bin", "val.bin")]
    assert np.concatenate(files).tolist() == encode_rows(tokenizer, ROWS)


def test_piped_text_is_utf8_in_any_locale(tmp_path, model_dir, tokenizer):
    (tmp_path / "a.txt").write_text("Café 語", encoding="utf-8")
    script = (
        'cat a.txt | "$0" -m hfgpt2 prepare --train_file - --output_dir . --tokenizer_name "$1"'
    )
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    launch.run_command("sh", "-c", script, sys.executable, model_dir, env=plain, cwd=tmp_path).ok()
    files = [np.fromfile(tmp_path / name, "<u2") for name in ("train.bin", "val.bin")]
    assert np.concatenate(files).tolist() == encode(tokenizer, "Café 語")


def test_a_new_model_trains_on_a_stream_with_its_own_tokenizer(tmp_path, rows_file):
    shape = "n_layer=1,n_head=2,n_embd=16,n_positions=32"
    launch.run(
        *("train", "--model_type", "gpt2", "--config_overrides", shape, "--train_tokenizer", 280),
        *("--train_file", rows_file, "--streaming", "--packing", "isolated", "--max_steps", 3),
        *("--output_dir", tmp_path / "out"),
        ranks=2,
    ).ok()
    config = launch.read_json(tmp_path / "out/config.json")
    assert (config["vocab_size"], config["eos_token_id"]) == (280, 0)
    assert launch.read_json(tmp_path / "out/all_results.json")["eval_loss"] < np.log(280) + 0.1
