"""A run on a mixture scores each source, and resumes exactly."""

import math
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import hfgpt2
from hfgpt2.errors import UserError
from tests.support import answers, corpora, faults, launch, runs

ROWS = {"prose": corpora.documents(40), "digits": [str(7**n) for n in range(20, 50)]}


def test_each_source_is_scored_as_the_stock_model_scores_it(model_dir, tokenizer, tmp_path):
    held = {"prose": ["The for statement is used"], "digits": ["1234", "98765"]}
    run = hfgpt2.train(
        model_name_or_path=model_dir,
        output_dir=tmp_path,
        train_data=ROWS,
        validation_data=held,
        data_weights=[1, 3],
        max_steps=3,
        learning_rate=1e-2,
        sample_tokens=0,
        use_cpu=True,
    )
    for prefix, folder in (("initial_", model_dir), ("", tmp_path)):
        model, losses = AutoModelForCausalLM.from_pretrained(folder), []
        for name, rows in held.items():
            ids = torch.tensor([corpora.encode_rows(tokenizer, rows)])
            losses.append(model(ids, labels=ids).loss.item())
            assert run.metrics[f"{prefix}eval_loss_{name}"] == pytest.approx(losses[-1], abs=1e-4)
        mean = 0.25 * losses[0] + 0.75 * losses[1]
        assert run.metrics[f"{prefix}eval_loss"] == pytest.approx(mean, abs=1e-4)
        assert run.metrics[f"{prefix}perplexity"] == pytest.approx(math.exp(mean), rel=1e-4)
    assert "| --data_weights | 1.0 3.0 |" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train_data": ROWS["prose"]}, "give train_data as a dict"),
        ({"train_data": ROWS, "validation_data": {"prose": ["a"]}}, "the keys of train_data"),
        ({"train_data": ROWS | {"digits": "a.txt"}}, "Give a path as train_file"),
        ({"train_data": ROWS | {"digits": []}}, r"train_data\['digits'\]: it has no rows"),
    ],
)
def test_rows_that_make_no_mixture_are_refused(data, message):
    with pytest.raises(UserError, match=message):
        hfgpt2.train(data_weights=[1, 1], **data)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("more", "engine"),
    [
        ((), "zero2"),
        slow(("--streaming",), "zero3"),
        slow(("--packing", "isolated"), "zero1"),
        slow((), "pipeline"),
    ],
)
def test_a_stopped_run_goes_on_with_other_ranks(model_dir, tmp_path, more, engine):
    files = [
        answers.write(tmp_path / f"{name}.jsonl", [{"text": text} for text in rows])
        for name, rows in ROWS.items()
    ]

    def run(out, *own, **options):
        mixed = ("--train_file", *files, "--data_weights", 1, 3, "--do_eval", *more, *own)
        words = runs.flags(model_dir, files[0], tmp_path / out, "--max_train_samples", 12, *mixed)
        return launch.run(*words, **options)

    done = run("whole").ok()
    assert "75.0%  30 blocks of" in done.stderr and "loss on digits" in done.stderr
    assert "--streaming" in more or "of 12, so it is seen 2.5 times" in done.stderr
    assert "\n  digits " in done.stdout

    assert run("broken", before=partial(faults.signal_after_step, 5, signal.SIGTERM)).code == 143
    micro_batch = 4 if engine == "pipeline" else 2
    shared = ("--deepspeed", engine, "--per_device_train_batch_size", micro_batch)
    shared += ("--gradient_accumulation_steps", 1)
    assert "Resuming" in run("broken", *shared, ranks=2).ok().stderr
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    runs.assert_follows(runs.trajectory(broken), runs.trajectory(whole), runs.weights(model_dir))
    for key in ("eval_loss_prose", "eval_loss_digits"):
        assert runs.history(broken, key) == pytest.approx(runs.history(whole, key), abs=1e-4)
