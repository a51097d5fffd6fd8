"""The data pipeline under the real commands, in real processes."""

import json
import signal
import sys
from functools import partial

import numpy as np
import pytest

from tests.support import launch, runs, tiny
from tests.support.corpora import die_in_chunk, documents, encode, encode_rows

ROWS = documents(300)

GPT_NEO_COMMAND = """train --deepspeed ds_config_gptneo.json
    --model_name_or_path EleutherAI/gpt-neo-2.7B --model_type gpt_neo --do_train --fp16
    --overwrite_cache --overwrite_output_dir --output_dir finetuned --validation_file validation.csv
    --num_train_epochs 1 --gradient_accumulation_steps 2 --per_device_train_batch_size 2
    --use_fast_tokenizer False --learning_rate 5e-06 --save_total_limit 1 --save_steps 400
    --save_strategy steps --block_size 2048 --seed 5 --warmup_steps 10 --max_train_samples 99200
    --train_file fb-2048.map"""
NANOGPT_FILES_COMMAND = """train --run_type baseline --train_data_path train.bin
    --val_data_path val.bin --checkpoint_path checkpoint --epochs 1
    --train_micro_batch_size_per_gpu 4 --gradient_accumulation_steps 4"""


@pytest.fixture
def rows_file(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    return tmp_path / "rows.json"


def stand_in(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_gpt_neo_trains_on_pretokenized_rows(tmp_path, tokenizer):
    model = tiny.gpt_neo(max_position_embeddings=2048)
    stand_in(model, tokenizer, tmp_path / "EleutherAI/gpt-neo-2.7B")
    np.random.default_rng(0).integers(0, tiny.VOCAB, (9, 2049), "<u2").tofile(
        tmp_path / "fb-2048.map"
    )
    (tmp_path / "validation.csv").write_text("text\nSome words.\n")
    zero = {"fp16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}}
    runs.write_json(tmp_path / "ds_config_gptneo.json", zero)
    outcome = launch.run(*GPT_NEO_COMMAND.split(), ranks=2, cwd=tmp_path).ok()
    assert "9 blocks of 2,048; skipped 9 tokens" in outcome.stderr
    assert launch.read_json(tmp_path / "finetuned/trainer_state.json")["global_step"] == 2


def test_prepared_files_train_under_the_older_flag_names(tmp_path, tokenizer, rows_file):
    stand_in(tiny.gpt2(), tokenizer, tmp_path / "openai-community/gpt2")
    launch.run("prepare", "--train_file", rows_file, "--output_dir", ".", cwd=tmp_path).ok()
    launch.run(*NANOGPT_FILES_COMMAND.split(), cwd=tmp_path).ok()
    out = tmp_path / "checkpoint/baseline"
    tokens = launch.read_json(tmp_path / "train.bin.json")["tokens"]
    assert launch.read_json(out / "trainer_state.json")["global_step"] == -(-tokens // (64 * 16))
    assert launch.read_json(out / "all_results.json")["eval_loss"] < np.log(tiny.VOCAB) + 0.1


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
