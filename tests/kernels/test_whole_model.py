"""The kernels together in a model, compiled or on a card."""

import copy
from itertools import product

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from hfgpt2.kernels import loss
from hfgpt2.models.fast import block as fast_block
from hfgpt2.models.fast.apply import KernelChoice, apply_kernels, choose_kernels, optimize
from hfgpt2.models.fast.check import check_against_stock
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tiny
from tests.support.agreement import assert_agree, batch, loss_and_gradients, sharpened
from tests.support.kernels import GPU_KERNELS, find_kernel, require_dtype

FAMILIES = pytest.mark.parametrize("family", [tiny.gpt2, tiny.gpt_neo])
MODES = ["off", "selective", "full"]
TOLERANCE = {torch.float32: 5e-5, torch.float16: 0.01, torch.bfloat16: 0.06}
SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
PACKED = [[25, 15], [40]]


def forget_compiled():
    fast_block._compiled.cache_clear()
    loss._compiled_softmax.cache_clear()
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """Past its limit of shapes the compiler runs the plain code, which would prove nothing."""
    forget_compiled()
    yield
    forget_compiled()


def pair(stock, checkpointing, attention="eager", compiled=True):
    stock = sharpened(stock)
    stock.set_attn_implementation("eager")
    fast = copy.deepcopy(stock)
    fused = {"fused_kernels": True, "fused_loss": True, "head_size": 16}
    apply_kernels(fast, KernelChoice(attention, checkpointing, compiled=compiled, **fused))
    return fast, stock


def compare(fast, stock, device, dtype, autocast=False):
    require_dtype(device, dtype)
    fast.to(device, torch.float32 if autocast else dtype)
    for inputs in batch(), batch(documents=PACKED):
        fast.zero_grad()
        with torch.autocast(device, dtype, enabled=autocast):
            mean = fast(**{name: tensor.to(device) for name, tensor in inputs.items()}).loss
        (mean * 256).backward()
        gradients = {name: p.grad.cpu().float() / 256 for name, p in fast.named_parameters()}
        expected = loss_and_gradients(stock, inputs)
        assert_agree({"loss": mean.cpu()} | gradients, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [
        (tiny.gpt2, "selective"),
        pytest.param(tiny.gpt2, "off", marks=SLOW),
        pytest.param(tiny.gpt2, "full", marks=SLOW),
        pytest.param(tiny.gpt_neo, "selective", marks=SLOW),
    ],
)
def test_all_layers_and_layouts_share_three_whole_graphs(monkeypatch, family, checkpointing):
    """Both halves of a block, and the loss. Generating their code is left to the slow tests."""
    compile_, backend = torch.compile, CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile_(f, backend=backend, fullgraph=True)
    )
    compare(*pair(family(), checkpointing), "cpu", torch.float32)
    assert backend.frame_count == 3


@pytest.mark.parametrize(
    ("device", "family", "checkpointing", "dtype", "autocast"),
    [
        pytest.param("cpu", tiny.gpt2, "selective", torch.float32, False, marks=SLOW),
        pytest.param("cpu", tiny.gpt_neo, "full", torch.bfloat16, True, marks=SLOW),
        pytest.param("cuda", tiny.gpt2, "off", torch.bfloat16, False, marks=GPU),
        pytest.param("cuda", tiny.gpt2, "selective", torch.float16, True, marks=GPU),
        pytest.param("cuda", tiny.gpt_neo, "full", torch.float32, False, marks=GPU),
    ],
)
def test_compiled_model_matches_stock(device, family, checkpointing, dtype, autocast):
    compare(*pair(family(), checkpointing, "flash"), device, dtype, autocast)


@pytest.mark.parametrize("checkpointing", MODES)
@pytest.mark.parametrize(
    ("device", "compiled"),
    [
        pytest.param("cpu", True, marks=SLOW),
        pytest.param("cuda", True, marks=GPU),
        pytest.param("cuda", False, marks=GPU),
    ],
)
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(device, compiled, checkpointing):
    """With the seed fixed, that holds only if the backward pass uses the forward's masks."""
    fast, _ = pair(tiny.gpt2(0.3), checkpointing, "flash", compiled)
    fast.to(device)
    inputs = {name: tensor.to(device) for name, tensor in batch().items()}
    first = loss_and_gradients(fast, inputs)
    assert loss_and_gradients(fast, inputs, seed=1)["loss"] != first["loss"]
    weight, gradient = fast.transformer.wpe.weight, first["transformer.wpe.weight"]
    step = 0.003 * gradient / gradient.norm()
    losses = []
    for move in step, -2 * step:
        weight.data.add_(move)
        losses.append(loss_and_gradients(fast, inputs)["loss"].item())
    assert (losses[0] - losses[1]) / 0.006 == pytest.approx(gradient.norm().item(), rel=0.01)


@GPU
@FAMILIES
@pytest.mark.parametrize("attention", GPU_KERNELS)
@pytest.mark.parametrize("checkpointing", MODES)
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, False), *product([torch.float16, torch.bfloat16], [False, True])],
)
def test_model_matches_stock_on_a_card(
    monkeypatch, family, attention, checkpointing, dtype, autocast
):
    find_kernel(monkeypatch, attention, "cuda", dtype, 16)
    compare(*pair(family(), checkpointing, attention, compiled=False), "cuda", dtype, autocast)


@GPU
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_start_up_check_passes_on_a_card_and_leaves_its_generator_alone(dtype, compiled):
    require_dtype("cuda", dtype)
    config, where = tiny.gpt2(0.1, n_embd=128).config, {"device": "cuda", "dtype": dtype}
    options = {"fused_loss": True, "planned_tokens": None, "isolated": True}
    choice = choose_kernels(config, KernelSettings(torch_compile=compiled), **where, **options)
    state = torch.cuda.get_rng_state()
    check_against_stock(config, choice, **where)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@SLOW
@pytest.mark.parametrize("checkpointing", MODES)
def test_a_user_may_compile_the_whole_model_around_the_c_kernels(monkeypatch, checkpointing):
    find_kernel(monkeypatch, "native")
    fast, stock = pair(tiny.gpt2(), checkpointing)
    fused = {"fused_kernels": True, "fused_loss": True}
    apply_kernels(fast, KernelChoice("native", checkpointing, matmul="native", **fused))
    fast.compile(backend="aot_eager")
    compare(fast, stock, "cpu", torch.float32)


def test_a_users_own_loss_function_is_used_and_mentioned(caplog):
    model = optimize(tiny.gpt2(), fused_loss=True)
    model.loss_function = lambda logits, *_, **__: logits.square().mean()
    output = model(**batch())
    assert output.loss == output.logits.square().mean()
    assert "loss_function of its own" in caplog.text


def test_selective_checkpointing_recomputes_a_users_own_norm():
    class Doubled(torch.nn.LayerNorm):
        def forward(self, hidden):
            return 2 * super().forward(hidden)

    model = tiny.gpt2()
    model.transformer.h[0].ln_1 = Doubled(32)
    compare(*pair(model, "selective", compiled=False), "cpu", torch.float32)
