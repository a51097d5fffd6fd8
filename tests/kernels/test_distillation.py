import pytest
import torch
import torch.nn.functional as F

from hfgpt2.kernels import distillation, loss
from hfgpt2.kernels.distillation import Mix, distillation_loss, plain_divergence


def textbook(hidden, weight, teacher_hidden, teacher_weight, targets, mix):
    kept, shared = targets != -100, min(len(weight), len(teacher_weight))
    own = (hidden.double() @ weight.double().T)[kept]
    taught = (teacher_hidden.double() @ teacher_weight.double().T)[kept, :shared]
    p, q = (taught / mix.temperature).softmax(-1), (own / mix.temperature).softmax(-1)
    soft = (p * (p / q[:, :shared]).log()).sum() * mix.temperature**2
    hard = F.cross_entropy(own, targets[kept], reduction="sum")
    return mix.weight * soft + (1 - mix.weight) * hard


def from_logits(hidden, weight, teacher_hidden, teacher_weight, targets, mix):
    own, taught = (hidden @ weight.T).float(), teacher_hidden @ teacher_weight.T
    hard = F.cross_entropy(own, targets, reduction="sum")
    return plain_divergence(own, taught, targets, mix) + (1 - mix.weight) * hard


@pytest.mark.parametrize("way", [distillation_loss, from_logits])
@pytest.mark.parametrize(
    ("mix", "teacher_rows", "dtype", "tolerance"),
    [
        (Mix(1.0, 0.5), 101, torch.float32, 1e-5),
        (Mix(2.5, 0.8), 110, torch.float32, 1e-5),
        (Mix(0.7, 1.0), 96, torch.float32, 1e-5),
        (Mix(1.0, 0.3), 96, torch.bfloat16, 2e-2),
        (Mix(2.0, 0.5), 110, torch.float16, 3e-3),
    ],
)
def test_loss_and_gradients_are_the_textbooks(
    way, mix, teacher_rows, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(loss, "_MAX_CHUNK_TOKENS", 16)
    monkeypatch.setattr(distillation, "_CPU_PIECE_LOGITS", 300)
    torch.manual_seed(0)
    shapes = (37, 24), (101, 24), (37, 40), (teacher_rows, 40)
    tensors = [(torch.randn(shape) * 0.6).to(dtype) for shape in shapes]
    learned = [tensor.requires_grad_() for tensor in tensors[:2]]
    targets = torch.randint(96, (37,)).masked_fill(torch.rand(37) < 0.2, -100)
    totals = [each(*tensors, targets, mix) for each in (way, textbook)]
    ours, theirs = ((total, *torch.autograd.grad(total, learned)) for total in totals)
    for got, wanted in zip(ours, theirs, strict=True):
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()
