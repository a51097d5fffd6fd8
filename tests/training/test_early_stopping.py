"""A run that has stopped improving ends at one step, with its best weights, restarted or not."""

import shutil
import signal
from functools import partial

import pytest
from transformers import TrainerControl, TrainerState, TrainingArguments

import hfgpt2
from hfgpt2.errors import UserError
from hfgpt2.settings.resolve import resolve
from hfgpt2.settings.run import SaveSettings
from hfgpt2.training.cadence import Cadence
from hfgpt2.training.resume.run_state import RunState
from tests.support import faults, launch, runs, tasks

# Asking for the highest loss makes the first evaluation, at step 2, the best.
PATIENT = (
    *("--eval_steps", 2, "--max_eval_samples", 2, "--greater_is_better"),
    *("--early_stopping_patience", 2),
)


@pytest.mark.parametrize(
    ("losses", "stop", "best"),
    [([3, 4, 5, 1], 3, 1), ([3, 4, 2, 4, 1, 4, 4, 0], 7, 5), ([3, 3, 3], 3, 1), ([3, 2, 4], 0, 2)],
)
def test_only_evaluations_in_a_row_use_up_the_patience(tmp_path, losses, stop, best):
    run, state, control = RunState(), TrainerState(), TrainerControl()
    args = TrainingArguments(tmp_path, metric_for_best_model="loss", use_cpu=True)
    save = SaveSettings(load_best_model_at_end=True, early_stopping_patience=2)
    cadence = Cadence(run, save, None)
    for step, loss in enumerate(losses, 1):
        run.whole_run.steps, run.evaluation_due = step, True
        run.last_evaluation = {"eval_loss": loss, "step": step}
        state.log_history.append(run.last_evaluation)
        cadence.on_evaluate(args, state, control, run.last_evaluation)
        if control.should_training_stop:
            break
    assert (run.step * control.should_training_stop, run.best_step) == (stop, best)


def test_restarts_change_nothing_and_more_patience_goes_on(dropout_model, text_file, tmp_path):
    def run(out, *more, **options):
        words = runs.flags(dropout_model, text_file, tmp_path / out, *PATIENT, *more)
        return launch.run(*words, **options)

    def ending(out):
        results = launch.read_json(tmp_path / out / "all_results.json")
        return results["train_steps"], results["best_step"], results.get("stopped_early")

    done = run("whole").ok()
    assert "Stopped early at step 6 of 10" in done.stderr
    assert "2, and the run stopped early" in done.stdout
    assert ending("whole") == (6, 2, True)
    assert runs.same_weights(tmp_path / "whole", tmp_path / "whole/checkpoint-2")
    assert "already finished" in run("whole").ok().stderr

    # Stopped with one evaluation counted, and the one that ends the run still due.
    assert run("broken", before=partial(faults.signal_after_step, 6, signal.SIGTERM)).code == 143
    # Killed after the last checkpoint, before the model was saved.
    shutil.copytree(tmp_path / "whole/checkpoint-6", tmp_path / "late/checkpoint-6")
    for out in ("broken", "late"):
        assert "Resuming" in run(out).ok().stderr
        assert ending(out) == (6, 2, True)
        assert runs.same_weights(tmp_path / out, tmp_path / "whole")
        for key in ("loss", "eval_loss"):
            assert runs.history(tmp_path / out, key) == runs.history(tmp_path / "whole", key)

    assert "Resuming" in run("whole", "--early_stopping_patience", 4).ok().stderr
    assert ending("whole") == (10, 2, None)  # the patience ran out with the steps


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3", "pipeline"])
def test_all_ranks_stop_together(model_dir, text_file, tmp_path, engine):
    words = runs.flags(model_dir, text_file, tmp_path, *PATIENT, "--deepspeed", engine)
    stop = partial(faults.signal_after_step, 5, signal.SIGTERM)
    assert launch.run(*words, ranks=2, before=stop).code == 143
    launch.run(*words, ranks=2).ok()
    assert len(runs.history(tmp_path, "loss")) == 6
    assert runs.same_weights(tmp_path, tmp_path / "checkpoint-2")


@pytest.mark.slow
def test_a_classifier_from_python_stops_by_its_accuracy(tmp_path):
    rows = [{"label": label, "text": text} for label, text, _ in tasks.rows(6)]
    run = hfgpt2.train(
        model_name_or_path=tasks.saved(tmp_path / "model", "BertForSequenceClassification"),
        output_dir=tmp_path / "out",
        task="classification",
        train_data=rows,
        validation_data=rows,
        num_train_epochs=9,
        learning_rate=1e-6,  # the loss falls a little, and no label changes
        early_stopping_patience=2,
        use_cpu=True,
    )
    assert (run.metrics["train_steps"], run.metrics["best_step"]) == (3, 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "--early_stopping_patience needs evaluations"),
        ({"eval_steps": 2, "load_best_model_at_end": False}, "Drop one"),
        ({"eval_steps": 2, "early_stopping_patience": 0}, "out of range"),
    ],
)
def test_what_cannot_stop_early_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        resolve({"early_stopping_patience": 2} | given)
