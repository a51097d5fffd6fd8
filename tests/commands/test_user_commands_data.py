"""Command lines that users bring with their token files, unchanged, on small stand-in models."""

import json

import numpy as np
import pytest

from tests.support import launch, tiny
from tests.support.corpora import documents, encode_rows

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


def stand_in(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_gpt_neo_trains_on_pretokenized_rows(tmp_path, tokenizer):
    model = tiny.gpt_neo(max_position_embeddings=2048)
    stand_in(model, tokenizer, tmp_path / "EleutherAI/gpt-neo-2.7B")
    rows = np.random.default_rng(0).integers(0, tiny.VOCAB, (17, 2049), "<u2")
    rows.tofile(tmp_path / "fb-2048.map")
    (tmp_path / "validation.csv").write_text("text\nSome words.\n")
    zero = {"fp16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}}
    (tmp_path / "ds_config_gptneo.json").write_text(json.dumps(zero))
    outcome = launch.run(*GPT_NEO_COMMAND.split(), ranks=4, cwd=tmp_path).ok()
    assert "17 blocks of 2,048; skipped 17 tokens" in outcome.stderr
    assert launch.read_json(tmp_path / "finetuned/trainer_state.json")["global_step"] == 2


@pytest.mark.parametrize("writer", ["nanoGPT", "prepare"])
def test_bin_files_train_under_the_older_flag_names(tmp_path, tokenizer, writer):
    stand_in(tiny.gpt2(), tokenizer, tmp_path / "openai-community/gpt2")
    rows = documents(300)
    if writer == "nanoGPT":
        for name, part in {"train.bin": rows[:280], "val.bin": rows[280:]}.items():
            np.array(encode_rows(tokenizer, part), "<u2").tofile(tmp_path / name)
    else:
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        launch.run("prepare", "--train_file", "rows.json", "--output_dir", ".", cwd=tmp_path).ok()
    launch.run(*NANOGPT_FILES_COMMAND.split(), cwd=tmp_path).ok()
    out = tmp_path / "checkpoint/baseline"
    tokens = (tmp_path / "train.bin").stat().st_size // 2
    assert launch.read_json(out / "trainer_state.json")["global_step"] == -(-tokens // (64 * 16))
    assert launch.read_json(out / "all_results.json")["eval_loss"] < np.log(tiny.VOCAB) + 0.1
