import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hfgpt2.kernels.attention import Options
from hfgpt2.kernels.native import calls
from tests.support.agreement import assert_agree
from tests.support.kernels import (
    BF16_BUILD,
    BUILDS,
    EVERY_KERNEL,
    TOLERANCE,
    attend,
    documents_of,
    find_kernel,
    output_and_gradients,
    projections,
    stock_attention,
    threads,
    visible,
)

OURS = [*(f"native-{build}" for build in BUILDS), "tiled"]
PACKED = [[130, 1, 64, 5], [200], [2, 198]]
# Layout, heads, head size, window. Tiles hold 64 queries, 96 keys and 12 heads.
CASES = {
    "whole tiles": ([[192], [192]], 2, 64, None),
    "ragged": ([[199], [199]], 3, 24, None),
    "short": ([[3]], 1, 8, None),
    "odd heads": ([[67]], 13, 7, None),
    "wide heads": ([[70]], 1, 128, None),
    "narrow window": ([[199], [199]], 2, 16, 2),
    "window across tiles": ([[263]], 2, 80, 100),
    "window beyond the row": ([[70]], 2, 16, 256),
    "packed": (PACKED, 2, 64, None),
    "packed with a window": (PACKED, 2, 40, 64),
}


def compare(kernel, qkv, layout, window, tolerance, scale=None):
    scale = scale or 1.3 * qkv.shape[-1] ** -0.5
    actual = attend(kernel, qkv, documents_of(layout, qkv.device), Options(scale, window))
    expected = attend(stock_attention, qkv.cpu().double(), visible(layout, window), scale)
    assert actual["output"].dtype == qkv.dtype
    assert_agree(actual, expected, tolerance)


@pytest.mark.parametrize(("device", "name"), EVERY_KERNEL)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_stock(monkeypatch, device, name, dtype, case):
    layout, heads, head_size, window = CASES[case]
    kernel = find_kernel(monkeypatch, name, device, dtype, head_size)
    qkv = projections(layout, heads, head_size, dtype, device)
    compare(kernel, qkv, layout, window, TOLERANCE[dtype])


@pytest.mark.parametrize(("device", "name"), EVERY_KERNEL)
@pytest.mark.parametrize(
    ("layout", "heads", "shared", "window"), [([[199]], 15, 3, None), (PACKED, 4, 1, 64)]
)
def test_heads_that_share_keys_and_values(monkeypatch, device, name, layout, heads, shared, window):
    dtype = torch.float16 if device == "cuda" else torch.float32
    kernel = find_kernel(monkeypatch, name, device, dtype, 16)
    q, k, v = projections(layout, heads, 16, dtype, device).unbind(2)
    inputs = {"q": q, "k": k[:, :, :shared], "v": v[:, :, :shared]}

    def stock(q, k, v):
        k, v = (each.repeat_interleave(heads // shared, 2) for each in (k, v))
        return stock_attention(q, k, v, visible(layout, window), 0.3)

    documents, options = documents_of(layout, q.device), Options(0.3, window)
    actual = output_and_gradients(lambda *qkv: kernel(*qkv, documents, options), **inputs)
    expected = output_and_gradients(stock, **{n: x.cpu().double() for n, x in inputs.items()})
    assert_agree(actual, expected, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OURS, f"native-{BF16_BUILD}"])
@settings(max_examples=300)
@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=3),
    heads=st.integers(1, 3),
    head_size=st.integers(2, 130),
    window=st.none() | st.integers(2, 300),
)
def test_any_shape_matches_stock(name, lengths, heads, head_size, window):
    layout = [[*lengths, 9]]
    with pytest.MonkeyPatch.context() as monkeypatch:
        dtype = torch.bfloat16 if BF16_BUILD in name else torch.float32
        qkv = projections(layout, heads, head_size, dtype)
        compare(find_kernel(monkeypatch, name), qkv, layout, window, 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("case", CASES)
def test_bf16_arithmetic_drops_the_weights_that_fp32_drops(monkeypatch, case):
    layout, heads, head_size, window = CASES[case]
    kernel = find_kernel(monkeypatch, f"native-{BF16_BUILD}")
    qkv = projections(layout, heads, head_size, torch.bfloat16)

    def run(qkv):
        torch.manual_seed(0)
        return attend(kernel, qkv, documents_of(layout), Options(head_size**-0.5, window, 0.3))

    assert_agree(run(qkv), run(qkv.float()), TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("name", OURS)
def test_scores_in_the_hundreds_neither_overflow_nor_vanish(monkeypatch, name):
    """GPT-Neo does not scale its scores."""
    qkv = projections(PACKED, 2, 64)
    compare(find_kernel(monkeypatch, name), qkv, PACKED, 70, 2e-4, scale=10.0)


@pytest.mark.parametrize("build", [*BUILDS, BF16_BUILD])
@pytest.mark.parametrize("scale", [1e5, 1e9])
def test_a_huge_best_score_gets_a_weight_of_one_both_ways(monkeypatch, build, scale):
    dtype = torch.bfloat16 if build == BF16_BUILD else torch.float32
    kernel, qkv = find_kernel(monkeypatch, f"native-{build}"), projections([[70]], 2, 64, dtype)
    actual = attend(kernel, qkv, documents_of([[70]]), Options(scale))
    expected = attend(stock_attention, qkv.double(), visible([[70]], None), scale)
    for results in actual, expected:
        del results["q"], results["k"]  # These are 0, but for rounding errors times the scale.
    assert_agree(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize(("layout", "window"), [([[1, 1, 1]], None), ([[70]], 1)])
def test_a_token_that_sees_only_itself_returns_its_value(monkeypatch, name, layout, window):
    q, k, v = projections(layout, 1, 1).unbind(2)
    output = find_kernel(monkeypatch, name)(q, k, v, documents_of(layout), Options(1.0, window))
    torch.testing.assert_close(output, v)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_nan_shows_in_its_own_document_and_no_other(monkeypatch, name, which):
    qkv = projections([[70, 30]], 1, 8)
    qkv[0, 69, which] = torch.nan
    results = attend(find_kernel(monkeypatch, name), qkv, documents_of([[70, 30]]), Options(1.0))
    assert results["output"][0, 69].isnan().all() and results["q"][0, 69].isnan().all()
    assert all(tensor[0, 70:].isfinite().all() for tensor in results.values())


@pytest.mark.parametrize("name", OURS)
def test_any_memory_layout_gives_the_same_result(monkeypatch, name):
    kernel, dense = find_kernel(monkeypatch, name), projections([[70]], 2, 8)

    def gradient(qkv):
        qkv = qkv.detach().requires_grad_()
        # The gradient of a sum is one number with strides of zero.
        kernel(*qkv.unbind(2), documents_of([[70]]), Options(0.3)).sum().backward()
        return qkv.grad

    for first, second in (1, 4), (1, 3):
        scattered = dense.transpose(first, second).contiguous().transpose(first, second)
        torch.testing.assert_close(gradient(scattered), gradient(dense))


@pytest.mark.parametrize("build", BUILDS)
def test_the_number_of_threads_changes_no_bit(monkeypatch, build):
    kernel, qkv = find_kernel(monkeypatch, f"native-{build}"), projections(PACKED, 3, 24)

    def run(count):
        torch.manual_seed(0)
        with threads(count):
            return attend(kernel, qkv, documents_of(PACKED), Options(0.2, dropout=0.1))

    assert_agree(run(2), run(1), tolerance=0)


def test_the_tiled_kernel_drops_the_same_weights_on_any_number_of_threads(monkeypatch):
    kernel, qkv = find_kernel(monkeypatch, "tiled"), projections(PACKED, 3, 24)
    before, results = torch.get_num_threads(), []
    try:
        for count in 1, 2:
            torch.set_num_threads(count)
            torch.manual_seed(0)
            results.append(attend(kernel, qkv, documents_of(PACKED), Options(0.2, dropout=0.1)))
    finally:
        torch.set_num_threads(before)
    assert_agree(*results, tolerance=1e-6)


@pytest.mark.parametrize(("lengths", "window"), [((9,), None), ((8, 0), None), ((8,), 0)])
def test_the_c_kernel_is_never_handed_sizes_that_leave_its_memory(lengths, window):
    x = torch.zeros(8, 1, 4)
    with pytest.raises(ValueError, match=r"do not fit|holds no key"):
        calls.attention(x, x, x, lengths, scale=1.0, window=window, dropout=0.0)
