import json
from pathlib import Path

import pytest

from hfgpt2.errors import UserError
from hfgpt2.settings.commands.setups import setup_flags
from hfgpt2.settings.resolve import resolve_settings

SPEED = {"deepspeed", "attention", "checkpointing", "fused_kernels", "torch_compile", "precision"}
USERS_JSON = {
    "zero_optimization": {"stage": 2},
    "train_batch_size": 12,
    "train_micro_batch_size_per_gpu": 3,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Adam", "params": {"lr": 3e-4, "adam_w_mode": False}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 7, "warmup_type": "linear"}},
}


def resolved(*argv):
    """The baseline, stock and optimized runs' settings, as each would resolve its own flags."""
    setups = setup_flags(resolve_settings(list(map(str, argv))), Path("out"))
    return [resolve_settings(setups[name]) for name in ("baseline", "stock", "optimized")]


def differing(one, other):
    return {name for name, value in one.by_flag().items() if other.by_flag()[name] != value}


def test_a_users_json_gives_all_three_its_batch_optimizer_and_schedule(tmp_path, text_file):
    path = tmp_path / "zero.json"
    path.write_text(json.dumps(USERS_JSON))
    baseline, stock, optimized = resolved("--deepspeed", path, "--train_file", text_file)

    for settings in baseline, stock:
        assert differing(settings, optimized) <= SPEED | {"output_dir", "optim"}
        assert (settings.json_adam, settings.json_schedule) == ("adam", optimized.json_schedule)
    assert baseline.json_schedule["type"] == "WarmupLR"
    assert baseline.trainer["gradient_accumulation_steps"] == 4
    assert baseline.trainer["learning_rate"] == 3e-4
    assert [settings.zero_stage for settings in (baseline, stock, optimized)] == [0, 2, 2]


def test_the_timed_samples_have_one_length():
    assert [settings.run.sample_stops_at_end for settings in resolved()] == [False] * 3


def test_other_spellings_of_speed_flags_reach_only_the_right_runs():
    baseline, stock, optimized = resolved(
        "--deepspeed_config", "zero2", "--bf16", "--gradient_checkpointing", "--no_cuda",
        "--evaluation_strategy", "steps", "--eval_steps", 5, "--save_steps", 5,
    )  # fmt: skip
    assert [s.precision for s in (baseline, stock, optimized)] == ["fp32", "bf16", "bf16"]
    assert [s.kernels.attention for s in (baseline, stock, optimized)] == ["eager", "sdpa", "flash"]
    assert [s.kernels.checkpointing for s in (baseline, stock, optimized)] == ["off", "off", "full"]
    assert not (baseline.kernels.fused_kernels or stock.kernels.fused_kernels)
    assert stock.trainer["optim"] == "adamw_torch_fused"
    assert (optimized.trainer["eval_strategy"], optimized.save.save_strategy) == ("epoch", "no")


def test_awkward_values_arrive_unchanged():
    *_, optimized = resolved(
        "--prompt=--a b=c", "--add_tokens", "<a>", "<b c>",
        "--lr_scheduler_type", "cosine", "--lr_scheduler_kwargs", '{"num_cycles": 2}',
    )  # fmt: skip
    assert optimized.run.prompt == "--a b=c"
    assert optimized.model.add_tokens == ("<a>", "<b c>")
    assert optimized.trainer["lr_scheduler_kwargs"] == {"num_cycles": 2}


def test_a_stream_is_one_epoch(text_file):
    *_, optimized = resolved("--train_file", text_file, "--streaming", "--max_steps", 9)
    assert (optimized.trainer["logging_steps"], optimized.trainer["eval_steps"]) == (9, 9)


@pytest.mark.parametrize(
    "flags",
    [["--push_to_hub"], ["--time_budget", "1h"], ["--do_eval"], ["--resume_from_checkpoint", "c"]],
)
def test_runs_that_cannot_be_compared_are_refused(flags):
    with pytest.raises(UserError, match=flags[0]):
        resolved(*flags)


def test_standard_input_is_refused():
    with pytest.raises(UserError, match="three times"):
        resolved("--train_file", "-")
