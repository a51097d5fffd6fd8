"""What a released hfgpt2 stored still opens. The folders here are frozen: add, never change."""

import shutil
from pathlib import Path

import pytest

from hfgpt2.training.resume.identity import changes
from tests.support import launch, runs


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
