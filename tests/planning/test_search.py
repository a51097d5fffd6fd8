from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfgpt2.planning import search
from hfgpt2.planning.cards import GIB
from hfgpt2.planning.cluster import named_cluster
from hfgpt2.planning.flags import with_flags
from hfgpt2.planning.setup import Setup
from hfgpt2.planning.shape import Shape
from hfgpt2.planning.speed import estimate_speed
from tests.support import plans

SMALL, SMALL_WEIGHTS = "--model_name_or_path gpt2", 124_439_808


@st.composite
def setups(draw):
    heads = draw(st.integers(2, 32))
    sizes = draw(st.integers(2, 64)), 64 * heads, heads, 256 * heads, 50257, 1024
    return Setup(
        Shape("gpt2", *sizes, True, True, True, True),
        named_cluster(draw(st.sampled_from(["RTX2060", "4xT4", "2x8xA100", "2xCPU-16GB"]))),
        length=draw(st.sampled_from([128, 1024])),
        micro_batch=draw(st.integers(1, 6)),
        accumulation=draw(st.integers(1, 3)),
        precision=draw(st.sampled_from(["fp32", "fp16"])),
        optim=draw(st.sampled_from(["adamw_torch_fused", "adafactor"])),
        lora_rank=draw(st.sampled_from([0, 8])),
    )


@settings(max_examples=25)
@given(setups())
def test_the_choice_fits_is_fastest_and_keeps_the_maths(setup):
    options = search.alternatives(setup)
    fitting = [plan.speed.step_seconds for plan in options if plan.fits]
    if not (best := search.fastest(options)):
        assert not fitting
        return
    assert best.memory.peak_bytes <= setup.cluster.device_room
    assert best.speed.step_seconds <= 1.05 * min(fitting)
    assert best.setup.global_batch == setup.global_batch
    free = ("sharding", "checkpointing", "micro_batch", "accumulation")
    assert replace(best.setup, **{name: getattr(setup, name) for name in free}) == setup
    assert setup.optim != "adafactor" or best.setup.sharding is None


@given(setups())
def test_a_larger_micro_batch_never_needs_less(setup):
    larger = replace(setup, micro_batch=setup.micro_batch + 1)
    assert search.plan_of(larger).memory.peak_bytes >= search.plan_of(setup).memory.peak_bytes


def test_a_large_evaluation_batch_is_lowered_only_if_it_must_be():
    flags = f"{SMALL} --hardware T4 --fp16 --per_device_eval_batch_size"
    assert "--per_device_eval_batch_size" not in plans.report(flags, 16).flags
    assert "--per_device_eval_batch_size" in plans.report(flags, 4096).flags


def test_when_nothing_fits_it_says_what_would():
    report = plans.report("--model_name_or_path gpt2-xl --hardware T4 --host_memory 16GB --fp16")
    assert report.recommended is None and report.command is None
    changes = [text for text, plan in report.others if plan.fits]
    assert len(changes) == len(report.others)
    for expected in ("--lora_rank", "GiB of host memory", "x T4"):
        assert any(expected in text for text in changes)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("gpt2-medium --deepspeed zero2 --hardware RTX2060-6GB --host_memory 6GB", " x RTX2060"),
        ("gpt2-xl --deepspeed zero2 --hardware V100 --host_memory 12GB", "adafactor"),
        ("gpt2-xl --recipe protgpt2_16gb --hardware V100 --host_memory 12GB", "adafactor"),
        ("gpt2-xl --hardware V100 --host_memory 20GB", "zero3_nvme"),
        ("gpt2 --optim adamw_8bit --deepspeed baseline --hardware V100", "--precision fp16"),
    ],
)
def test_following_a_tip_or_remedy_gives_its_batch_and_precision_and_fits(flags, expected):
    argv = ["--model_name_or_path", *flags.split()]
    others = plans.report(*argv).others
    assert any(expected in text for text, _ in others)
    for text, promised in others:
        cluster = promised.setup.cluster
        added = text[text.index("--") :].split() if "--" in text else []
        added += ["--hardware", f"{cluster.devices}x{cluster.card.name}"]
        added += ["--host_memory", f"{cluster.host_bytes / GIB}GiB"] if cluster.host_bytes else []
        followed = plans.report(*with_flags(argv, added)).recommended.setup
        assert followed.global_batch == promised.setup.global_batch, text
        assert followed.precision == promised.setup.precision, text


def test_auto_is_the_default_but_for_the_buckets():
    keys = ("sub_group_size", "stage3_max_live_parameters", "reduce_bucket_size")
    offload = {"device": "nvme", "max_in_cpu": "auto"}
    sharding = {"stage": 3, "offload_param": offload, **dict.fromkeys(keys, "auto")}
    setup = replace(plans.setup(SMALL, "--hardware 4xV100"), sharding=sharding)
    assert [setup.zero_size(key) for key in keys] == [1e9, 1e9, 768**2]
    assert search.plan_of(setup).memory.nvme_bytes == 0


def test_a_shorter_block_and_the_fast_path_are_remedies():
    flags = "--max_positions 32768 --block_size 32768 --attention eager --checkpointing full"
    changes = [text for text, _ in plans.report(SMALL, "--hardware T4", flags).others]
    assert "--attention flash --fused_kernels true" in changes and "--block_size 8192" in changes


def test_precision_is_a_tip_and_never_the_recommendation():
    report = plans.report(SMALL, "--hardware V100")
    assert report.recommended.setup.precision == "fp32"
    assert [text for text, _ in report.others] == ["--precision fp16"]


def test_a_pipeline_is_offered_over_a_slow_network():
    flags = "--recipe megatron_gpt2_two_nodes --hardware 16xA100-40GB --network_gbps 10"
    ((text, plan),) = (report := plans.report(flags)).others
    assert text.startswith("--pipeline_stages")
    followed = plans.setup(flags, text)
    assert followed.global_batch == plan.setup.global_batch == report.given.setup.global_batch


@pytest.mark.parametrize(("name", "passes"), [("zero1", 3), ("zero2", 9), ("zero3", 12)])
def test_what_each_stage_sends(name, passes):
    flags = "--hardware 8xA100 --gradient_accumulation_steps 4 --cuda_graphs false --deepspeed"
    setup = plans.setup(SMALL, flags, name)
    assert estimate_speed(setup).sent_bytes == passes * 2 * SMALL_WEIGHTS * 7 / 8
    assert estimate_speed(replace(setup, cluster=named_cluster("A100"))).sent_bytes == 0


def test_under_a_graph_stage_2_exchanges_once_a_step():
    flags = "--hardware 8xA100 --gradient_accumulation_steps 4 --deepspeed zero2"
    assert plans.report(SMALL, flags).given.speed.sent_bytes == 3 * 2 * SMALL_WEIGHTS * 7 / 8


def test_an_even_pipeline_idles_as_the_textbook_says():
    even = "--config_name gpt2-xl --config_overrides vocab_size=64 --hardware 4xA100"
    setup = plans.setup(even, "--pipeline_stages 4 --gradient_accumulation_steps 9")
    assert estimate_speed(setup).idle_share == pytest.approx(3 / 12, abs=0.01)
