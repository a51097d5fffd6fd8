"""Help, mistyped flags and first words, in every command."""

import dataclasses
import json
import sys

import pytest
from transformers import TrainingArguments

import hfgpt2
from hfgpt2.cli import COMMANDS
from hfgpt2.compat.trainer_source import declared_fields
from hfgpt2.errors import UserError
from hfgpt2.planning.flags import with_flags
from hfgpt2.settings import trainer_help
from hfgpt2.settings.commands.usages import USAGES
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.settings.sources.flags import flag_names, flags_of
from hfgpt2.settings.sources.suggestions import OTHER_TOOLS
from hfgpt2.settings.train_flags import _outlined_flags, train_flags
from tests.support import launch, plans

ASK_EVERY_COMMAND = """
import contextlib, io, json, runpy, sys
from hfgpt2.cli import COMMANDS, main

def answer(start, words):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            start(words)
        except SystemExit as ended:
            return ended.code, text.getvalue()

def script(words):
    sys.argv = ["run_clm.py", *words]
    runpy.run_path("run_clm.py", run_name="__main__")

asked = (["--help"], ["--help", "all"], ["--jsn", "--seed", "1"])
answers = {name: [answer(main, [name, *words]) for words in asked] for name in COMMANDS}
answers["run_clm.py"] = [answer(script, words) for words in asked]
print(json.dumps([answers, list(sys.modules)]))
"""


def refusal(command, *words):
    with pytest.raises(UserError) as caught:
        USAGES[command]().read([*words])
    return str(caught.value)


def test_help_and_a_mistyped_flag_load_no_large_library():
    done = launch.run_command(sys.executable, "-c", ASK_EVERY_COMMAND).ok()
    answers, modules = json.loads(done.stdout)
    assert list(USAGES) == list(COMMANDS)
    assert answers.pop("run_clm.py") == answers["train"]
    for name in COMMANDS:
        assert [code for code, _ in answers[name]] == [0, 0, 2]
        (_, short), (_, whole), (_, refused) = answers[name]
        assert short.startswith(f"usage: hfgpt2 {name} ")
        assert all(f"--{flag}" in whole for flag in flag_names(USAGES[name]().flags))
        assert "unknown flag --jsn." in refused
    assert not {"torch", "transformers", "numpy", "huggingface_hub", "deepspeed"} & set(modules)


def test_the_source_of_training_arguments_shows_the_fields_that_it_has():
    declared = declared_fields()
    assert list(declared) == [field.name for field in dataclasses.fields(TrainingArguments)]
    assert declared["adam_epsilon"].default == TrainingArguments.adam_epsilon
    assert declared["adam_epsilon"].help == train_flags()["adam_epsilon"].help
    assert _outlined_flags().keys() == train_flags().keys()


def test_without_that_source_the_class_is_imported(monkeypatch):
    monkeypatch.setattr(trainer_help, "declared_fields", lambda: None)
    assert _outlined_flags.__wrapped__() == train_flags()


def test_the_defaults_in_our_help_on_trainers_flags_are_the_real_ones():
    real = resolve_settings(["--train_file", "book.txt"]).trainer
    for name, flag in flags_of(trainer_help.CommonTrainerFlags).items():
        if flag.default not in (None, (), False):
            assert real[name] == flag.default, name


def test_the_most_used_flags_of_train():
    wanted = {"max_steps", "validation_file", "eval_steps", "lora_rank"}
    assert wanted <= set(USAGES["train"]().most_used)


@pytest.mark.parametrize(
    ("command", "typed", "meant"),
    [
        ("train", "--batch_size", "per_device_train_batch_size"),
        ("train", "--batch-size=8", "per_device_train_batch_size"),
        ("train", "--bacth_size", "per_device_train_batch_size"),
        ("train", "--blok_size", "block_size"),
        ("train", "--lr", "learning_rate"),
        ("train", "-lr", "learning_rate"),
        ("train", "--num_epochs", "num_train_epochs"),
        ("train", "--model", "model_name_or_path"),
        ("train", "--data", "train_file"),
        ("train", "--beta1", "adam_beta1"),
        ("train", "--max_length", "block_size"),
        ("train", "--output", "output_dir"),
        ("train", "--evaluaton_strategy", "eval_strategy"),
        ("train", "--overwrite_outptu_dir", "overwrite_output_dir"),
        ("train", "--write_output_dir", None),
        ("train", "--max_tokens", None),
        ("train", "--max_samples", "max_train_samples"),
        ("export", "--format", "output_format"),
        ("tune", "--lr", "learning_rate"),
        ("plan", "--batch_size", "per_device_train_batch_size"),
        ("prepare", "--batch_size", None),
        ("prepare", "--data", "train_file"),
        ("eval", "--batch_size", "per_device_eval_batch_size"),
        ("eval", "--data", "validation_file"),
        ("eval", "--input", "validation_file"),
        ("generate", "--batch_size", "per_device_eval_batch_size"),
        ("generate", "--max_length", "max_new_tokens"),
        ("generate", "--data", "prompt_file"),
        ("generate", "--output", "output_file"),
        ("chat", "--system", "system_prompt"),
        ("predict", "--data", "test_file"),
        ("export", "--model", "model_name_or_path"),
        ("export", "--checkpoint", "model_name_or_path"),
        ("shrink", "--model", "model_name_or_path"),
    ],
)
def test_a_name_from_another_tool_leads_to_the_flag_that_means_the_same(command, typed, meant):
    message = refusal(command, typed)
    assert f"Did you mean --{meant}?" in message if meant else "Did you mean" not in message


def test_every_flag_that_may_be_suggested_exists():
    names = {name for usage in USAGES.values() for name in flag_names(usage().flags)}
    meant = {name for ours in OTHER_TOOLS.values() for name in ours}
    assert meant - names == {"train_data", "validation_data"}


def test_the_launchers_flags_are_pointed_out():
    assert "deepspeed --num_gpus 2" in refusal("train", "--num_gpus", "2")
    assert "CUDA_VISIBLE_DEVICES" in refusal("generate", "--device", "cuda")


def test_recipes_and_keywords_get_the_same_suggestions(tmp_path, model_dir):
    (tmp_path / "r.yaml").write_text("batch_size: 4")
    with pytest.raises(UserError, match=r"Did you mean per_device_train_batch_size\?"):
        resolve_settings([str(tmp_path / "r.yaml")])
    with pytest.raises(UserError, match=r"Did you mean --learning_rate\?"):
        hfgpt2.train(lr=1e-4)
    with pytest.raises(UserError, match=r"Did you mean train_data\?"):
        hfgpt2.train(train_dataset=["text"])
    with pytest.raises(UserError, match=r"Did you mean --max_new_tokens\?"):
        hfgpt2.load(model_dir).generate("a", max_length=4)


@pytest.mark.parametrize("value", ["-", "-1", "- a list", "--not a flag"])
def test_a_value_may_begin_with_a_dash(value):
    assert USAGES["generate"]().read(["--prompt", value]) == {"prompt": value}


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"export", "shrink", "doctor"}))
def test_the_model_may_be_the_first_word(command):
    read = USAGES[command]().read
    named = ["--model_name_or_path", "gpt2-xl", "--cache_dir", "x"]
    assert read(named[1:]) == read(named) == {"model_name_or_path": "gpt2-xl", "cache_dir": "x"}


def test_a_first_word_may_be_a_recipe_but_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read = USAGES["train"]().read
    assert read(["lora"]) == {"recipe": "lora"}
    assert read(["my.yaml", "--seed", "1"]) == {"recipe": "my.yaml", "seed": 1}
    assert with_flags(["gpt2", "--json"], [], ["json"]) == ["--model_name_or_path", "gpt2"]
    (tmp_path / "book.txt").write_text("config_name: gpt2")
    assert "Put --train_file before it" in refusal("train", "book.txt")
    assert plans.report("book.txt").recommended


@pytest.mark.parametrize("config", ["config.json", "adapter_config.json"])
def test_a_first_word_that_is_both_a_model_and_a_recipe_is_refused(tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / config).touch()
    assert "both a model's folder and a shipped recipe" in refusal("train", "lora", "--json")


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("generate", "prompt"),
        ("chat", "system_prompt"),
        ("train", "prompt"),
        ("train", "add_tokens"),
    ],
)
def test_a_backslash_is_kept_with_a_note(caplog, command, flag):
    read = USAGES[command]().read
    read([f"--{flag}", "A:\n"])
    assert not caplog.messages
    assert read([f"--{flag}", r"A:\n"])[flag] in (r"A:\n", (r"A:\n",))
    (note,) = caplog.messages
    assert note.startswith(f"--{flag}: ") and r"write $'A:\n' in bash" in note


def test_a_backslash_in_a_recipe_is_kept_with_a_note(caplog, tmp_path):
    (tmp_path / "r.yaml").write_text(r"prompt: 'A:\n'")
    assert resolve_settings([str(tmp_path / "r.yaml")]).run.prompt == r"A:\n"
    assert "put the text in double quotation marks" in caplog.text
