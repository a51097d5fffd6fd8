"""Flag beats recipe, which beats the ZeRO JSON, which beats the default."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainingArguments

from hfgpt2.errors import UserError
from hfgpt2.settings import hardware
from hfgpt2.settings.resolve import resolve_settings, train_flags
from hfgpt2.settings.run import duration_seconds
from hfgpt2.settings.sources import spellings

EXAMPLE_SCRIPT_FLAGS = """
    model_name_or_path model_type config_overrides config_name tokenizer_name cache_dir
    use_fast_tokenizer model_revision token trust_remote_code dtype torch_dtype low_cpu_mem_usage
    use_auth_token dataset_name dataset_config_name train_file validation_file max_train_samples
    max_eval_samples streaming block_size overwrite_cache validation_split_percentage
    preprocessing_num_workers keep_linebreaks overwrite_output_dir evaluation_strategy warmup_ratio
    logging_dir no_cuda save_safetensors group_by_length"""


def resolve(*words):
    return resolve_settings(["--train_file", "a.txt", "--use_cpu", *map(str, words)])


def test_every_flag_of_trainer_and_of_its_example_script_is_known():
    trainers = {field.name for field in dataclasses.fields(TrainingArguments) if field.init}
    assert trainers | set(EXAMPLE_SCRIPT_FLAGS.split()) <= train_flags().keys()


rates = st.none() | st.floats(1e-8, 1)


@given(flag=rates, recipe=rates, literal=rates)
def test_the_strongest_source_wins(tmp_path_factory, flag, recipe, literal):
    path = tmp_path_factory.getbasetemp() / "recipe.yaml"
    path.write_text("seed: 1\n" + (f"learning_rate: {recipe}" if recipe else ""))
    zero = json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": literal or "auto"}}})
    given_flag = ("--learning_rate", flag) if flag else ()
    settings = resolve("--recipe", path, "--deepspeed", zero, *given_flag)
    sources = [(flag, "flag"), (recipe, "recipe"), (literal, "JSON"), (5e-5, None)]
    expected = next(source for source in sources if source[0])
    assert (settings.trainer["learning_rate"], settings.origins.get("learning_rate")) == expected


def test_a_flag_that_beats_a_literal_is_announced(caplog):
    settings = resolve("--deepspeed", '{"gradient_clipping": 2}', "--max_grad_norm", 0.5)
    assert settings.engine["gradient_clipping"] == 0.5
    assert "max_grad_norm 0.5 (flag) wins over max_grad_norm 2 (JSON)" in caplog.text


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["--evaluation_strategy=epoch"], "eval_strategy", "epoch"),
        (["--warmup_ratio", 0.1], "warmup_steps", 0.1),
        (["--per_gpu_train_batch_size", 3], "per_device_train_batch_size", 3),
        (["--gradient_checkpointing"], "checkpointing", "full"),
        (["--adafactor"], "optim", "adafactor"),
        (["--learning-rate", "1E-3"], "learning_rate", 1e-3),
        (["--no_keep_linebreaks"], "keep_linebreaks", False),
        (["--use_fast_tokenizer", "False"], "use_fast_tokenizer", False),
        (["--checkpoint_path", "p", "--run_type", "baseline"], "output_dir", "p/baseline"),
        (["--deepspeed", "--deepspeed_config", "zero3"], "deepspeed", "zero3"),
        (["--deepspeed", "zero2", "--torch_dtype", "float32"], "precision", "fp32"),
        (["--recipe", "openwebtext", "--run_type", "baseline"], "attention", "eager"),
        (["--save_steps", 7], "save_strategy", "steps"),
        (["--eval_steps", 7], "eval_strategy", "steps"),
    ],
)
def test_other_spellings(words, name, value):
    assert resolve(*words).by_flag()[name] == value


@pytest.mark.parametrize("name", spellings.NO_EFFECT)
def test_a_flag_that_no_longer_applies_says_why(name, caplog):
    resolve(f"--{name}", "1")
    assert f"--{name} has no effect: " in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--learning_rte", 1], "Did you mean --learning_rate"),
        (["--attention", "flsh"], "Did you mean flash"),
        (["--max_steps", 1.5], "--max_steps: expected a whole number"),
        (["--learning_rate", "nan"], "--learning_rate: expected a number"),
        (["--gradient_accumulation_steps", 0], "above 0"),
        (["--bf16", "--fp16"], "disagree"),
        (["--fsdp", "full_shard"], "--deepspeed zero3"),
        (["--prompt", "two", "words"], "quotes"),
        (["--streaming"], "--max_steps or --time_budget"),
        (["--load_best_model_at_end"], "--eval_steps"),
        (["--time_budget", "12"], "Give units"),
        (["--deepspeed", "zero2", "--optim", "adafactor"], "needs whole tensors"),
        (["--hub_strategy", "checkpoint"], "Add --push_to_hub"),
        (["--lr_scheduler_type", "cosine_with_min_lr"], "--lr_scheduler_kwargs"),
        (["--report_to", "neptune"], "not installed"),
        (["--deepspeed", "zeor2"], "Did you mean zero2"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        resolve(*words)


@pytest.mark.parametrize(
    ("words", "train", "evaluate"),
    [
        ([], True, True),
        (["--do_train"], True, False),
        (["--do_eval"], False, True),
        (["--do_train", "--eval_steps", 5], True, True),
    ],
)
def test_what_a_run_does(words, train, evaluate):
    trainer = resolve(*words).trainer
    assert (trainer["do_train"], trainer["do_eval"]) == (train, evaluate)


def test_the_samples_limits_apply_only_without_data():
    assert resolve_settings([]).trainer["max_steps"] == 30
    assert resolve_settings(["--num_train_epochs", "2"]).trainer["max_steps"] == -1
    settings = resolve()
    assert (settings.trainer["max_steps"], settings.data.max_eval_samples) == (-1, None)


def test_fp16_on_the_cpu_says_so_and_trains_in_fp32(caplog):
    settings = resolve("--fp16", "--deepspeed", "zero2")
    assert (settings.precision, settings.engine["fp16"]["enabled"]) == ("fp32", False)
    assert "running in fp32" in caplog.text


@pytest.mark.parametrize(
    ("device", "has_bf16", "expected"),
    [
        ("cuda", True, "bf16"),
        ("cuda", False, "fp16"),
        ("cpu", True, "bf16"),
        ("cpu", False, "fp32"),
    ],
)
def test_auto_precision(monkeypatch, device, has_bf16, expected):
    monkeypatch.setattr(hardware, "has_bf16", lambda _: has_bf16)
    assert hardware.usable_precision("auto", device, set()) == expected


def test_more_ranks_than_cards(monkeypatch):
    monkeypatch.setattr(hardware.torch.cuda, "device_count", lambda: 2)
    hardware.check_cards("cuda", 2)
    with pytest.raises(UserError, match="Launch with 2"):
        hardware.check_cards("cuda", 8)


def test_tokens_stay_out_of_the_record_and_the_log(caplog, tmp_path):
    (tmp_path / "r.yaml").write_text("token: hf_other")
    settings = resolve("--token", "hf_a", "--hub_token", "hf_b", "--recipe", tmp_path / "r.yaml")
    assert "hf_" not in f"{settings.by_flag()} {settings.model} {settings.hub} {caplog.text}"


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_durations(hours, minutes, seconds):
    for text in (f"{hours}h{minutes}m{seconds}s", f"{hours}:{minutes:02}:{seconds:02}"):
        assert duration_seconds(text) == 3600 * hours + 60 * minutes + seconds


def test_own_files_replace_a_recipes_data_set():
    assert resolve("--recipe", "openwebtext").data.dataset_name is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it(tmp_path, encoding):
    text = "# mine\r\n\r\nLearning-Rate: 1e-4\r\ncheckpointing: off\r\nprompt: 007\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    values = resolve("--recipe", tmp_path / "r.yaml").by_flag()
    assert [values[k] for k in ("learning_rate", "checkpointing", "prompt")] == [1e-4, "off", "007"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("seed: 1\nsede: 2", "line 2: 'sede' is not a flag. Did you mean seed"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: [1", "not valid YAML"),
        ("seed: many", "line 1: seed: expected a whole number"),
    ],
)
def test_a_bad_recipe_names_its_line(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolve("--recipe", tmp_path / "r.yaml")


@pytest.mark.parametrize("words", [["--help"], ["--help", "all"]])
def test_help_names_every_flag_and_explains_the_most_used_first(capsys, words):
    with pytest.raises(SystemExit, match="0"):
        resolve_settings(words)
    text = capsys.readouterr().out
    assert all(f"--{name}" in text for name, flag in train_flags().items() if flag.help is not None)
    is_short = words == ["--help"]
    assert (len(text.splitlines()) < 80) == is_short
    assert (text.index("--train_file") < text.index("--prompt")) == is_short
