"""What can be known about the GPU kernels without a card: our calls, and when we make them.

The stand-ins take the real functions' arguments, and do what those are documented to do.
"""

import inspect
import logging
import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import pytest
import torch
from torch.nn.attention import varlen

from hfgpt2.errors import UserError
from hfgpt2.kernels import attention, trial
from hfgpt2.kernels.attention import KERNELS, Options
from hfgpt2.models.fast.choice import choose_kernels
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tiny
from tests.support.agreement import assert_agree
from tests.support.kernels import attend, documents_of, projections, stock_attention, visible

PACKED = [[11, 1, 18], [30]]
FLASH_OPERATOR = torch.ops.aten._flash_attention_forward


def flash_attn_func(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    """Query i sees the keys from i - left to i + right, both included; -1 is no limit."""
    assert q.ndim == 4 and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
    seen = seen.triu(-left) if left >= 0 else seen
    seen = seen.tril(right) if right >= 0 else seen
    kept = torch.dropout(torch.ones(len(q), q.shape[2], *seen.shape), dropout_p, True)
    return stock_attention(q, k, v, seen, softmax_scale, kept).contiguous()


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **as_for_whole_rows
):
    for borders, longest in (cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k):
        assert borders.dtype == torch.int32 and (borders[0], borders[-1]) == (0, len(q))
        assert type(longest) is int and longest == borders.diff().max()
    spans = (slice(*pair) for pair in pairwise(cu_seqlens_q.tolist()))
    pieces = ((x[None, span] for x in (q, k, v)) for span in spans)
    return torch.cat([flash_attn_func(*piece, **as_for_whole_rows)[0] for piece in pieces])


def flash_attention_forward(q, k, v, borders, key_borders, longest, keys, dropout, **options):
    """PyTorch's operator, which is also given the call, on tensors without data."""
    tensors = (x.to("meta") for x in (q, k, v))
    FLASH_OPERATOR(*tensors, borders, key_borders, longest, keys, dropout, **options)
    window = [options[f"window_size_{side}"] for side in ("left", "right")]
    shared = {
        "dropout_p": dropout,
        "softmax_scale": options["scale"],
        "causal": options["is_causal"],
        "window_size": [-1 if size is None else size for size in window],
    }
    if borders is None:
        return [flash_attn_func(q, k, v, **shared)]
    return [flash_attn_varlen_func(q, k, v, borders, key_borders, longest, keys, **shared)]


@pytest.fixture
def flash_attn(monkeypatch):
    module = ModuleType("flash_attn")
    module.__spec__, module.__version__ = ModuleSpec("flash_attn", None), "2.8.3"
    module.flash_attn_func, module.flash_attn_varlen_func = flash_attn_func, flash_attn_varlen_func
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention_forward)
    return module


@pytest.mark.usefixtures("flash_attn")
@pytest.mark.parametrize("name", ["flash_attn", "torch_flash"])
@pytest.mark.parametrize("layout", [[[30], [30]], PACKED], ids=["rows", "packed"])
@pytest.mark.parametrize("window", [None, 2, 7, 100])
class TestCalls:
    def test_they_ask_for_the_stock_result(self, name, layout, window):
        qkv = projections(layout, 2, 8)
        actual = attend(KERNELS[name], qkv, documents_of(layout), Options(0.7, window))
        assert_agree(actual, attend(stock_attention, qkv, visible(layout, window), 0.7))

    def test_they_keep_dropout(self, name, layout, window):
        q, k, v = torch.zeros(3, 2, 30, 100, 8)
        torch.manual_seed(0)
        output = KERNELS[name](q, k, v + 1, documents_of(layout), Options(1.0, window, 0.25))
        # A row's first token sees one key, so its output is that key's mask.
        assert output[:, 0].unique().tolist() == [0, pytest.approx(1 / 0.75)]


def test_the_real_operator_takes_our_call():
    """Tensors without data run all of it but the kernel, backward pass included."""
    qkv = projections(PACKED, 2, 8, torch.float16, "meta").requires_grad_()
    output = KERNELS["torch_flash"](*qkv.unbind(2), documents_of(PACKED), Options(0.7, 5))
    output.sum().backward()
    assert output.shape == (2, 30, 2, 8) and qkv.grad.shape == qkv.shape


@pytest.fixture
def choose(monkeypatch, flash_attn, caplog):
    """The attention kernel for an imagined card, and the warnings on the way."""

    def on_card(card=(8, 0), dtype=torch.bfloat16, model=tiny.gpt2, isolated=False, **settings):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
        attention.obstacle.cache_clear()
        caplog.clear()
        options = {"dtype": dtype, "fused_loss": True, "planned_tokens": 0, "isolated": isolated}
        choice = choose_kernels(
            model().config, KernelSettings(**settings), device="cuda", **options
        )
        notes = [entry.getMessage() for entry in caplog.records if entry.levelno >= logging.WARNING]
        return choice.attention, " ".join(notes)

    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    yield on_card
    attention.obstacle.cache_clear()


def test_the_package_comes_first(choose):
    with_dropout = {"model": lambda: tiny.gpt2(0.1)}
    assert choose() == choose((9, 0), torch.float16, **with_dropout) == ("flash_attn", "")


def test_hopper_takes_cudnn_for_plain_attention_if_it_passes_its_trial(choose, monkeypatch):
    monkeypatch.setattr(attention, "_compare_cudnn", lambda *_: None)
    assert choose((9, 0)) == ("cudnn", "")
    assert choose((9, 0), isolated=True) == choose((9, 0), model=tiny.gpt_neo) == ("flash_attn", "")
    monkeypatch.setattr(attention, "_compare_cudnn", lambda *_: trial.require_no_slower(2, 1))
    kernel, note = choose((9, 0))
    assert kernel == "flash_attn" and "without cuDNN's attention: it is slower" in note


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"card": (7, 5), "dtype": torch.float16}, "Ampere"),
        ({"dtype": torch.float32}, "bf16 or fp16"),
        ({"model": lambda: tiny.gpt2(n_embd=40)}, "heads of size 20"),
    ],
)
def test_where_no_flash_kernel_runs_sdpa_does_and_says_why(choose, machine, reason):
    kernel, note = choose(**machine)
    assert kernel == "sdpa" and reason in note
    with pytest.raises(UserError, match=reason):
        choose(**machine, attention="flash_attn")


def test_a_package_version_without_dropout_is_passed_over(choose, flash_attn):
    flash_attn.__version__ = "3.0.0"
    kernel, note = choose()
    assert kernel == "torch_flash" and "no attention dropout" in note


def test_so_is_a_package_that_does_not_load(choose, monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise OSError('libcudart.so is missing')")
    monkeypatch.delitem(sys.modules, "flash_attn")
    monkeypatch.syspath_prepend(tmp_path)
    kernel, note = choose()
    assert kernel == "torch_flash" and "libcudart" in note


def test_without_the_package_pytorchs_kernel_takes_everything(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert choose(model=lambda: tiny.gpt2(0.1), isolated=True) == ("torch_flash", "")
    assert choose(model=lambda: tiny.gpt_neo(attention_dropout=0.1)) == ("torch_flash", "")


def test_the_public_functions_still_lack_what_we_need():
    """Once this fails, compat/attention_ops.py can call `varlen_attn`."""
    assert not any("dropout" in name for name in inspect.signature(varlen.varlen_attn).parameters)


@pytest.mark.parametrize("layout", [[[30], [30]], PACKED], ids=["rows", "packed"])
@pytest.mark.parametrize("window", [None, 7])
def test_the_mask_for_older_cards_hides_what_stock_attention_does(layout, window):
    borders = documents_of(layout).for_card(30)
    bias = borders.bias(torch.zeros(2), window)
    assert torch.equal(bias.expand(2, 1, 30, 30) == 0, visible(layout, window))
    assert bias.stride(2) % 16 == 0 and bias is borders.bias(torch.zeros(2), window)
