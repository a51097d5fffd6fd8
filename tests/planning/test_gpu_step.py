"""The plan follows the step that a GPU would take."""

import json
from dataclasses import replace

import pytest
from transformers import GPT2Config

from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.planning import fitting, search
from hfgpt2.planning.cards import GIB
from hfgpt2.planning.cluster import named_cluster
from hfgpt2.planning.setup import setup_of
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.training.engine import replay_trial
from tests.support import plans

SMALL = "--model_name_or_path gpt2 --hardware H100 --deepspeed zero2"
MIDDLE = (
    "--config_name gpt2 --config_overrides n_layer=6,n_embd=512,n_head=8,vocab_size=40000 "
    "--hardware H100 --gradient_accumulation_steps 3"
)
TIMED = json.dumps({"zero_optimization": {"stage": 2}, "wall_clock_breakdown": True})


@pytest.mark.parametrize("hardware", ["A100", "2xA100", "2xCPU"])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--deepspeed zero1",
        "--deepspeed zero2 --keep_deepspeed_engine",
        "--deepspeed zero2 --fused_kernels false --cuda_graphs true",
        "--deepspeed zero2 --checkpointing full",
        "--deepspeed zero2_offload",
        "--deepspeed zero3",
        f"--deepspeed {TIMED.replace(' ', '')}",
    ],
)
def test_the_engine_and_the_graph_are_planned_where_train_has_them(flags, hardware):
    cluster = named_cluster(hardware)
    settings = resolve_settings(["--train_file", "a.txt", *flags.split()], machine=cluster.machine)
    setup = setup_of(settings, GPT2Config(), cluster)
    kernels = KernelChoice("sdpa", settings.kernels.checkpointing)
    assert setup.skips_engine == settings.skips_engine
    assert setup.replays == (replay_trial.obstacle(settings, kernels) is None)


# From a simulated card: the run's real allocations and launches, and a roofline for each kernel.
@pytest.mark.parametrize(
    ("flags", "gib", "milliseconds"),
    [
        (SMALL, 4.18, 20.25),
        (f"{SMALL} --cuda_graphs false", 3.92, 26.8),
        (f"{MIDDLE} --precision bf16", 2.11, 22.3),
        (f"{MIDDLE} --precision bf16 --attention sdpa --fused_kernels false", 6.55, 62.1),
        (f"{MIDDLE} --deepspeed zero2 --keep_deepspeed_engine", 1.67, 37.8),
        (f"{MIDDLE} --deepspeed zero2 --keep_deepspeed_engine --cuda_graphs false", 1.64, 100),
        (f"{MIDDLE} --deepspeed zero3", 1.75, 324),
    ],
)
def test_plans_are_near_a_simulated_card(flags, gib, milliseconds):
    plan = plans.report(flags).given
    assert plan.memory.peak_bytes / GIB == pytest.approx(gib, rel=0.06)
    assert plan.speed.step_seconds * 1e3 == pytest.approx(milliseconds, rel=0.15)


def test_a_graph_is_left_out_where_only_the_plain_step_fits():
    setup = plans.setup(SMALL)
    roomy, plain = search.plan_of(setup), search.plan_of(replace(setup, cuda_graphs=False))
    assert roomy.replays and roomy.memory.peak_bytes > plain.memory.peak_bytes
    tight = search.plan_of(replace(setup, cluster=named_cluster("H100-5.2GB")))
    assert tight.fits and not tight.replays and tight.memory == plain.memory


def test_auto_fit_leaves_a_stage_whose_hooks_keep_the_card_waiting(monkeypatch):
    cluster = named_cluster("H100")
    monkeypatch.setattr(fitting, "this_cluster", lambda *_: cluster)
    argv = ["--train_file", "a.txt", "--deepspeed", "zero3"]
    settings = resolve_settings(argv, machine=cluster.machine)
    assert fitting.fitted_flags(settings, GPT2Config())[:2] == ["--deepspeed", "zero1"]


def test_only_a_long_run_is_planned_as_compiled():
    short, long = (plans.report(SMALL, "--max_steps", steps).given for steps in (100, 100_000))
    assert long.setup.compiled and not short.setup.compiled
    assert long.speed.step_seconds < short.speed.step_seconds
    assert not plans.setup(SMALL, "--max_steps 100000 --torch_compile false").compiled
