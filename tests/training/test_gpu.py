"""The whole command on a card."""

import sys

import pytest
import torch

from tests.support import launch, runs

pytestmark = pytest.mark.gpu
IN_ORDER = ("--train_sampling_strategy", "sequential")
HALVES = ("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2)
GRAPH, ENGINE = ("--cuda_graphs", "true"), ("--keep_deepspeed_engine", "true")


def train(model, text, out, *more, cards=1):
    start = [sys.executable]
    if cards > 1:
        if torch.cuda.device_count() < cards:
            pytest.skip(f"needs {cards} cards")
        start += ["-m", "torch.distributed.run", "--nproc_per_node", cards]
        start += ["--master_port", launch.free_port()]
    done = launch.run_command(
        *start, "-m", "hfgpt2", *runs.flags(model, text, out, *more), gpu=True
    )
    done.ok()
    assert "CPU" not in launch.read_json(out / "run.json")["hardware"]
    return done


def assert_follows(out, model, text, precision):
    expected = runs.plain_loop(model, text)
    tolerance = 1e-3 if precision == "fp32" else 2e-2
    assert runs.history(out, "loss") == pytest.approx(expected.losses, abs=tolerance)
    assert runs.history(out, "grad_norm") == pytest.approx(expected.norms, rel=5 * tolerance)


@pytest.mark.parametrize(
    ("engine", "precision", "more", "cards"),
    [
        ("none", "auto", (*GRAPH, *HALVES), 1),
        ("zero1", "fp32", (*GRAPH, *HALVES), 1),
        ("zero2", "auto", (*GRAPH, *HALVES), 1),
        ("zero2", "fp16", ("--cuda_graphs", "false", *HALVES), 1),
        ("zero1", "fp16", (*GRAPH, *ENGINE, *HALVES), 1),
        ("zero2", "auto", (*GRAPH, *ENGINE, *HALVES), 1),
        ("zero3", "auto", (), 1),
        ("zero2_offload", "fp16", (), 1),
        ("zero3_offload", "auto", (), 1),
        ("none", "fp16", (*GRAPH, "--per_device_train_batch_size", 2), 2),
        ("zero2", "auto", (*GRAPH, *HALVES, "--per_device_train_batch_size", 1), 2),
        ("zero3", "auto", ("--per_device_train_batch_size", 2), 2),
        ("pipeline", "auto", ("--pipeline_stages", 2, *HALVES), 2),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else None,
)
def test_follows_a_plain_loop_and_resumes(
    model_dir, text_file, tmp_path, engine, precision, more, cards
):
    flags = ["--deepspeed", engine, "--precision", precision, *IN_ORDER, "--save_steps", 5, *more]
    resume = ("--resume_from_checkpoint", tmp_path / "whole" / "checkpoint-5")
    for out, extra in ((tmp_path / "whole", ()), (tmp_path / "resumed", resume)):
        done = train(model_dir, text_file, out, *flags, *extra, cards=cards)
        assert ("Replaying" in done.stderr) == (more[:2] == GRAPH), done.stderr
        assert "on one GPU" not in done.stderr or torch.cuda.device_count() > cards
        assert_follows(out, model_dir, text_file, precision)


def test_packed_documents_with_dropout_resume_bit_for_bit(dropout_model, tmp_path):
    """At this length attention's backward pass has no sums in varying order. Each epoch ends in a
    short batch, and each evaluation gives the graph's memory back."""
    rows = [{"text": "for x in y: " * (1 + number % 4)} for number in range(23)]
    data = runs.write_json(tmp_path / "rows.json", rows)
    flags = ["--deepspeed", "zero2", "--precision", "auto", "--packing", "isolated", *GRAPH]
    flags += ["--save_steps", 5, "--eval_steps", 3, "--validation_file", data]
    resume = ("--resume_from_checkpoint", tmp_path / "whole" / "checkpoint-5")
    assert "Replaying" in train(dropout_model, data, tmp_path / "whole", *flags).stderr
    train(dropout_model, data, tmp_path / "resumed", *flags, *resume)
    assert runs.same_weights(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize(
    "more",
    [("--precision", "fp16"), ("--deepspeed", "zero2", "--precision", "auto", "--lora_rank", 4)],
    ids=["fp16", "lora"],
)
def test_evaluates_and_samples(model_dir, text_file, tmp_path, more):
    done = train(model_dir, text_file, tmp_path, *more, *GRAPH, "--do_eval", "--sample_tokens", 5)
    results = launch.read_json(tmp_path / "all_results.json")
    assert results["eval_loss"] < results["initial_eval_loss"]
    assert "sample:" in done.stdout and "Replaying" in done.stderr
