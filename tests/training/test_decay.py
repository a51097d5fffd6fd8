"""The flat-then-decaying schedule, and making such a run longer from before its decay."""

import shutil
import signal
from functools import partial

import pytest

from hfgpt2.errors import UserError
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.training.schedule import flat_steps, note_default_rate
from tests.support import faults, launch, runs, steps
from tests.training.test_budget import slow_steps

FLAT = ("--lr_scheduler_type", "warmup_stable_decay")
SHARE = ("--lr_scheduler_kwargs", '{"num_decay_steps": 0.3, "decay_type": "linear"}')


@pytest.fixture(scope="module")
def train(dropout_model, text_file):
    def train(out, *more, **options):
        words = runs.flags(dropout_model, text_file, out, *FLAT, *SHARE, "--warmup_steps", 2, *more)
        return launch.run(*words, **options)

    return train


@pytest.fixture(scope="module")
def short(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("short")
    train(out, "--save_total_limit", 1).ok()
    return out


def checkpoints(out):
    return {path.name.removeprefix("checkpoint-") for path in out.glob("checkpoint-*")}


def test_the_rate_decays_over_a_share_and_the_checkpoint_before_stays(short):
    factors = [0, 1 / 2, 1, 1, 1, 1, 1, 1, 2 / 3, 1 / 3]
    assert runs.history(short, "learning_rate") == pytest.approx([runs.RATE * f for f in factors])
    assert checkpoints(short) == {"7", "10"}


def test_a_longer_run_is_the_unbroken_one_even_if_it_is_stopped(train, short, tmp_path):
    out, whole = shutil.copytree(short, tmp_path / "out"), tmp_path / "whole"
    train(whole, "--max_steps", 20).ok()
    stopped = train(
        out, "--max_steps", 20, before=partial(faults.signal_after_step, 9, signal.SIGTERM)
    )
    assert "goes back to step 7" in stopped.stderr and checkpoints(out) == {"7", "9"}
    assert "checkpoint-9" in train(out, "--max_steps", 20).ok().stderr
    assert runs.same_weights(out, whole)
    assert runs.history(out, "loss") == runs.history(whole, "loss")
    assert checkpoints(out) == {"9", "14", "20"}


@pytest.mark.slow
def test_checkpoints_that_were_all_to_be_kept_are_only_set_aside(train, tmp_path):
    more = ("--save_steps", 3, "--deepspeed", "zero2", "--per_device_train_batch_size", 2)
    for length in (10, 12):
        train(tmp_path, *more, "--max_steps", length, ranks=2, before=steps.late).ok()
    assert checkpoints(tmp_path) == {"3", "6", "7", "8", "9", "12", "9.kept", "10.kept"}


@pytest.mark.slow
def test_without_that_checkpoint_it_goes_on_from_the_end_and_says_so(train, short, tmp_path):
    out = shutil.copytree(short, tmp_path / "out")
    shutil.rmtree(out / "checkpoint-7")
    assert "gone or damaged" in train(out, "--max_steps", 20).ok().stderr
    assert runs.history(out, "loss")[:10] == runs.history(short, "loss")


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "goes_back"), [("40m", True), ("22m", False)])
def test_more_time_goes_back_only_if_it_can_decay_again(train, tmp_path, budget, goes_back):
    train(tmp_path, "--max_steps", -1, "--time_budget", "20m", before=slow_steps).ok()
    assert checkpoints(tmp_path) == {"13", "19"}
    done = train(tmp_path, "--max_steps", -1, "--time_budget", budget, before=slow_steps).ok()
    assert ("goes back to step 13" in done.stderr) == goes_back != ("too short" in done.stderr)
    rates = runs.history(tmp_path, "learning_rate")[2:]
    assert len(rates) > 17 and (rates == sorted(rates, reverse=True)) == goes_back


@pytest.mark.parametrize(
    ("options", "flat"),
    [
        ("{}", 80),
        ('{"num_decay_steps": 0.07}', 93),
        ('{"num_decay_steps": 30}', 70),
        ('{"num_decay_steps": 30, "num_stable_steps": 5}', None),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_the_decays_length(options, flat):
    trainer = resolve_settings(["--use_cpu", *FLAT, "--lr_scheduler_kwargs", options]).trainer
    assert flat_steps(trainer.lr_scheduler_type, trainer.lr_scheduler_kwargs, 100) == flat


@pytest.mark.parametrize("length", ["-1", '"long"', "null"])
def test_a_decay_of_no_length_is_refused(length):
    with pytest.raises(UserError, match="--lr_scheduler_kwargs"):
        resolve_settings([*FLAT, "--lr_scheduler_kwargs", f'{{"num_decay_steps": {length}}}'])


@pytest.mark.parametrize(
    ("flags", "is_noted"),
    [("--model_type gpt2", True), ("--model_type gpt2 --learning_rate 5e-5", False), ("", False)],
)
def test_a_new_model_on_the_default_rate_draws_a_note(caplog, flags, is_noted):
    note_default_rate(resolve_settings(["--use_cpu", *flags.split()]))
    assert ("is for fine-tuning" in caplog.text) == is_noted
