"""The whole command on a card, through DeepSpeed."""

import sys

import pytest

from tests.support import launch, runs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("engine", "precision"),
    [("zero2", "fp32"), ("zero2", "auto"), ("zero2_offload", "fp16"), ("zero3_offload", "auto")],
)
def test_follows_a_plain_loop_and_resumes(model_dir, text_file, tmp_path, engine, precision):
    # A scale that overflows would skip updates, which the plain loop does not.
    config = launch.read_json(launch.ROOT / "ds_configs" / f"{engine}.json")
    config["fp16"]["initial_scale_power"] = 8
    more = [
        *("--deepspeed", runs.write_json(tmp_path / "ds.json", config), "--precision", precision),
        *("--train_sampling_strategy", "sequential", "--save_steps", 5),
    ]
    resume = ("--resume_from_checkpoint", tmp_path / "whole" / "checkpoint-5")
    expected = runs.plain_loop(model_dir, text_file).losses
    for out, extra in ((tmp_path / "whole", ()), (tmp_path / "resumed", resume)):
        words = runs.flags(model_dir, text_file, out, *more, *extra)
        launch.run_command(sys.executable, "-m", "hfgpt2", *words, gpu=True).ok()
        assert "CPU" not in launch.read_json(out / "run.json")["hardware"]
        tolerance = 1e-3 if precision == "fp32" else 2e-2
        assert runs.history(out, "loss") == pytest.approx(expected, abs=tolerance)


def test_fp16_without_deepspeed_evaluates_and_samples(model_dir, text_file, tmp_path):
    more = ("--precision", "fp16", "--do_eval", "--sample_tokens", 5)
    words = runs.flags(model_dir, text_file, tmp_path, *more)
    done = launch.run_command(sys.executable, "-m", "hfgpt2", *words, gpu=True).ok()
    results = launch.read_json(tmp_path / "all_results.json")
    assert results["eval_loss"] < results["initial_eval_loss"]
    assert "sample:" in done.stdout
