"""What a released hfgpt2 stored still opens. The folders here are frozen: add, never change."""

import shutil
import signal
from pathlib import Path

import pytest

from hfgpt2.data.read import json_files
from hfgpt2.training.resume.identity import changes
from tests.support import faults, launch, runs
from tests.support.corpora import documents


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "run")


@pytest.mark.parametrize("resumes", [True, False])
def test_a_version_1_run_goes_as_it_did_in_its_own_release(stored, resumes):
    words = ("train", "--recipe", "recipe.yaml", "--resume_from_checkpoint", resumes)
    done = launch.run(*words, cwd=stored).ok()
    assert ("Resuming from out/checkpoint-3" in done.stderr) == resumes
    log = launch.read_json(stored / "unbroken_trainer_state.json")["log_history"]
    for key in ("loss", "eval_loss"):
        expected = [entry[key] for entry in log if key in entry]
        assert runs.history(stored / "out", key) == pytest.approx(expected, abs=1e-4)


def test_its_identity_is_that_of_a_full_fine_tune_of_a_causal_model(stored):
    identity = launch.read_json(stored / "out" / "checkpoint-3" / "run.json")["identity"]
    assert changes(identity, identity | {"--task": "mlm", "--lora_rank": 8}) == [
        "--task was clm, now mlm",
        "--lora_rank was 0, now 8",
    ]


def test_a_stream_that_guessed_its_column_resumes_once_the_column_is_named(model_dir, tmp_path):
    rows = [{"body": text, "meta": {"site": "home"}} for text in documents(60)]
    data = runs.write_json(tmp_path / "rows.json", rows)
    whole, stopped = (
        runs.flags(model_dir, data, tmp_path / name, "--streaming", "--max_steps", 3)
        for name in ("whole", "stopped")
    )
    launch.run(*stopped, before=_guess_and_stop)
    assert "Pick one with --text_column" in launch.run(*stopped).stderr
    assert "the training data" in launch.run(*stopped, "--text_column", "meta.site").stderr
    assert "Resuming from" in launch.run(*stopped, "--text_column", "body").ok().stderr
    launch.run(*whole, "--text_column", "body").ok()
    assert runs.same_weights(tmp_path / "whole", tmp_path / "stopped")


def _guess_and_stop():
    json_files.nested_paths = lambda _: []  # the first release did not look for nested text
    faults.signal_after_step(1, signal.SIGTERM)
