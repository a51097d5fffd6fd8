import pytest
import torch
from transformers.activations import NewGELUActivation

from hfgpt2.kernels.gelu import gelu
from tests.support.agreement import Allocations
from tests.support.kernels import (
    BUILDS,
    DEVICES,
    TOLERANCE,
    output_and_gradients,
    require_dtype,
    threads,
    use_build,
)


def compare(x):
    # One thread's pieces are small enough for these inputs to need several.
    with threads(1):
        actual = output_and_gradients(gelu, x=x)
    expected = output_and_gradients(NewGELUActivation(), x=x.cpu().double())
    expected = {name: tensor.to(x.dtype) for name, tensor in expected.items()}
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=2 * torch.finfo(x.dtype).eps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_each_output_and_gradient_matches_stock(device, dtype):
    require_dtype(device, dtype)
    x = torch.linspace(-12, 12, 301 * 499).view(301, 499)
    x[0, :5] = torch.tensor([0, -300, 300, -60_000, 60_000])
    compare(x.to(device, dtype).T)


@pytest.mark.parametrize("build", [*BUILDS, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_so_do_those_of_each_build_and_a_nan_stays_one(monkeypatch, build, dtype):
    use_build(monkeypatch, build)
    for count in 0, 1, 15, 2**16 + 17:
        compare(torch.linspace(-12, 12, count).to(dtype))
    every_bit_set = torch.full((20,), -1, dtype=torch.int32).view(torch.float32)
    assert gelu(every_bit_set.to(dtype)).isnan().all()


def test_the_default_dtype_does_not_round_its_constants(monkeypatch):
    use_build(monkeypatch, None)
    x = torch.linspace(-4, 4, 1000)
    torch.set_default_dtype(torch.bfloat16)
    try:
        compare(x)
    finally:
        torch.set_default_dtype(torch.float32)


def test_it_keeps_nothing_but_its_input():
    x = torch.ones(100, 100, requires_grad=True)
    with Allocations() as allocations:
        output = gelu(x)
    assert allocations.alive() == output.nbytes
