import pytest
import torch
from torch.nn.functional import cross_entropy

from hfgpt2.kernels import loss
from hfgpt2.kernels.loss import IGNORED, head_loss, head_scores
from hfgpt2.kernels.matmul import can_run
from tests.support.agreement import Allocations, assert_agree
from tests.support.kernels import BUILDS, DEVICES, TOLERANCE, require_dtype, use_build

VOCABULARY, WIDTH, CHUNK = 211, 24, 32


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_MAX_CHUNK_TOKENS", CHUNK)


def problem(dtype=torch.float32, device="cpu", length=50, vocabulary=VOCABULARY):
    """By default three whole chunks, one of them ignored, and a ragged one."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, length, WIDTH), torch.randn(vocabulary, WIDTH) / 3
    targets = torch.randint(vocabulary, (2, length))
    targets[0, :3] = torch.tensor([0, IGNORED, vocabulary - 1])
    targets.view(-1)[CHUNK : 2 * CHUNK] = IGNORED
    return hidden.to(device, dtype), weight.to(device, dtype), targets.to(device)


def differentiate(function, hidden, weight, factor=0.37):
    hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    total = function(hidden, weight)
    (total * factor).backward()
    return {"loss": total.detach().cpu(), "hidden": hidden.grad.cpu(), "weight": weight.grad.cpu()}


def compare(hidden, weight, targets, tolerance, factor=0.37, autocast=None, **options):
    def fused(hidden, weight):
        with torch.autocast(hidden.device.type, autocast, enabled=autocast is not None):
            return head_loss(hidden, weight, targets, **options)[0]

    def stock(hidden, weight):
        logits = (hidden @ weight.T).flatten(0, 1)
        return cross_entropy(logits, targets.flatten().cpu(), reduction="sum")

    actual = differentiate(fused, hidden, weight, factor)
    expected = differentiate(stock, hidden.cpu().double(), weight.cpu().double(), factor)
    assert actual["loss"].dtype == torch.float32
    assert_agree(actual, expected, tolerance)
    assert not actual["hidden"][targets.cpu() == IGNORED].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_loss_and_gradients_match_stock(device, dtype):
    require_dtype(device, dtype)
    compare(*problem(dtype, device), TOLERANCE[dtype])


@pytest.mark.parametrize("build", [*BUILDS, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocabulary", [3, VOCABULARY, 50_257])
def test_so_do_those_of_each_build(monkeypatch, build, dtype, vocabulary):
    use_build(monkeypatch, build)
    compare(*problem(dtype, length=5, vocabulary=vocabulary), TOLERANCE[dtype])


@pytest.mark.parametrize("build", [*BUILDS, None])
@pytest.mark.parametrize("wrong", [-1, VOCABULARY])
def test_a_target_outside_the_vocabulary_is_an_error(monkeypatch, build, wrong):
    use_build(monkeypatch, build)
    hidden, weight, targets = problem()
    targets[1, -1] = wrong
    with pytest.raises(RuntimeError, match="out of bounds"):
        head_loss(hidden, weight, targets)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_the_loss(monkeypatch, build, poison):
    use_build(monkeypatch, build)
    hidden, weight, targets = problem()
    weight[100] = poison
    assert head_loss(hidden, weight, targets)[0].isnan()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_under_autocast(device, dtype):
    require_dtype(device, dtype)
    compare(*problem(device=device), TOLERANCE[dtype], autocast=dtype)


@pytest.mark.parametrize(
    ("library", "dtype"),
    [("native", torch.float32), ("onednn", torch.float32), ("widened", torch.bfloat16)],
)
def test_on_each_matmul_library(library, dtype):
    if not can_run(library, dtype):
        pytest.skip(f"{library} does not run here")
    compare(*problem(dtype), TOLERANCE[dtype], library=library)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_the_form_for_the_compiler_matches_stock_before_compiling(monkeypatch, dtype):
    monkeypatch.setattr(loss, "_compiled_softmax", lambda: loss._softmax_to_fuse)
    compare(*problem(dtype), TOLERANCE[dtype], compiled=True)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_compiled(device, dtype):
    require_dtype(device, dtype)
    torch.compiler.reset()
    compare(*problem(dtype, device), TOLERANCE[dtype], compiled=True)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_gpt2s_vocabulary_on_a_card(compiled):
    """CUDA has other softmax kernels for long rows."""
    torch.compiler.reset()
    inputs = problem(torch.float16, "cuda", vocabulary=50_257)
    compare(*inputs, 0.01, factor=16, compiled=compiled)


@pytest.mark.parametrize("device", DEVICES)
def test_logits_near_minus_100_lose_nothing_in_bf16(device):
    require_dtype(device, torch.bfloat16)
    hidden, weight, targets = problem(torch.bfloat16, device)
    hidden[..., 0], weight[:, 0] = 27, -4
    compare(hidden, weight, targets, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_head_is_centred_in_pieces_without_an_fp32_copy(dtype):
    weight = (problem(vocabulary=5000)[1].detach() + 3).to(dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        matrix = loss._head_matrix(weight, torch.bfloat16)
    assert max(event.cpu_memory_usage for event in profile.events()) == matrix.nbytes
    centred = weight.double() - weight.double().mean(0)
    torch.testing.assert_close(matrix[:5000], centred.bfloat16())


def test_a_target_whose_probability_underflows_has_a_finite_loss():
    hidden, weight, targets = problem()
    compare(hidden * 100, weight, targets, 1e-4)


def test_a_chunks_summed_gradient_does_not_overflow_fp16():
    hidden, weight, targets = problem(torch.float16)
    hidden[..., 0], weight[:, 0] = 4000, 0
    compare(hidden, weight, torch.full_like(targets, 5), TOLERANCE[torch.float16], factor=0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_predictions_are_the_likeliest_tokens_even_where_ignored(device, dtype):
    _, weight, targets = problem(dtype, device)
    weight = torch.nn.functional.normalize(weight)
    likeliest = torch.randint_like(targets, VOCABULARY)
    _, predictions = head_loss(weight[likeliest], weight, targets, predict=True)
    assert torch.equal(predictions, likeliest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_full_logits_never_exist(dtype, training):
    hidden, weight, targets = problem(dtype, length=512, vocabulary=2000)
    hidden.requires_grad_(), weight.requires_grad_()
    with Allocations() as allocations, torch.set_grad_enabled(training):
        total, _ = head_loss(hidden, weight, targets, predict=not training)
        if training:
            total.backward()
    assert allocations.largest <= CHUNK * 2048 * 4
    assert allocations.peak < targets.numel() * 2000 * dtype.itemsize / 3


def test_a_large_vocabulary_gets_shorter_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_CPU_CHUNK_LOGITS", 8 * 2000)
    with Allocations() as allocations:
        head_loss(*problem(vocabulary=2000))
    assert allocations.largest <= 2000 * WIDTH * 4


def test_a_second_backward_pass_is_refused_and_never_scaled_twice():
    hidden, weight, targets = problem()
    total, _ = head_loss(hidden, weight.requires_grad_(), targets)
    (total * 3).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_scores_match_stock_across_tiles(monkeypatch, device, dtype):
    require_dtype(device, dtype)
    monkeypatch.setattr(loss, "_CPU_SCORING_TILE", (CHUNK, 50))
    hidden, weight, targets = problem(dtype, device)
    hidden[..., 0], weight[:, 0] = 27, -4  # logits near -100, as pretrained GPT-2 has
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    losses, guesses = head_scores(hidden, weight, targets)
    logits = hidden.double() @ weight.double().T
    expected = cross_entropy(logits, targets, reduction="none")
    assert_agree({"losses": losses.cpu()}, {"losses": expected.cpu()}, TOLERANCE[dtype])
    shortfall = logits.amax(-1) - logits.gather(1, guesses[:, None])[:, 0]
    assert shortfall.max() <= (1e-4 if dtype == torch.float32 else 0.1)
    with torch.no_grad():
        total, predictions = head_loss(hidden, weight, targets, predict=True)
    assert total == losses.sum() and torch.equal(predictions, guesses)


def test_scores_hide_neither_a_nan_nor_a_target_outside_the_vocabulary():
    hidden, weight, _ = problem()
    hidden[0, 1, 0] = torch.nan
    losses, _ = head_scores(hidden[0, :3], weight, torch.tensor([1, 1, VOCABULARY]))
    assert losses.isnan().tolist() == [False, True, True]
