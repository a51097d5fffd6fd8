"""What a run leaves in its folder, and what it refuses to touch."""

import shutil
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import faults, launch, runs, tiny


@pytest.mark.parametrize(
    ("ranks", "engine"), [(None, "baseline"), (2, "zero2"), (2, "zero3"), (1, "zero3_offload")]
)
def test_at_learning_rate_zero_bf16_saves_the_loaded_weights(
    model_dir, text_file, tmp_path, ranks, engine
):
    more = ("--deepspeed", engine, "--precision", "bf16", "--learning_rate", 0, "--max_steps", 2)
    words = runs.flags(model_dir, text_file, tmp_path, *more, "--gradient_checkpointing")
    launch.run(*words, ranks=ranks).ok()
    assert runs.same_weights(tmp_path, model_dir)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert (model.config.use_cache, model.dtype) == (True, torch.float32)


def test_added_tokens_are_trained_and_saved(model_dir, tmp_path):
    (tmp_path / "chat.txt").write_text("<|user|> hello there\n" * 50)
    more = ("--add_tokens", "<|user|>", "--deepspeed", "zero3", "--max_steps", 2)
    launch.run(*runs.flags(model_dir, tmp_path / "chat.txt", tmp_path / "out", *more), ranks=2).ok()
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("<|user|>").input_ids == [tiny.VOCAB]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size > tiny.VOCAB


def test_only_our_own_files_are_overwritten_and_only_when_asked(model_dir, text_file, tmp_path):
    theirs = ["notes.txt", "README.md", "checkpoint-7/weights.bin"]
    (tmp_path / "checkpoint-7").mkdir()
    for name in theirs:
        (tmp_path / name).write_text("mine")
    words = runs.flags(model_dir, text_file, tmp_path, "--max_steps", 2)
    launch.run(*words).refused("not empty", "--overwrite_output_dir")
    launch.run(*words, "--overwrite_output_dir").ok()

    other = [*words, "--seed", 1, "--max_steps", 3]
    launch.run(*other).refused("--seed was 42, now 1")
    launch.run(*other, "--overwrite_output_dir").ok()
    assert sorted(p.name for p in tmp_path.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-7"]
    assert [(tmp_path / name).read_text() for name in theirs] == ["mine"] * 3


def test_two_runs_cannot_share_a_folder(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path)
    first = launch.start(*words, before=partial(faults.signal_after_step, 2, signal.SIGSTOP))
    try:
        first.wait_for(lambda: "step 1:" in first.read())
        launch.run(*words, "--overwrite_output_dir").refused("another run is using it")
    finally:
        first.kill()


def test_a_non_finite_loss_stops_the_run_and_keeps_good_checkpoints(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path, "--save_steps", 2, "--deepspeed", "zero2")
    done = launch.run(*words, ranks=2, before=partial(faults.poison_weights_after_step, 3))
    assert done.code == 1
    assert "the loss is nan at step 4" in done.stderr
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-2"]
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("more", [(), ("--do_eval",), ("--save_steps", 3, "--max_steps", 5)])
def test_weights_that_an_update_broke_are_never_saved(model_dir, text_file, tmp_path, more):
    words = runs.flags(model_dir, text_file, tmp_path, "--max_steps", 3, *more)
    done = launch.run(*words, before=partial(faults.poison_weights_after_step, 3))
    assert done.code == 1
    assert "diverged" in done.stderr
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_run_whose_updates_all_overflow_fails(model_dir, text_file, tmp_path):
    config = '{"zero_optimization": {"stage": 2}, "fp16": {"initial_scale_power": 32}}'
    more = ("--deepspeed", config, "--precision", "fp16", "--max_steps", 3)
    done = launch.run(*runs.flags(model_dir, text_file, tmp_path, *more), before=faults.allow_fp16)
    assert done.code == 1
    assert "overflow skipped all 3 updates" in done.stderr
    assert not list(tmp_path.rglob("*.safetensors"))


def test_overflows_inside_a_fused_optimizer_are_seen(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path, "--fp16", "--precision", "fp16")
    done = launch.run(*words, before=partial(faults.scale_losses_without_deepspeed, 32)).ok()
    assert "step 1 made no update" in done.stderr
    skipped = launch.read_json(tmp_path / "all_results.json")["train_skipped_steps"]
    assert runs.history(tmp_path, "learning_rate")[skipped] == runs.RATE


def test_a_sample_that_fails_costs_no_results(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path / "out", "--sample_tokens", 2)
    assert "there is no sample" in launch.run(*words, before=faults.break_generation).ok().stderr
    assert launch.read_json(tmp_path / "out" / "run.json")["status"] == "finished"


def test_a_checkpoint_from_a_later_release_asks_for_an_upgrade(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path / "out", "--max_steps", 1)
    launch.run(*words).ok()
    checkpoint = shutil.move(tmp_path / "out" / "checkpoint-1", tmp_path)
    manifest = tmp_path / "checkpoint-1" / "manifest.json"
    runs.write_json(manifest, launch.read_json(manifest) | {"version": 99})
    launch.run(*words, "--resume_from_checkpoint", checkpoint).refused("Upgrade hfgpt2")
