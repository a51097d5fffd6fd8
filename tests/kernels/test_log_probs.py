import pytest
import torch

from hfgpt2.kernels import loss
from hfgpt2.kernels.log_probs import head_log_probs


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_MAX_CHUNK_TOKENS", 16)


def outcome(function, dtype, scale=1.0, frozen=False):
    torch.manual_seed(0)
    hidden = torch.randn(37, 24).to(dtype).requires_grad_()
    weight = (torch.randn(101, 24) / 3).to(dtype).requires_grad_(not frozen)
    each = function(hidden, weight, torch.randint(101, (37,)))
    (each * torch.randn(37) * scale).sum().backward()
    return each, hidden.grad, weight.grad


def plain(hidden, weight, targets):
    return (hidden.double() @ weight.double().T).log_softmax(-1)[range(len(targets)), targets]


@pytest.mark.parametrize(
    ("dtype", "scale", "frozen", "tolerance"),
    [
        (torch.float32, 1.0, False, 1e-5),
        (torch.float32, 1.0, True, 1e-5),
        (torch.float32, 0.0, False, 1e-5),  # a filler's
        (torch.bfloat16, 1.0, False, 2e-2),
        (torch.float16, 2048.0, False, 3e-3),
    ],
)
def test_values_and_gradients_are_those_of_full_logits(dtype, scale, frozen, tolerance):
    ours, theirs = (outcome(way, dtype, scale, frozen) for way in (head_log_probs, plain))
    assert (ours[2] is None) == frozen
    for got, wanted in zip(ours[: 3 - frozen], theirs, strict=False):
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def test_scoring_gives_the_same_values():
    given = torch.randn(37, 24), torch.randn(101, 24), torch.randint(101, (37,))
    with torch.no_grad():
        torch.testing.assert_close(head_log_probs(*given), plain(*given).float())
