from dataclasses import replace

import pytest
import torch

from hfgpt2.errors import RunError
from hfgpt2.kernels import attention, loss, tiled_attention
from hfgpt2.models.fast import block as fast_block
from hfgpt2.models.fast import check as kernel_check
from hfgpt2.models.fast.apply import choose_kernels
from hfgpt2.models.fast.check import check_against_stock
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tiny

CHOSEN = attention.best_kernel(torch.device("cpu"), torch.float32, 16)
SOUND = attention.KERNELS["tiled"]


def check(config, dtype=torch.float32, isolated=True):
    settings = KernelSettings(checkpointing="selective")
    where = {"device": "cpu", "dtype": dtype}
    choice = choose_kernels(
        config, settings, **where, fused_loss=True, planned_tokens=None, isolated=isolated
    )
    check_against_stock(config, choice, **where)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", [lambda: tiny.gpt2(0.1), tiny.gpt_neo])
def test_sound_kernels_pass_and_leave_the_config_and_the_random_state_alone(family, dtype):
    config = family().config
    before, state = config.to_dict(), torch.get_rng_state()
    check(config, dtype)
    assert config.to_dict() == before
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_size", [64, 128])
def test_unscaled_scores_stay_well_clear_of_a_false_alarm(monkeypatch, head_size, dtype):
    """Another device rounds differently. The check raises if it disagrees."""
    monkeypatch.setitem(kernel_check._TOLERANCE, dtype, kernel_check._TOLERANCE[dtype] / 2)
    check(tiny.gpt_neo(hidden_size=2 * head_size, window_size=256).config, dtype)


def unlaunchable(*arguments):
    raise RuntimeError("no kernel image is available")


def renamed(q, k, v):
    raise AssertionError("its signature no longer fits the call")


def with_options(**changes):
    return lambda *given: SOUND(*given[:4], replace(given[4], **changes))


def leaking(q, k, v, documents, options):
    return SOUND(q, k, v, documents.of(q[..., 0, 0]), options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "kernel", [with_options(scale=1.0), with_options(dropout=0.0), leaking, unlaunchable, renamed]
)
def test_broken_attention_is_named(monkeypatch, kernel, dtype):
    monkeypatch.setitem(attention.KERNELS, CHOSEN, kernel)
    with pytest.raises(RunError, match="Train with --attention sdpa,"):
        check(tiny.gpt2(0.1).config, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [{"window": None}, {"scale": 16**-0.5}], ids=str)
def test_a_lost_window_or_an_unwanted_scale_is_caught(monkeypatch, change, dtype):
    monkeypatch.setitem(attention.KERNELS, CHOSEN, with_options(**change))
    with pytest.raises(RunError, match="Train with --attention sdpa,"):
        check(tiny.gpt_neo(window_size=256).config, dtype, isolated=False)


def test_a_backward_pass_with_another_mask_is_caught(monkeypatch):
    monkeypatch.setitem(attention.KERNELS, CHOSEN, SOUND)
    stream, seeds = tiled_attention.MaskStream, iter(range(100))
    monkeypatch.setattr(tiled_attention, "MaskStream", lambda rate, _: stream(rate, next(seeds)))
    with pytest.raises(RunError, match=r"attention dropout.*--attention sdpa"):
        check(tiny.gpt2(0.1).config)


@pytest.mark.parametrize(
    ("module", "name", "broken", "switch"),
    [
        (fast_block, "gelu", torch.relu, "--fused_kernels false"),
        (loss, "_head_matrix", lambda weight, _: weight * torch.nan, "--fused_kernels false"),
        (fast_block, "_normalize_again", lambda _, hidden: hidden, "--checkpointing off"),
    ],
)
def test_other_broken_kernels_are_named(monkeypatch, module, name, broken, switch):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(RunError, match=f"Train with {switch},"):
        check(tiny.gpt2().config)
