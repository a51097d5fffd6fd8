"""`hfgpt2.train` gives the command's run, and leaves its caller's process alone."""

import inspect
import json
import logging
import os
import random
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import get_type_hints

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback

import hfgpt2
from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.keywords import TrainKeywords
from hfgpt2.settings.train_flags import TRAINER_HEADING, train_flags
from tests.support import launch, runs, tiny

TEXTS = [text for text in tiny.prose(8_000).split("\n\n") if len(text) > 30]
FLAGS = {
    **{"max_steps": 4, "block_size": 32, "per_device_train_batch_size": 2, "learning_rate": 1e-3},
    **{"logging_steps": 1, "sample_tokens": 0, "use_cpu": True, "precision": "fp32"},
}


def train(model, out, **more):
    given = FLAGS | {"train_data": TEXTS} | more
    return hfgpt2.train(model_name_or_path=model, output_dir=out, **given)


def by_command(model, out, rows, *more):
    file = out.with_suffix(".jsonl")
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    words = [f"--{name}={value}" for name, value in FLAGS.items()]
    files = ("--model_name_or_path", model, "--train_file", file, "--output_dir", out)
    launch.run("train", *files, *words, *more).ok()
    return out


def in_new_processes(work, *arguments, ranks=None):
    return launch.run("--version", before=partial(work, *arguments), ranks=ranks)


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(**kwargs)


def signal_at(step, number=signal.SIGINT):
    return At(step, lambda **_: signal.raise_signal(number))


def noting_weight(seen):
    return At(1, lambda model, **_: seen.append(weakref.ref(next(model.parameters()))))


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "hfgpt2", "transformers")]
    return {
        "environment": dict(os.environ),
        "loggers": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (torch.get_rng_state().tolist(), torch.get_num_threads(), dist.is_initialized()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


@pytest.fixture(autouse=True)
def one_thread():
    """As launched commands have, so that sums are rounded in the same order."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def expected(dropout_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("command") / "out"
    return by_command(dropout_model, out, [{"text": text} for text in TEXTS])


def test_strings_give_the_commands_weights_and_a_model_to_use(dropout_model, expected, tmp_path):
    run = train(dropout_model, tmp_path, sample_tokens=3, prompt="The")
    assert runs.same_weights(run.output_dir, expected)
    assert run.metrics == launch.read_json(tmp_path / "all_results.json")
    assert run.metrics["eval_loss"] == runs.history(expected, "eval_loss")[-1]
    assert run.sample.startswith("The")
    assert len(hfgpt2.load(run.output_dir).generate(["a", "b"], max_new_tokens=2)) == 2

    again = train(dropout_model, tmp_path, callbacks=[At(1, lambda **_: pytest.fail("trained"))])
    assert again.metrics == run.metrics


@pytest.mark.parametrize(
    ("rows", "holder", "task"),
    [
        ([{"prompt": t[:9], "completion": t[9:19]} for t in TEXTS], Dataset.from_list, None),
        pytest.param(
            [{"text": t[:30], "label": n % 2} for n, t in enumerate(TEXTS)],
            pd.DataFrame,
            "classification",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["sft", "classification"],
)
def test_rows_of_other_tasks_give_the_weights_of_a_file(model_dir, tmp_path, rows, holder, task):
    run = train(model_dir, tmp_path / "python", train_data=holder(rows), task=task)
    by_command(model_dir, tmp_path / "file", rows, *(["--task", task] if task else []))
    assert runs.same_weights(run.output_dir, tmp_path / "file")
    assert launch.read_json(run.output_dir / "run.json")["settings"]["task"] == (task or "sft")


def test_validation_data_is_what_gets_scored(model_dir, tmp_path):
    (file := tmp_path / "own.jsonl").write_text(json.dumps({"text": TEXTS[0]}))
    alone = partial(train, model_dir, tmp_path / "out", train_data=None, do_eval=True)
    from_rows = alone(validation_data=TEXTS[:1]).metrics["eval_loss"]
    assert from_rows == alone(validation_file=file).metrics["eval_loss"]


def test_an_interrupted_run_saves_and_goes_on_in_a_thread(dropout_model, expected, tmp_path):
    seen = []
    with pytest.raises(KeyboardInterrupt) as kept:
        train(dropout_model, tmp_path, callbacks=[signal_at(2), noting_weight(seen)])
    assert (tmp_path / "checkpoint-2").exists()
    assert kept.tb and seen[0]() is None, "the traceback must not hold the model"
    with ThreadPoolExecutor() as pool:
        pool.submit(train, dropout_model, tmp_path).result()
    assert runs.same_weights(tmp_path, expected)


@pytest.mark.slow
def test_an_interrupt_in_the_last_step_is_not_swallowed(model_dir, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(model_dir, tmp_path, callbacks=[signal_at(4)], do_train=True)
    assert launch.read_json(tmp_path / "run.json")["status"] == "finished"


@pytest.mark.parametrize(
    ("step", "note"),
    [(2, "saved at step 2"), pytest.param(4, "has finished", marks=pytest.mark.slow)],
)
def test_a_callbacks_error_arrives_once_the_run_is_saved(model_dir, tmp_path, step, note):
    with pytest.raises(ZeroDivisionError, match=note):
        train(model_dir, tmp_path, callbacks=[At(step, lambda **_: 1 / 0)], do_train=True)
    assert (tmp_path / f"checkpoint-{step}").exists()


@pytest.mark.slow
def test_early_stopping_keeps_its_count_through_an_interruption(model_dir, tmp_path):
    def patient(*others):
        never_better = EarlyStoppingCallback(3, early_stopping_threshold=9.0)
        more = {"max_steps": 20, "eval_steps": 1, "load_best_model_at_end": True}
        return train(model_dir, tmp_path, callbacks=[never_better, *others], **more)

    with pytest.raises(KeyboardInterrupt):
        patient(signal_at(3))
    assert patient().metrics["train_steps"] == 4  # the first evaluation sets the mark


def test_a_second_run_at_the_same_time_is_refused(model_dir, tmp_path):
    nested = At(1, lambda **_: train(model_dir, tmp_path / "inner"))
    with pytest.raises(RunError, match="another run is training"):
        train(model_dir, tmp_path / "outer", callbacks=[nested])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"learning_rte": 1}, "Did you mean --learning_rate"),
        ({"train_file": "a.txt"}, "train_data and train_file both"),
        ({"callbacks": [print]}, "no transformers.TrainerCallback"),
        ({"train_data": [{"a": "b c", "d": "e f"}]}, "train_data.*no column is named 'text'"),
    ],
)
def test_a_mistake_is_an_exception(model_dir, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(model_dir, tmp_path, **flags)


def one_run_after_another(model, folder, engines):
    before = process_state()
    for number, engine in enumerate(engines):
        out, seen = folder / str(number), []
        callbacks = [signal_at(2), noting_weight(seen)]
        with pytest.raises(KeyboardInterrupt):
            train(model, out, deepspeed=engine, callbacks=callbacks, log_level="error")
        assert seen[0]() is None, "the model must be freed"
        assert process_state() == before
        with ThreadPoolExecutor() as pool:
            pool.submit(train, model, out, deepspeed=engine, full_determinism=True).result()
        assert process_state() == before
        assert all(p.numel() for p in AutoModelForCausalLM.from_pretrained(out).parameters())


def test_the_process_is_left_as_it_was_found(model_dir, tmp_path):
    engines = ["zero2", "zero3", None]
    done = in_new_processes(one_run_after_another, model_dir, tmp_path, engines).ok()
    assert done.stderr.count("step 4: loss") == len(engines)
    first, *others = (runs.history(tmp_path / str(n), "loss") for n in range(len(engines)))
    assert others == [pytest.approx(first, abs=1e-4)] * len(others)


def terminated(model, out):
    train(model, out, callbacks=[signal_at(2, signal.SIGTERM)])


def test_sigterm_saves_and_then_still_ends_the_process(model_dir, tmp_path):
    assert in_new_processes(terminated, model_dir, tmp_path).code == -signal.SIGTERM
    assert (tmp_path / "checkpoint-2").exists()


def twice_on_each_rank(model, folder):
    losses = [train(model, folder / name, deepspeed=name).metrics for name in ("none", "zero2")]
    assert losses[0]["eval_loss"] == pytest.approx(losses[1]["eval_loss"], abs=1e-4)


@pytest.mark.slow
def test_a_launchers_ranks_train_twice(model_dir, tmp_path):
    in_new_processes(twice_on_each_rank, model_dir, tmp_path, ranks=2).ok()
    assert launch.read_json(tmp_path / "zero2" / "run.json")["world_size"] == 2


def test_editors_see_each_flag_of_ours_and_no_other():
    flags, keywords = train_flags(), get_type_hints(TrainKeywords)
    ours = {name for name, flag in flags.items() if flag.heading not in (None, TRAINER_HEADING)}
    assert ours - {"json", "use_fast_tokenizer"} <= keywords.keys() <= flags.keys()
    assert keywords.keys() < inspect.signature(hfgpt2.train).parameters.keys()
    for name, hint in keywords.items():
        if 0 < len(choices := flags[name].choices) < 7:
            assert all(repr(choice) in repr(hint) for choice in choices), name
