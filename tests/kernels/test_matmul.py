from functools import partial
from itertools import product as combinations

import pytest
import torch

from hfgpt2.kernels import matmul
from hfgpt2.kernels.matmul import add_product, affine, can_run, library_for, product
from hfgpt2.kernels.native import calls
from tests.support.agreement import assert_agree
from tests.support.kernels import (
    BF16_BUILD,
    BUILDS,
    TOLERANCE,
    output_and_gradients,
    threads,
    use_build,
)

NATIVE = [*BUILDS, BF16_BUILD]
# Rows, depth, columns: whole register tiles, ragged ones, and more than one block each way.
SHAPES = [(1, 1, 1), (12, 16, 128), (7, 3, 65), (199, 259, 401), (3079, 5, 9), (9, 5, 3079)]
SHAPES += [(103, 1070, 64), (7, 6190, 771)]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "strided": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "broadcast": lambda x: x[:1].expand(x.shape),
}


@pytest.fixture(params=["torch", "onednn", "widened", *NATIVE])
def case(request, monkeypatch):
    """A library, and a type that it takes."""
    library = "native" if request.param in NATIVE else request.param
    dtype = torch.bfloat16 if request.param in ("widened", BF16_BUILD) else torch.float32
    if library == "native":
        use_build(monkeypatch, request.param)
    if not can_run(library, dtype):
        pytest.skip(f"{library} does not run here")
    return library, dtype


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in fp32, in any order."""
    return torch.randint(-4, 5, shape, generator=torch.manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_products_are_exact_in_every_memory_layout(case, rows, depth, columns):
    library, dtype = case
    bias, total = whole_numbers(columns, dtype=dtype), whole_numbers(rows, columns)
    layouts = list(LAYOUTS)[: 2 if depth > 2000 else None]
    for first, second in combinations(layouts, layouts):
        left = LAYOUTS[first](whole_numbers(rows, depth, dtype=dtype))
        right = LAYOUTS[second](whole_numbers(depth, columns, dtype=dtype))
        exact = left.double() @ right.double()
        plain = exact.to(dtype)
        assert torch.equal(product(left, right, library), plain), (first, second)
        assert torch.equal(product(left, right, library, bias), (exact + bias).to(dtype))
        added = exact.float() if library == "native" else plain
        assert torch.equal(add_product(total.clone(), left, right, library), total + added)


@pytest.mark.parametrize("outputs_first", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
def test_a_layer_and_its_gradients_match_stock(case, outputs_first, with_bias):
    library, dtype = case
    torch.manual_seed(0)
    weight = torch.randn(70, 33) if outputs_first else torch.randn(33, 70)
    inputs = {"x": torch.randn(2, 45, 33), "weight": weight}
    inputs |= {"bias": torch.randn(70)} if with_bias else {}

    def ours(x, weight, bias=None):
        return affine(x, weight, bias, outputs_first=outputs_first, library=library)

    def stock(x, weight, bias=None):
        return torch.nn.functional.linear(x, weight if outputs_first else weight.T, bias)

    actual = output_and_gradients(ours, **{name: x.to(dtype) for name, x in inputs.items()})
    assert_agree(actual, output_and_gradients(stock, **inputs), TOLERANCE[dtype])


@pytest.mark.parametrize("build", NATIVE)
def test_the_number_of_threads_changes_no_bit(monkeypatch, build):
    use_build(monkeypatch, build)
    dtype = torch.bfloat16 if build == BF16_BUILD else torch.float32
    multiply = partial(
        calls.matmul, torch.randn(401, 600).to(dtype), torch.randn(600, 801).to(dtype)
    )
    with threads(1):
        expected = multiply()
    for count in 2, 5:
        with threads(count):
            assert torch.equal(multiply(), expected)


@pytest.mark.parametrize("build", BUILDS)
def test_the_c_kernel_writes_only_its_own_matrix(monkeypatch, build):
    use_build(monkeypatch, build)
    memory = torch.zeros(3, 7, 65)
    calls.matmul(torch.ones(7, 3), torch.ones(3, 65), memory[1])
    assert memory.sum((1, 2)).tolist() == [0, 7 * 3 * 65, 0]


@pytest.mark.parametrize("build", BUILDS)
def test_a_bias_of_one_number_is_added_to_every_column(monkeypatch, build):
    use_build(monkeypatch, build)
    left, right = torch.ones(6, 3), torch.ones(3, 64)
    bias = torch.arange(1.0, 65)[:1]
    assert (product(left, right, "native", bias) == 4).all()


def test_the_c_kernel_refuses_what_it_would_misread(monkeypatch):
    use_build(monkeypatch, "AVX2")
    square = torch.ones(3, 3)
    for right in square, square.bfloat16():
        with pytest.raises(TypeError, match="fp32"):
            calls.matmul(square.bfloat16(), right)
    for right, total in (torch.ones(4, 3), None), (square, torch.ones(3, 2)), (square, square.T):
        with pytest.raises(ValueError, match="cannot multiply"):
            calls.matmul(square, right, total)


def test_a_library_is_left_out_where_it_would_change_the_precision(monkeypatch):
    use_build(monkeypatch, "AVX2")
    x = torch.ones(2, 2)
    assert library_for(x.bfloat16(), "widened") == "widened"
    assert library_for(x.double(), "onednn") == library_for(x.double(), "widened") == "torch"
    with torch.autocast("cpu", torch.bfloat16):
        assert library_for(x, "native") == library_for(x, "onednn") == "torch"


@pytest.mark.parametrize(
    ("is_amd", "seconds", "winner"),
    [
        (False, (3, 1, 2), "native"),
        (False, (1.2, 1, 1), "torch"),
        (True, (3, 2, 1), "onednn"),
        (True, (1, 1.2, 1), "native"),
    ],
)
def test_a_clear_win_counts_once_for_all(monkeypatch, tmp_path, is_amd, seconds, winner):
    timings = dict(zip(["torch", "native", "onednn"], seconds, strict=True))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(matmul, "_processor", lambda: "AuthenticAMD" if is_amd else "GenuineIntel")
    monkeypatch.setattr(matmul, "can_run", lambda *_: True)
    monkeypatch.setattr(matmul, "_layer_seconds", timings.get)
    assert matmul.fastest_library.__wrapped__(torch.float32) == winner
    timings[winner] = 100
    assert matmul.fastest_library.__wrapped__(torch.float32) == winner
