"""`hfgpt2.load` gives what the commands and stock Transformers give."""

import json
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import get_type_hints

import pytest
import torch

import hfgpt2
from hfgpt2.commands import eval as eval_command
from hfgpt2.commands import generate
from hfgpt2.errors import UserError
from hfgpt2.inference import keywords, scoring
from hfgpt2.settings.commands.generation import ChatSettings, DecodingSettings, SamplingSettings
from tests.support import generating, tiny
from tests.support.generating import PROMPTS, stock_text

GREEDY = {"temperature": 0, "max_new_tokens": 12}
TEXTS = ["The for statement", "", tiny.prose(300), "naïve ☃ word"]


@pytest.fixture(scope="module")
def stock():
    return generating.gpt2()


@pytest.fixture(scope="module")
def folder(stock, tmp_path_factory):
    return generating.saved(stock, tmp_path_factory.mktemp("lively"))


@pytest.fixture(scope="module")
def model(folder):
    return hfgpt2.load(folder, use_cpu=True)


def printed(command, capsys, folder, flags, *more):
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    command.main(
        [*map(str, ("--model_name_or_path", folder, "--use_cpu", "--json", *words, *more))]
    )
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("fused_kernels", [True, False])
def test_greedy_texts_are_transformers_before_and_after_scoring(model, stock, fused_kernels):
    expected = [stock_text(stock, prompt) for prompt in PROMPTS]
    assert model.generate(PROMPTS, fused_kernels=fused_kernels, **GREEDY) == expected
    model.score(TEXTS)
    assert model.generate("a", fused_kernels=fused_kernels, **GREEDY) == [stock_text(stock, "a")]
    assert not any("forward" in vars(module) for module in model.model.modules())
    assert model.generate([]) == model.score([]) == []


def test_a_seed_gives_the_texts_of_the_command_and_none_gives_new_ones(model, folder, capsys):
    flags = {"max_new_tokens": 12, "num_return_sequences": 3, "top_p": 0.9}
    rows = printed(generate, capsys, folder, flags, "--prompt", "a", "--seed", 5)["generations"]
    assert model.generate(["a"], **flags) != model.generate(["a"], **flags)
    assert model.generate(["a"], seed=5, **flags) == [row["text"] for row in rows]


@pytest.mark.parametrize("flags", [{}, {"block_size": 16, "stride": 4}, {"last_word": True}])
def test_scores_are_those_of_eval(model, folder, flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(scoring, "recycle_pages", lambda: None)
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    listed = printed(
        eval_command, capsys, folder, flags, "--validation_file", file, "--per_document"
    )
    names = get_type_hints(keywords.Score)
    expected = [{name: row[name] for name in names} for row in listed["per_document"]]
    assert model.score(TEXTS, **flags) == list(map(pytest.approx, expected))


def test_an_encoder_decoder_model_writes_but_does_not_score(tmp_path):
    model = hfgpt2.load(generating.saved(stock := generating.t5(), tmp_path), use_cpu=True)
    assert model.generate("a b", max_new_tokens=12) == [stock_text(stock, "a b")]
    with pytest.raises(UserError, match="causal"):
        model.score("a b")


def test_the_process_is_left_as_found_and_any_thread_may_call(folder, stock, capsys):
    def state():
        loggers = map(logging.getLogger, ["", "hfgpt2", "transformers"])
        return (
            dict(os.environ),
            [(logger.level, logger.handlers[:]) for logger in loggers],
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    before, model = state(), hfgpt2.load(str(folder), use_cpu=True)
    with ThreadPoolExecutor(3) as pool:
        scores = pool.submit(model.score, TEXTS)
        texts = list(pool.map(lambda prompt: model.generate(prompt, **GREEDY)[0], PROMPTS))
    assert state() == before and not capsys.readouterr().out
    assert texts == [stock_text(stock, prompt) for prompt in PROMPTS]
    assert scores.result() == model.score(TEXTS)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda model: model.generate("a", temprature=1), "Did you mean --temperature"),
        (lambda model: model.generate("a", max_new_tokens=0), "--max_new_tokens: 0 is too small"),
        (lambda model: model.generate("a", top_k="many"), "--top_k: expected a whole number"),
        (lambda model: model.generate("a", output_file="x"), "unknown flag --output_file"),
        (lambda model: model.generate(["a", None]), r"prompts\[1\]: expected a string"),
        (lambda model: model.score({"text": "a"}), "got a dict"),
        (lambda model: model.score(["\ud800"]), r"texts\[0\]: it holds a lone surrogate"),
        (lambda model: model.score("a", stride=65), "--stride 65"),
        (lambda model: hfgpt2.load(model.model), "got a GPT2LMHeadModel"),
        (lambda model: hfgpt2.load("/no/such/folder"), "/no/such/folder"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(model, call, phrase):
    with pytest.raises(UserError, match=phrase):
        call(model)


def test_every_flag_that_decides_a_text_is_a_typed_keyword():
    typed = get_type_hints(keywords.GenerateKeywords)
    for section in ChatSettings, SamplingSettings, DecodingSettings:
        for name, hint in get_type_hints(section).items():
            assert typed[name] == hint or name in ("stop_strings", "chat_template")
