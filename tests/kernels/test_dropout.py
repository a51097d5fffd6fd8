from itertools import combinations

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hfgpt2.kernels.attention import Options
from hfgpt2.kernels.dropout import dropout
from tests.support.agreement import Allocations, assert_agree
from tests.support.kernels import (
    DEVICES,
    EVERY_KERNEL,
    GPU_KERNELS,
    TOLERANCE,
    attend,
    documents_of,
    find_kernel,
    output_and_gradients,
    projections,
    stock_attention,
    visible,
)

KERNELS = pytest.mark.parametrize(("device", "name"), EVERY_KERNEL)
RATES = pytest.mark.parametrize("rate", [0.1, 0.5])
# The one type that every kernel of the device takes.
DTYPES = {"cpu": torch.float32, "cuda": torch.float16}
HEAD_SIZE = 64


def assert_rate(dropped, rate, slack=0.0):
    """Within five standard deviations."""
    spread = (rate * (1 - rate) / dropped.numel()) ** 0.5
    assert dropped.float().mean().item() == pytest.approx(rate, abs=5 * spread + slack)


def assert_independent(*masks):
    """Of masks with a rate of one half."""
    for one, other in combinations(masks, 2):
        assert_rate(one != other, 0.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("rate", [0.003, 0.1, 0.5, 0.9])
def test_residual_dropout_has_the_right_rate_and_scale(device, dtype, rate):
    torch.manual_seed(0)
    output = dropout(torch.ones(3, 333, 501, dtype=dtype, device=device), rate)
    assert output.dtype == dtype
    assert_rate(output == 0, rate)
    precision = max(torch.finfo(dtype).eps, 1e-4)
    assert output.unique().tolist() == [0, pytest.approx(1 / (1 - rate), rel=precision)]


def test_rates_of_zero_and_one_keep_all_and_nothing():
    values, state = torch.arange(1.0, 300_000), torch.get_rng_state()
    assert torch.equal(dropout(values, 0.0), values)
    assert torch.equal(torch.get_rng_state(), state)
    assert not dropout(values, 1.0).any()


def test_residual_masks_follow_the_seed_and_differ_between_rows_and_calls():
    def two_calls(seed):
        torch.manual_seed(seed)
        return torch.cat([dropout(torch.ones(2, 9999), 0.5) == 0 for _ in range(2)])

    masks = two_calls(0)
    assert torch.equal(masks, two_calls(0))
    assert_independent(*masks, *two_calls(1), masks[0].roll(1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_residual_backward_pass_uses_the_forward_mask(device, reentrant):
    def layer(x):
        return dropout(x.T, 0.3).square()

    def checkpointed(x):
        return checkpoint(layer, x, use_reentrant=reentrant)

    x = torch.rand(33, 71, device=device) + 1
    actual = output_and_gradients(layer if reentrant is None else checkpointed, x=x)
    kept = (actual["output"] != 0) / 0.7
    assert_agree(actual, output_and_gradients(lambda x: (x.T * kept).square(), x=x.cpu()), 1e-4)


def test_residual_dropout_keeps_no_mask():
    values = torch.ones(100, 100, requires_grad=True)
    with Allocations() as allocations:
        output = dropout(values, 0.1)
    assert allocations.alive() == output.nbytes


def attention_mask(kernel, device, layout, heads, options, seed=0):
    """[rows, heads, queries, keys]: what dropout multiplies each visible weight by.

    With equal scores and one-hot values, the output is the dropped weights themselves.
    """
    length, seen, columns = sum(layout[0]), visible(layout, options.window), []
    for start in range(0, length, HEAD_SIZE):
        qkv = torch.zeros(len(layout), length, 3, heads, HEAD_SIZE)
        qkv[:, start:, 2] = torch.eye(length - start, HEAD_SIZE)[:, None]
        # With gradients, since they are part of how sdpa picks its kernel.
        qkv = qkv.to(device, DTYPES[device]).requires_grad_()
        torch.manual_seed(seed)
        columns.append(kernel(*qkv.unbind(2), documents_of(layout, device), options).detach())
    weights = torch.cat(columns, -1)[..., :length].transpose(1, 2).float().cpu()
    return weights * seen.sum(-1, keepdim=True)


@KERNELS
@RATES
def test_attention_dropout_has_the_right_rate_and_scale(monkeypatch, device, name, rate):
    kernel, layout = find_kernel(monkeypatch, name, device, DTYPES[device]), [[150], [150]]
    mask = attention_mask(kernel, device, layout, 4, Options(1.0, dropout=rate))
    factors = mask.masked_select(visible(layout, None))
    # Flash kernels round the rate to eight bits.
    assert_rate(factors == 0, rate, slack=1 / 256 if device == "cuda" else 0)
    kept = factors[factors != 0]
    assert (kept * (1 - rate) - 1).abs().max() < TOLERANCE[DTYPES[device]] + 1e-4


@KERNELS
def test_rows_heads_tiles_and_seeds_get_different_attention_masks(monkeypatch, device, name):
    kernel = find_kernel(monkeypatch, name, device, DTYPES[device])
    options = Options(1.0, dropout=0.5)
    first, second = (
        attention_mask(kernel, device, [[192], [192]], 13, options, seed) == 0 for seed in (0, 1)
    )
    tiles = first[0, 0, 64:128, :64], first[0, 0, 128:, 64:128]
    corner = first[..., 128:, :64]
    others = corner[1, 0], corner[0, 1], corner[0, 12], second[0, 0, 128:, :64]
    assert_independent(corner[0, 0], *tiles, *others)
    for axis in -1, -2:
        for distance in 1, 8, 16:
            assert_rate(corner != corner.roll(distance, axis), 0.5)


@KERNELS
def test_each_call_draws_a_new_attention_mask(monkeypatch, device, name):
    kernel = find_kernel(monkeypatch, name, device, DTYPES[device])
    qkv = projections([[40]], 1, HEAD_SIZE, DTYPES[device], device).unbind(2)
    arguments = documents_of([[40]], device), Options(0.1, dropout=0.5)
    assert not torch.equal(kernel(*qkv, *arguments), kernel(*qkv, *arguments))


@KERNELS
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("layout", "window"), [([[170], [170]], None), ([[170]], 70), ([[101, 69], [170]], None)]
)
def test_attention_matches_stock_given_the_forward_mask(
    monkeypatch, device, name, checkpointed, layout, window
):
    dtype, options = DTYPES[device], Options(0.2, window, dropout=0.25)
    kernel = find_kernel(monkeypatch, name, device, dtype)
    kept = (attention_mask(kernel, device, layout, 2, options) != 0) / 0.75
    qkv = projections(layout, 2, HEAD_SIZE, dtype, device)
    expected = attend(stock_attention, qkv.cpu().double(), visible(layout, window), 0.2, kept)

    def run(*given):
        output = checkpoint(kernel, *given, use_reentrant=False) if checkpointed else kernel(*given)
        torch.manual_seed(99)  # the generators move on before the backward pass
        return output

    torch.manual_seed(0)
    assert_agree(
        attend(run, qkv, documents_of(layout, device), options), expected, TOLERANCE[dtype]
    )


@pytest.mark.parametrize("name", ["native", "tiled"])
def test_an_attention_rate_of_one_gives_zeros(monkeypatch, name):
    arguments = documents_of([[70]]), Options(1.0, dropout=1.0)
    results = attend(find_kernel(monkeypatch, name), projections([[70]], 2, 8), *arguments)
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in ["native", "tiled", "eager"]),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_KERNELS),
    ],
)
def test_memory_with_dropout_is_linear_in_length_except_when_eager(monkeypatch, device, name):
    kernel = find_kernel(monkeypatch, name, device, DTYPES[device])

    def peak(length):
        qkv = projections([[length]], 1, HEAD_SIZE, DTYPES[device], device)
        with Allocations() as allocations:
            attend(kernel, qkv, documents_of([[length]], device), Options(0.1, dropout=0.1))
        return allocations.peak

    assert (peak(2048) <= 4.1 * peak(512)) == (name != "eager")
