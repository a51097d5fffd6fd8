"""A run that leaves the model worse says so, and names the cause that its figures show."""

import json
import math

import pytest

import hfgpt2
from hfgpt2.training.reporting.verdict import Course
from tests.support import launch, runs


def verdict(scores, losses, **more):
    evaluations = [
        {"eval_loss": loss, "eval_perplexity": math.exp(loss), "step": 10 * at}
        for at, loss in enumerate(scores)
    ]
    log = [*evaluations, *({"loss": loss} for loss in losses)]
    usual = {"learning_rate": 5e-5, "has_adapter": False, "is_held_out": True}
    usual |= {"has_repeated": False, "metric": "eval_loss", "greater_is_better": False}
    ends = (evaluations[0], evaluations[-1]) if scores else (None, None)
    return Course(*ends, log, **usual | more).verdict()


@pytest.mark.parametrize(
    ("scores", "losses", "more", "phrase"),
    [
        ([4.29, 6.33], [9, 7, 6.4], {}, "from 72.97 to 561.16. It does badly on the training"),
        ([4, 6], [4, 9, 6], {"is_held_out": False}, "5e-05 is probably too high: try 5e-06"),
        ([4, 6], [4, 2, 1], {"has_repeated": True, "learning_rate": 1e-3}, "by heart. Make fewer"),
        ([4, 3, 6], [4, 1], {"has_repeated": True}, "best at step 10, with 20.09"),
        ([4, 6], [4, 3], {"learning_rate": 1e-3}, "0.001 is probably too high"),
        ([4, 6], [4, 3], {"learning_rate": 1e-3, "has_adapter": True}, "held-out part probably"),
        # The training data is the harder text, and is being learned well.
        ([3, 3.5], [6, 5], {"is_held_out": False}, "validation data probably differs"),
        ([4, 6], [], {}, "made the model worse"),
        ([], [4, 9, 6], {}, "training loss rose from 4.00 to 6.00"),
    ],
)
def test_the_cause_follows_from_the_figures(scores, losses, more, phrase):
    assert phrase in verdict(scores, losses, **more)


@pytest.mark.parametrize(
    ("scores", "losses"), [([4, 9, 3], [4, 9]), ([4, 4.02], [4]), ([], [4, 4.5]), ([], [])]
)
def test_a_run_that_did_no_harm_draws_no_note(scores, losses):
    assert verdict(scores, losses) is None


def test_a_classifier_is_judged_by_its_accuracy():
    def of(accuracy):
        log = [{"eval_loss": 0.5, "eval_accuracy": 0.8}]
        log.append({"eval_loss": 0.9, "eval_accuracy": accuracy})
        return Course(*log, log, "eval_accuracy", True, 5e-5, False, True, True).verdict()

    assert of(0.85) is None
    assert "accuracy went from 80.00% to 70.00%" in of(0.7)


def test_the_note_is_the_last_line_and_stays_with_the_results(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path, "--learning_rate", 1, "--max_steps", 2)
    for _ in ("trained", "already finished"):
        done = launch.run(*words, "--do_eval", "--json").ok()
        warning = json.loads(done.stdout)["warning"]
        assert "--learning_rate 1 is probably too high" in warning
        assert done.stderr.endswith(f"note: {warning}\n")


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_that_learns_its_data_by_heart_is_told_so(model_dir, text_file, tmp_path, streaming):
    run = hfgpt2.train(
        model_name_or_path=model_dir,
        output_dir=tmp_path,
        train_data=text_file.read_text().split("\n\n"),
        streaming=streaming,
        block_size=8,
        max_train_samples=1,
        max_steps=25,
        learning_rate=2e-2,
        sample_tokens=0,
        use_cpu=True,
    )
    assert "learned the training data by heart" in run.metrics["warning"]
