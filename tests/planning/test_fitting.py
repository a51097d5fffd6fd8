import logging
import shlex
from dataclasses import replace

import pytest
from transformers import AutoConfig, GPT2Config, PreTrainedConfig

from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.planning import cluster, fitting, report
from hfgpt2.planning.cards import GIB
from hfgpt2.planning.flags import with_flags
from hfgpt2.planning.search import plan_of
from hfgpt2.planning.setup import setup_of
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.training.inputs import load_inputs
from tests.support import answers, plans, runs

DATA = ["--train_file", "book.txt", "--use_cpu"]
OWN_JSON = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 16,
    "gradient_clipping": 0.3,
    "optimizer": {"type": "Adam", "params": {"lr": 3e-6, "adam_w_mode": False}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-7}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


@pytest.fixture
def memory(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hfgpt2")
    return lambda gib: monkeypatch.setattr(cluster, "host_memory_bytes", lambda: gib * GIB)


def warning(argv, config, caplog):
    settings = resolve_settings(argv)
    caplog.clear()
    fitting.warn_if_too_large(settings, config)
    return caplog.text


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--deepspeed zero3 --bf16",
        "--deepspeed_config OWN",
        "--run_type baseline",
        "--no-gradient-checkpointing --train_micro_batch_size_per_gpu=12",
    ],
)
def test_fitted_flags_fit_and_change_nothing_else(flags, memory, caplog, tmp_path):
    memory(6 if "baseline" in flags else 4)
    own = runs.write_json(tmp_path / "own.json", OWN_JSON)
    argv = [*DATA, *flags.replace("OWN", str(own)).split()]
    before = resolve_settings(argv)
    assert "not expected to fit" in warning(argv, GPT2Config(), caplog)

    fitted = with_flags(argv, fitting.fitted_flags(before, GPT2Config()))
    after = resolve_settings(fitted)
    assert not warning(fitted, GPT2Config(), caplog)
    automatic = fitting.fitted_settings(before, GPT2Config())
    assert replace(automatic, origins=after.origins) == after
    assert "auto_fit" in automatic.origins.values()
    old, new = before.by_flag(), after.by_flag()
    batch = ("per_device_train_batch_size", "gradient_accumulation_steps")
    assert old[batch[0]] * old[batch[1]] == new[batch[0]] * new[batch[1]]
    free = {*batch, "per_device_eval_batch_size", "deepspeed", "checkpointing"}
    assert {name for name in old if old[name] != new[name]} <= free
    assert (before.json_adam, before.json_schedule) == (after.json_adam, after.json_schedule)


def test_every_rank_gets_the_same_flags_and_shares_the_host(memory, monkeypatch):
    memory(7)
    alone = fitting.fitted_flags(resolve_settings(DATA), GPT2Config())
    answers = []
    for rank in "01":
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        for name, value in place.items():
            monkeypatch.setenv(name, value)
        answers.append(fitting.fitted_flags(resolve_settings(DATA), GPT2Config()))
    assert answers[0] == answers[1] != alone
    assert "--deepspeed" in answers[0]
    assert resolve_settings(with_flags(DATA, answers[0])).precision == "fp32"


def test_following_the_advice_goes_down_until_it_names_other_ways(memory):
    memory(64)
    argv, peaks = DATA, []
    while "a device: " in (advice := fitting.memory_advice(resolve_settings(argv), GPT2Config())):
        assert "another program" in advice and len(peaks) < 10
        peaks.append(float(advice.partition("should take about ")[2].split()[0]))
        argv = with_flags(argv, shlex.split(advice.rpartition("a device: ")[2]))
    assert len(peaks) > 1 and peaks == sorted(set(peaks), reverse=True)
    assert "--lora_rank" in advice


def test_advice_after_auto_fit_is_for_the_command_as_typed(monkeypatch):
    monkeypatch.setattr(fitting, "this_cluster", lambda *_: cluster.named_cluster("RTX2060-6GB"))
    config, argv = GPT2Config(n_layer=36, n_embd=1280, n_head=20), [*DATA, "--auto_fit"]
    asked = resolve_settings(argv)
    fitted = resolve_settings(with_flags(argv, fitting.fitted_flags(asked, config)))
    assert fitted.zero_stage
    size, _, added = fitting.memory_advice(asked, config, fitted=fitted).rpartition(" a device: ")
    followed = resolve_settings(with_flags(argv, shlex.split(added)))
    assert not followed.run.auto_fit and followed.precision == "fp32"
    plan = plan_of(setup_of(followed, config, fitting.this_cluster()))
    assert plan.fits and size.endswith(report.size(plan.memory.peak_bytes))


def test_a_hopeless_run_gets_the_leanest_settings_and_a_warning(memory, caplog):
    memory(2)
    flags = fitting.fitted_flags(resolve_settings(DATA), GPT2Config())
    chosen = resolve_settings(with_flags(DATA, flags)).by_flag()
    assert chosen["checkpointing"] == "full" and chosen["per_device_train_batch_size"] < 8
    assert "--lora_rank 16" in warning([*DATA, *flags], GPT2Config(), caplog)


def test_unknown_models_are_never_stopped(memory, caplog):
    memory(4)
    settings = resolve_settings(DATA)
    assert "roughly" in warning(DATA, AutoConfig.for_model("mistral"), caplog)
    assert not warning(DATA, PreTrainedConfig(), caplog)
    assert fitting.fitted_flags(settings, PreTrainedConfig()) == []
    assert "--checkpointing full" in fitting.memory_advice(settings, PreTrainedConfig())


def test_short_rows_raise_no_false_alarm(memory, caplog):
    memory(8)
    argv = [*DATA, "--task", "classification", "--per_device_train_batch_size", "32"]
    assert "not expected to fit" in warning(argv, GPT2Config(), caplog)
    caplog.clear()
    fitting.warn_if_too_large(resolve_settings(argv), GPT2Config(), longest_row=64)
    assert not caplog.text


def test_packed_rows_are_fitted_by_their_own_lengths(memory, model_dir, tmp_path):
    rows = [*answers.completions(400), {"prompt": "a", "completion": " the" * 60}]
    file = answers.write(tmp_path / "rows.jsonl", rows)
    argv = ["--model_name_or_path", str(model_dir), "--train_file", str(file), "--use_cpu"]
    argv += ["--task", "sft", "--do_train", "--per_device_train_batch_size", "200"]
    settings = resolve_settings(argv)
    corpus = load_inputs(settings).corpus
    sizes, longest = corpus.row_sizes, corpus.description["longest_row"]
    steps = corpus.train.steps(BatchPlan(0, 200, 1, 0, 1), 0)
    for step in (next(steps), next(steps)):
        assert step.batches[0]["input_ids"].numel() <= sizes.most_tokens(200) < 100 * longest
        assert step.targets <= sizes.most_targets(200) < sizes.most_tokens(200)

    memory(8)
    assert fitting.fitted_flags(settings, GPT2Config(), longest)
    assert not fitting.fitted_flags(settings, GPT2Config(), longest, rows=sizes)
    memory(4)
    assert fitting.fitted_flags(settings, GPT2Config(), longest, rows=sizes)


def test_a_plan_takes_the_task_that_its_rows_choose(tmp_path):
    file = answers.write(tmp_path / "rows.jsonl", answers.completions(4))
    setup = plans.setup("--hardware A100 --bf16 --block_size 128 --train_file", file)
    assert setup.task == "sft" and not setup.replays


def test_a_lone_recipe_file_takes_flags():
    assert with_flags(["a.yaml"], ["--x", "1"]) == ["--recipe", "a.yaml", "--x", "1"]
