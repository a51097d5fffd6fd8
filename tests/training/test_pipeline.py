"""A pipeline is the same run: the same maths, evaluation, checkpoints and saved model."""

import json
import shutil
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import families, faults, launch, runs, tiny

IN_ORDER = ("--train_sampling_strategy", "sequential")
slow = partial(pytest.param, marks=pytest.mark.slow)
TIMED = '{"wall_clock_breakdown": true, "flops_profiler": {"enabled": true}}'
OFFLOADED = '{"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}}'


def words(model, text, out, *more, stages=2, replicas=1):
    return [
        *runs.flags(model, text, out, "--deepspeed", "pipeline", "--pipeline_stages", stages),
        *("--gradient_accumulation_steps", 2),
        *("--per_device_train_batch_size", runs.GLOBAL_BATCH // 2 // replicas),
        *more,
    ]


def saved(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("stages", "replicas", "more"),
    [
        (2, 2, ("--checkpointing", "full")),
        (3, 1, ("--deepspeed", "baseline")),
        (2, 1, ("--deepspeed", TIMED)),
        slow(2, 2, ("--deepspeed", OFFLOADED)),
        slow(2, 2, ("--deepspeed", "zero3")),
        slow(2, 1, ("--deepspeed", "", "--attention", "sdpa", "--fused_kernels", "false")),
    ],
)
def test_follows_a_plain_loop(model_dir, text_file, tmp_path, stages, replicas, more):
    command = words(
        model_dir, text_file, tmp_path, *IN_ORDER, *more, stages=stages, replicas=replicas
    )
    done = launch.run(*command, ranks=stages * replicas).ok()
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)
    assert f"at ZeRO stage 1, in {stages} pipeline stages" in done.stderr
    assert "UserWarning" not in done.stderr
    assert launch.read_json(tmp_path / "run.json")["global_batch"] == runs.GLOBAL_BATCH


@pytest.mark.parametrize(
    "build",
    [
        partial(
            tiny.gpt2, n_layer=5, scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False
        ),
        slow(tiny.gpt_neo),
        partial(families.build, "gemma3"),
        *(slow(partial(families.build, name)) for name in ("llama", "qwen2", "neox", "bigcode")),
    ],
)
def test_other_models_with_a_zero2_json_and_a_short_last_batch(
    tokenizer, text_file, tmp_path, build
):
    model, out = saved(build(), tokenizer, tmp_path / "model"), tmp_path / "out"
    more = (*IN_ORDER, "--deepspeed", "zero2", "--max_train_samples", 9)
    done = launch.run(*words(model, text_file, out, *more), ranks=2).ok()
    assert "using ZeRO stage 1, not 2: a pipeline needs whole gradients" in done.stderr
    runs.assert_follows_plain_loop(out, model, text_file, blocks=9)


def test_a_new_model_on_isolated_documents_gives_the_results_of_one_process(
    model_dir, text_file, tmp_path
):
    def results(out, *more, ranks):
        command = words(model_dir, text_file, tmp_path / out, *more)
        command[1] = "--config_name"
        data = ("--line_by_line", "--packing", "isolated", "--per_device_eval_batch_size", 5)
        counted = ("--include_num_input_tokens_seen", "--sample_tokens", 5, "--json")
        counted += ("--neftune_noise_alpha", 5)
        done = launch.run(*command, *data, *counted, "--do_eval", ranks=ranks).ok()
        state = launch.read_json(tmp_path / out / "trainer_state.json")
        return json.loads(done.stdout) | {"seen": state["num_input_tokens_seen"]}

    alone = results("alone", "--pipeline_stages", 1, "--deepspeed", "zero1", ranks=1)
    staged = results("staged", ranks=2)
    assert staged.keys() == alone.keys() and staged["sample"] == alone["sample"]
    for key in ("initial_eval_loss", "eval_loss", "eval_accuracy", "train_loss", "total_flos"):
        assert staged[key] == pytest.approx(alone[key], rel=1e-5), key
    for key in ("eval_tokens", "train_tokens", "seen"):
        assert staged[key] == alone[key], key
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "staged", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize(("replicas", "precision"), [(1, "bf16"), slow(2, "fp32"), slow(2, "bf16")])
def test_a_killed_run_ends_bit_for_bit_the_same(
    dropout_model, text_file, tmp_path, replicas, precision
):
    def run(out, **options):
        more = ("--precision", precision, "--save_steps", 4, "--eval_steps", 3)
        best = ("--load_best_model_at_end", "--max_eval_samples", 3)
        command = words(dropout_model, text_file, tmp_path / out, *more, *best, replicas=replicas)
        return launch.run(*command, ranks=2 * replicas, **options)

    run("whole").ok()
    assert run("broken", before=partial(faults.signal_after_step, 5, signal.SIGKILL)).code < 0
    assert "checkpoint-4" in run("broken").ok().stderr
    assert runs.same_weights(tmp_path / "whole", tmp_path / "broken")
    for key in ("loss", "grad_norm", "eval_loss"):
        assert runs.history(tmp_path / "broken", key) == runs.history(tmp_path / "whole", key)


def test_checkpoints_pass_between_a_pipeline_and_zero(model_dir, text_file, tmp_path):
    staged = words(model_dir, text_file, tmp_path, *IN_ORDER)
    sharded = [*staged, "--deepspeed", "zero3", "--pipeline_stages", 1]
    for command, step in ((staged, 3), (sharded, 6)):
        stop = partial(faults.signal_after_step, step, signal.SIGTERM, 1)
        assert f"after step {step}" in launch.run(*command, ranks=2, before=stop).stderr
    launch.run(*staged, ranks=2).ok()
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)


@pytest.mark.slow
def test_fp16_skips_its_overflows_on_all_stages(model_dir, text_file, tmp_path):
    scaled = '{"fp16": {"initial_scale_power": 22, "hysteresis": 1}}'
    command = words(model_dir, text_file, tmp_path, "--deepspeed", scaled, "--precision", "fp16")
    launch.run(*command, ranks=2, before=faults.allow_fp16).ok()
    results = launch.read_json(tmp_path / "all_results.json")
    assert 0 < results["train_skipped_steps"] < runs.STEPS
    assert runs.history(tmp_path, "loss")[-1] < runs.history(tmp_path, "loss")[0]


@pytest.mark.slow
def test_a_time_budget_ends_the_run(model_dir, text_file, tmp_path):
    command = words(model_dir, text_file, tmp_path, "--max_steps", -1, "--time_budget", "30s")
    launch.run(*command, ranks=2).ok()
    assert runs.history(tmp_path, "learning_rate")[-1] < runs.RATE / 10


def test_the_plain_pytorch_scripts_optimized_command(model_dir, tmp_path):
    for name, size in (("train.bin", 1200), ("val.bin", 200)):
        torch.randint(tiny.VOCAB, (size,)).numpy().astype("<u2").tofile(tmp_path / name)
    shutil.copy(tiny.ROOT / "ds_configs" / "pipeline.json", tmp_path / "deepspeed_config.json")
    command = """train --run_type optimized --train_data_path train.bin --val_data_path val.bin
        --checkpoint_path checkpoint --epochs 1 --deepspeed_config deepspeed_config.json
        --pipeline_stages 2 --train_micro_batch_size_per_gpu 4 --gradient_accumulation_steps 4"""
    launch.run(*command.split(), "--model_name_or_path", model_dir, ranks=2, cwd=tmp_path).ok()
    record = launch.read_json(tmp_path / "checkpoint" / "optimized" / "run.json")
    assert (record["status"], record["global_batch"], record["steps"]) == ("finished", 16, 2)


@pytest.mark.parametrize(
    ("ranks", "more", "message"),
    [
        (1, (), "each stage needs a rank"),
        (2, ("--lora_rank", 2), "cannot be combined with --lora_rank"),
    ],
)
def test_refusals(model_dir, text_file, tmp_path, ranks, more, message):
    launch.run(*words(model_dir, text_file, tmp_path, *more), ranks=ranks).refused(message)
