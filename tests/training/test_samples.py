"""Samples show the model as it learns, and change nothing."""

import ast
import logging
import random
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import GenerationMixin, TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

import hfgpt2
from hfgpt2.errors import UserError
from tests.support import answers, launch, runs, tiny

PROMPT = "<b> The"
FLAGS = {
    **{"max_steps": 4, "block_size": 32, "per_device_train_batch_size": 2, "learning_rate": 1e-2},
    **{"prompt": PROMPT, "sample_tokens": 6, "use_cpu": True, "do_train": True},
}


def shown(log):
    found = re.findall(r"step (\d+): sample (.*)", log)
    assert len(dict(found)) == len(found)
    return {int(step): ast.literal_eval(text) for step, text in found}


@pytest.fixture
def train(dropout_model, text_file, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hfgpt2")
    usual = FLAGS | {"model_name_or_path": dropout_model, "train_file": text_file}
    return lambda out, **more: hfgpt2.train(output_dir=tmp_path / out, **usual | more)


class RandomStates(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_begin(self, *_, **__):
        numpy_state = np.random.get_state()
        torch_state = torch.get_rng_state().tolist()
        self.seen.append((random.getstate(), numpy_state[1].tolist(), numpy_state[2], torch_state))


def idle(kind, **attributes):
    """A tracker's callback that needs no library, and ignores Trainer's events."""
    events = {name: lambda *_, **__: None for name in dir(kind) if name.startswith("on_")}
    return type("Idle", (kind,), {"__init__": lambda _: None, **events, **attributes})()


def test_samples_reach_the_log_and_the_trackers_and_change_nothing(train, caplog, monkeypatch):
    texts, pages, plain_states, states = [], [], RandomStates(), RandomStates()
    writer = SimpleNamespace(add_text=lambda *given: texts.append(given), flush=lambda: None)
    trackers = [idle(TensorBoardCallback, tb_writer=writer), idle(WandbCallback)]
    plain = train("plain", callbacks=[plain_states])
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(Html=str, log=pages.append))
    sampled = train("sampled", sample_steps=0.5, callbacks=[states, *trackers])

    samples = shown(caplog.text)
    assert list(samples) == [0, 2, 4]
    assert samples[0] != samples[4] == sampled.sample == plain.sample
    assert runs.same_weights(plain.output_dir, sampled.output_dir)
    assert states.seen == plain_states.seen
    assert [(tag, text[:11], step) for tag, text, step in texts] == [
        ("train/sample", f"    {PROMPT}", step) for step in samples
    ]
    assert [page["train/global_step"] for page in pages] == list(samples)
    assert ">&lt;b&gt; The" in pages[0]["train/sample"]


def test_a_sample_stops_at_the_end_token_unless_it_is_timed(train, tokenizer, tmp_path):
    model = tiny.gpt2()
    with torch.no_grad():
        model.transformer.ln_f.bias += 1
        model.transformer.wte.weight[tokenizer.eos_token_id] += 1
    model.save_pretrained(tmp_path / "ending")
    tokenizer.save_pretrained(tmp_path / "ending")
    flags = {"model_name_or_path": tmp_path / "ending", "max_steps": 1, "learning_rate": 1e-6}
    assert train("stopped", **flags).sample == PROMPT
    timed = train("timed", **flags, sample_stops_at_end=False).metrics
    tokens = timed["generation_tokens_per_second"] * timed["generation_latency_seconds"]
    assert tokens == pytest.approx(FLAGS["sample_tokens"])


def test_a_run_outlives_samples_that_fail(train, caplog, monkeypatch):
    def generate(*_, **__):
        raise RuntimeError("out of memory")

    class Breaking(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                monkeypatch.setattr(GenerationMixin, "generate", generate)

    callbacks = [idle(TensorBoardCallback, tb_writer=None), Breaking()]
    assert train("out", sample_steps=1, callbacks=callbacks).metrics["train_steps"] == 4
    assert caplog.text.count("sending a sample to TensorBoard failed") == 1
    assert caplog.text.count("writing a sample failed (out of memory)") == 1


def test_a_chat_model_is_asked_through_its_template(train, caplog, tmp_path):
    rows = answers.write(tmp_path / "rows.jsonl", answers.conversations(4))
    run = train("chat", train_file=rows, block_size=64, sample_steps=4, sample_tokens=None)
    model = hfgpt2.load(run.output_dir, use_cpu=True)
    (answer,) = model.generate([PROMPT], chat=True, max_new_tokens=40, seed=42)
    assert shown(caplog.text)[4] == f"{PROMPT}\n\n{answer}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        (),
        ("--deepspeed", "zero3"),
        ("--deepspeed", "zero2", "--precision", "bf16"),
        ("--deepspeed", "zero3", "--precision", "bf16"),
        ("--deepspeed", "zero1", "--lora_rank", 2),
        ("--precision", "bf16", "--neftune_noise_alpha", 5, "--checkpointing", "full"),
    ],
)
def test_samples_change_no_step_on_two_ranks(dropout_model, text_file, tmp_path, more):
    def run(out, *own):
        words = runs.flags(dropout_model, text_file, tmp_path / out, "--max_steps", 4, *more, *own)
        return launch.run(*words, "--max_train_samples", 16, ranks=2).ok()

    run("plain")
    done = run("sampled", "--sample_steps", 1, "--sample_tokens", 3)
    assert list(shown(done.stderr)) == [0, 1, 2, 3, 4]
    (weights,) = (tmp_path / "plain").glob("*.safetensors")
    assert weights.read_bytes() == (tmp_path / "sampled" / weights.name).read_bytes()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"task": "mlm"}, "writes no text"),
        ({"task": "classification"}, "writes no text"),
        ({"task": "sft", "prompt": None}, "Give it a --prompt"),
        ({"sample_tokens": 0}, "nothing to show"),
        ({"sample_steps": 1.5}, "out of range"),
    ],
)
def test_samples_that_cannot_be_written_are_refused(train, given, message):
    with pytest.raises(UserError, match=message):
        train("out", **{"sample_steps": 2} | given)


def test_a_pipeline_is_refused(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path, "--sample_steps", 2, "--pipeline_stages", 2)
    launch.run(*words, ranks=2).refused("no rank of a pipeline holds the whole model")
