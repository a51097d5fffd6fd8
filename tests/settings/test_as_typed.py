"""Recipes, ZeRO JSONs and command lines as they come from people and from other tools."""

import json

import pytest

from hfgpt2.errors import UserError
from hfgpt2.settings.commands.generation import SamplingSettings
from hfgpt2.settings.commands.serving import ServingSettings, parse_serving
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.resolve import resolve_settings, train_flags
from hfgpt2.settings.sources.recipe import read_recipe

CHAIN = ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9))


@pytest.fixture
def recipe(tmp_path):
    def recipe(text):
        (tmp_path / "recipe").write_text(text)
        return read_recipe(str(tmp_path / "recipe"), train_flags())

    return recipe


def test_json_with_tabs_and_escapes_and_yaml_with_aliases(recipe):
    values = {"max_steps": 3, "prompt": "a\t\N{GRINNING FACE}", "lr_scheduler_kwargs": {"a": 1e-5}}
    assert recipe(json.dumps(values, indent="\t")) == values
    assert recipe("eval_steps: &n 5\nsave_steps: *n") == {"eval_steps": 5, "save_steps": 5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: {{ lr }}", "learning_rate: braces"),
        ("output_dir: {run}", "output_dir: braces"),
        ("lr_scheduler_kwargs: {{ more }}", "lr_scheduler_kwargs: braces"),
        ("{{ name }}: 1", "a key must be a flag's name"),
        ("output_dir: !ENV x", "output_dir: the tag !ENV"),
        ("lr_scheduler_kwargs:\n  min_lr: !ENV x", "lr_scheduler_kwargs: the tag !ENV"),
        ("lr_scheduler_kwargs: {a: !!python/name:len x}", "lr_scheduler_kwargs: cannot read"),
        ("lr_scheduler_kwargs: {a: 2024-99-99}", "lr_scheduler_kwargs: cannot read"),
        ('prompt: "\\ud83d"', "prompt: .*half a character"),
        ("train_file: &a [*a]", "train_file: with its aliases"),
        (f"train_file: [&a0 [{'x' * 99}], {CHAIN}]", "train_file: with its aliases"),
        ("train_file:\n" + "- " * 5000, "nested more than 200"),
        ("#" * (2**20 + 1), "more than 1 MiB"),
    ],
    ids=range(13),
)
def test_a_bad_recipe_gets_one_message(recipe, text, message):
    with pytest.raises(UserError, match=message):
        recipe(text)


@pytest.mark.parametrize("flag", ["--deepspeed", "--lr_scheduler_kwargs"])
@pytest.mark.parametrize("levels", [300, 50_000])
def test_deep_json_in_a_flag(flag, levels):
    with pytest.raises(UserError, match=f"{flag}: it is nested more than 200"):
        resolve_settings([flag, '{"a": ' + "[" * levels + "]" * levels + "}"])


def test_a_flag_given_twice_draws_a_note_that_keeps_secrets(caplog):
    words = "--learning_rate 1e-4 --learning-rate=0.0001 --text_column a --text_column b"
    words += " --train_file x --train_file y --token hf_one --token hf_two"
    assert resolve_settings(words.split()).data.text_column == "b"
    assert [message for message in caplog.messages if "twice" in message] == [
        "--text_column is given twice: b wins over a.",
        "--train_file is given twice: y wins over x. To use both, put them after one flag.",
        "--token is given twice: the last wins.",
    ]


def test_the_flags_of_run_generation():
    def parse(words):
        return parse_serving(
            words.split(), "", "", ModelSettings, SamplingSettings, ServingSettings
        )

    old = "--length=20 --k 0 --p 0.9 --stop_token END --fp16 --no_cuda --jit"
    new = "--max_new_tokens 20 --top_k 0 --top_p 0.9 --stop_strings END --precision fp16 --use_cpu"
    assert parse(f"--model_type=gpt2 {old}") == parse(f"--model_type=gpt2 {new}")
    with pytest.raises(UserError, match="--length and --max_new_tokens disagree"):
        parse("--length 1 --max_new_tokens 2")
    with pytest.raises(UserError, match=r"--prefix: put this text at the start of the prompt"):
        parse("--prefix Once")


def test_values_that_older_deepspeed_took(caplog):
    sharding = {
        "stage": 3,
        "stage3_prefetch_bucket_size": 3774873.6,
        "reduce_bucket_size": 0,
        "sub_group_size": None,
        "cpu_offload": "false",
        "offload_optimizer": False,
        "offload_param": {"device": None},
        "stage3_gather_fp16_weights_on_model_save": True,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    config = {
        "zero_optimization": sharding,
        "fp16": {"min_loss_scale": 1e-10},
        "tensorboard": {"enabled": False, "log_dir": "x"},
        "train_batch_size": None,
    }
    engine = resolve_settings(["--deepspeed", json.dumps(config)]).engine
    assert engine["zero_optimization"] == {
        "stage": 3,
        "stage3_prefetch_bucket_size": 3774873,
        "offload_param": {},
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    assert (engine["fp16"]["min_loss_scale"], engine["tensorboard"]) == (1, {"enabled": False})
    assert "min_loss_scale is now 1: DeepSpeed rejects 1e-10" in caplog.text
