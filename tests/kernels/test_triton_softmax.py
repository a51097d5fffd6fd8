"""The Triton kernel without a card: its numbers in Triton's interpreter, and that it compiles."""

import importlib.util
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

from hfgpt2.kernels import loss
from tests.kernels.test_loss import compare, problem
from tests.support import launch
from tests.support.agreement import assert_agree
from tests.support.kernels import TOLERANCE

triton = pytest.importorskip("triton")


def load(monkeypatch, interpret):
    """Triton decides between interpreting and compiling when a kernel is defined."""
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interpret)))
    spec = importlib.util.find_spec("hfgpt2.kernels.triton_softmax")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def interpreted_check():
    with pytest.MonkeyPatch.context() as monkeypatch:
        module = load(monkeypatch, interpret=True)
        module.BLOCK = 64
        # The interpreter has no bf16 arithmetic of its own. A card's tests cover that.
        for dtype in (torch.float32, torch.float16):
            for offset, spread in (0, 1), (-108, 4), (0, 60):
                torch.manual_seed(0)
                logits = (torch.randn(5, 200) * spread + offset).to(dtype)
                logits[:, 190:] = 1000  # padding
                targets = torch.tensor([[0], [63], [64], [189], [7]])
                exact = logits[:, :190].double().requires_grad_()
                losses = cross_entropy(exact, targets[:, 0], reduction="none")
                expected = {"loss": losses, "grad": torch.autograd.grad(losses.sum(), exact)[0]}
                actual, gradient = module.softmax_gradient(logits, targets, 190)
                assert gradient is logits and not gradient[:, 190:].any()
                results = {"loss": actual[:, 0], "grad": gradient[:, :190]}
                assert_agree(results, expected, TOLERANCE[dtype])
            monkeypatch.setattr(loss, "_softmax_for", lambda *_: module.softmax_gradient)
            compare(*problem(dtype, length=20), TOLERANCE[dtype])


def test_its_numbers_in_the_interpreter():
    """In a process of its own, since Triton's library functions are defined at its import."""
    code = "from tests.kernels.test_triton_softmax import *; interpreted_check()"
    launch.run_command(sys.executable, "-c", code, env={"TRITON_INTERPRET": "1"}).ok()


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(75, "fp16"), (80, "bf16"), (86, "fp32"), (89, "fp16"), (90, "bf16")],
)
def test_it_compiles_for_every_card(monkeypatch, tmp_path, capability, dtype):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = load(monkeypatch, interpret=False)
    types = {"logits": f"*{dtype}", "targets": "*i64", "losses": "*fp32", "vocabulary": "i32"}
    constants = {"width": 50304, "BLOCK": module.BLOCK}
    source = triton.compiler.ASTSource(
        module.softmax_gradient_kernel,
        types | dict.fromkeys(constants, "constexpr"),
        constants,
        {(0,): [["tt.divisibility", 16]]},
    )
    compiled = triton.compile(
        source, GPUTarget("cuda", capability, 32), {"num_warps": module.WARPS}
    )
    ptx = compiled.asm["ptx"]
    assert compiled.asm["cubin"] and f"sm_{capability}" in ptx
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx, "16 bytes at a time"
