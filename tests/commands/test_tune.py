import json
import math
import shlex
import signal
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.commands.tune import main
from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.commands.trials import trial_base, trial_settings
from hfgpt2.settings.commands.tune import TuneSettings
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.storage.run_files import without_run_files
from hfgpt2.training.tuning.rounds import Search, best_rate
from tests.support import faults, launch

RATES = [1e-4 * 2**n for n in range(7)]


def simulated(search, loss):
    done = []
    while trial := search.next_trial(done):
        spent = {"train_seconds": 0.5 * trial.steps, "seconds": 0.5 * trial.steps + 3}
        done.append(replace(trial, eval_loss=loss(trial), **spent))
    return done


@given(st.integers(2, 7), st.integers(0, 6), st.integers(200, 10**6), st.floats(1, 30), st.data())
def test_a_search_keeps_its_budget_and_finds_a_clear_best(count, best, steps, multiple, data):
    rates, seconds = RATES[:count], 0.5 * steps
    best = rates[best % count]
    search = data.draw(
        st.sampled_from(
            [
                Search(rates, steps, None, multiple * steps, None),
                Search(rates, steps, None, None, multiple * seconds),
                Search(rates, None, seconds, None, multiple * seconds),
            ]
        )
    )
    done = simulated(search, lambda t: abs(math.log(t.learning_rate / best)) + 100 / t.steps)
    assert best_rate(done) == best
    assert sum(trial.steps for trial in done) <= (search.budget_steps or math.inf)
    assert sum(trial.seconds for trial in done) <= (search.budget_seconds or math.inf)
    rounds = [[*trials] for number, trials in groupby(done, lambda t: t.round) if number]
    assert [trial.learning_rate for trial in rounds[0]] == rates
    for earlier, later in pairwise(rounds):
        assert len(later) < len(earlier) and earlier[0].steps < later[0].steps <= steps


def test_a_lone_file_is_a_recipe_whatever_its_ending(tmp_path):
    (tmp_path / "run.conf").write_text("do_eval: true")
    with pytest.raises(UserError, match="no learning rate to tune"):
        main([str(tmp_path / "run.conf")])


def test_the_longest_trials_decide():
    search = Search(RATES, 1000, None, 1500, None)
    done = simulated(search, lambda t: abs(t.learning_rate - (16e-4 if t.steps < 100 else 8e-4)))
    assert [trial.steps for trial in done] == [71] * 7 + [167] * 3 + [251] * 2
    assert best_rate(done) == 8e-4


def test_a_rate_that_diverges_later_is_out():
    search = Search(RATES, 1000, None, 1500, None)
    done = simulated(search, lambda t: -t.learning_rate if t.round == 1 else None)
    assert best_rate(done) == RATES[3]
    with pytest.raises(RunError, match="every rate diverged"):
        best_rate(simulated(search, lambda _: None))


def test_too_small_a_budget_names_one_that_is_enough():
    with pytest.raises(UserError, match=r"7 trials 10 steps each. Allow 2\.4x"):
        Search(RATES, 30, None, 45, None).next_trial([])
    assert Search(RATES, 30, None, 2.4 * 30, None).next_trial([]).steps == 10


def test_a_trial_is_the_run_in_miniature_and_publishes_nothing(tmp_path):
    recipe = {"push_to_hub": True, "hub_strategy": "checkpoint", "time_budget": "2h"}
    recipe |= {"eval_steps": 5, "early_stopping_patience": 2, "warmup_steps": 100, "seed": 7}
    recipe |= {"lr_scheduler_type": "warmup_stable_decay", "weight_decay": 0.5}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    words = ["--use_cpu", "--recipe", str(tmp_path / "r.yaml"), "--seed", "8"]
    settings = resolve_settings([*words, "--lr_scheduler_kwargs", '{"num_decay_steps": 300}'])
    trial = trial_settings(trial_base(settings), 0.01, 50, 1000, tmp_path)
    wanted = {"push_to_hub": False, "time_budget": None, "load_best_model_at_end": False}
    wanted |= {"warmup_steps": 20, "lr_scheduler_kwargs": {"num_decay_steps": 15}, "max_steps": 50}
    wanted |= {"eval_strategy": "no", "learning_rate": 0.01, "seed": 8, "weight_decay": 0.5}
    assert {name: trial.by_flag()[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("flags", "middle"), [("", 1e-4), ("--model_type gpt2", 2e-3), ("--learning_rate 0.3", 0.3)]
)
def test_the_rates_lie_around_a_likely_one(flags, middle):
    rates = TuneSettings().rates(resolve_settings(["--use_cpu", *flags.split()]))
    assert rates == pytest.approx([middle * 2**n for n in range(-3, 4)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--budget 2", "--budget: cannot use"),
        ("--budget 0x", "--budget: cannot use"),
        ("--learning_rates 1e-3 0.001", "two or more different"),
        ("--do_eval", "no learning rate to tune"),
        ("--train_file - --task clm", "for every trial"),
        ("--lr_scheduler_type reduce_lr_on_plateau --eval_steps 5", "has no length"),
        ("--tune_dir tests", "it is not empty"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(UserError, match=message):
        main(["--use_cpu", "--fused_kernels", "false", *flags.split()])


@pytest.fixture(scope="module")
def words(model_dir, text_file):
    return lambda out, *more: [
        *("tune", "--model_name_or_path", model_dir, "--train_file", text_file),
        *("--output_dir", out, "--block_size", 32, "--per_device_train_batch_size", 2),
        *("--max_steps", 40, "--warmup_steps", 8, "--learning_rates", 1e-5, 1e-2, 1e30, *more),
    ]


def test_it_survives_a_kill_and_prints_the_command(words, tmp_path):
    command, folder = words(tmp_path / "run", "--token", "secret"), tmp_path / "run-tune"
    killed = launch.run(*command, before=partial(faults.signal_after_step, 12, signal.SIGKILL))
    assert killed.code == -signal.SIGKILL and "rate 1e+30, 10 steps: diverged" in killed.stderr
    done = launch.run(*command).ok()
    assert "Round 1" not in done.stderr and done.stderr.count("Round 2") == 2
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["Rate", "10", "steps", "15", "steps"] in rows and ["1e+30", "diverged"] in rows
    program, name, *flags = shlex.split(done.stdout.splitlines()[-1])
    trainer = resolve_settings([*flags, "--use_cpu"]).trainer
    assert (program, name, trainer.learning_rate, trainer.max_steps) == (
        "hfgpt2",
        "train",
        0.01,
        40,
    )
    files = list(folder.glob("[!.]*"))
    assert {file.name for file in files} == {"tune.json", "tune.png"}
    assert not without_run_files(files)
    assert "secret" not in done.stdout + (folder / "tune.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "ranks"), [("none", None), ("zero3", None), ("zero2", 2)])
def test_a_stopped_trial_goes_on_and_is_the_run_that_train_makes(words, tmp_path, engine, ranks):
    command = words(tmp_path / "run", "--deepspeed", engine, "--max_eval_samples", 4, "--json")
    stop = partial(faults.signal_after_step, 12, signal.SIGTERM)
    stopped = launch.run(*command, ranks=ranks, before=stop)
    assert stopped.code == 143 and "go on with the search" in stopped.stderr
    assert list(tmp_path.glob("run-tune/trial-2-*/checkpoint-12"))
    report = json.loads(launch.run(*command, ranks=ranks).ok().stdout)
    trial = report["trials"][3]
    flags = shlex.split(report["command"].partition(" train ")[2])
    short = ("--max_steps", 15, "--warmup_steps", 6, "--learning_rate", trial["learning_rate"])
    trained = launch.run("train", *flags, *short, "--json", ranks=ranks).ok()
    assert json.loads(trained.stdout)["eval_loss"] == trial["eval_loss"]


@pytest.mark.slow
def test_another_search_or_a_damaged_file_is_replaced_only_on_request(words, tmp_path):
    command = words(tmp_path / "run", "--learning_rates", 1e-5, 1e-4, "--budget", "0.5x")
    assert "highest rate that was tried" in launch.run(*command).ok().stderr
    launch.run(*command, "--seed", 1).refused("--seed was 42, now 1", "--overwrite_output_dir")
    (tmp_path / "run-tune" / "tune.json").write_text('{"version": 1, "trials": [{"round": []}]}')
    launch.run(*command).refused("tune.json is damaged")
    assert "Round 1" in launch.run(*command, "--overwrite_output_dir").ok().stderr


@pytest.mark.slow
def test_a_budget_of_time_begins_by_measuring_the_pace(words, tmp_path):
    done = launch.run(*words(tmp_path / "run", "--budget", "1h", "--json")).ok()
    assert "A first trial of 10 steps" in done.stderr
    assert [trial["steps"] for trial in json.loads(done.stdout)["trials"]] == [40] * 3
