"""A student's loss against its teacher and the true tokens, a chunk of both heads at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hfgpt2.kernels.loss import IGNORED, ChunkedHead, summed_over_chunks
from hfgpt2.kernels.matmul import Library, library_for, without_gradients
from hfgpt2.kernels.precision import at_least_fp32

# So many logits are worked on at a time: on a CPU what stays in one thread's cache, and on a card
# enough to keep it busy.
_CPU_PIECE_LOGITS, _GPU_PIECE_LOGITS = 2**17, 2**25


class Mix(NamedTuple):
    """A token's loss is (1 - weight) * cross-entropy + weight * temperature**2 * KL, where KL is
    the student's divergence from the teacher, with both softened by the temperature."""

    temperature: float
    weight: float


def plain_divergence(student: Tensor, teacher: Tensor, targets: Tensor, mix: Mix) -> Tensor:
    """The summed KL term with its factors, from whole logits, for models that must make them."""
    shared = min(student.shape[-1], teacher.shape[-1])
    own = (at_least_fp32(student) / mix.temperature).log_softmax(-1)[..., :shared]
    taught = (at_least_fp32(teacher[..., :shared]) / mix.temperature).log_softmax(-1)
    each = F.kl_div(own, taught, reduction="none", log_target=True).sum(-1)
    return mix.weight * mix.temperature**2 * (each * (targets != IGNORED)).sum()


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    return (logits if temperature == 1 else logits.to(wide) / temperature).log_softmax(-1, wide)


def _loss_in_place(student: Tensor, teacher: Tensor, targets: Tensor, mix: Mix) -> Tensor:
    """Each token's loss. The student's logits become its gradient."""
    (temperature, weight), shared = mix, teacher.shape[1]
    soft, taught = _log_softmax(student, temperature), _log_softmax(teacher, temperature)
    hard = soft if temperature == 1 else _log_softmax(student, 1)
    chances = taught.exp()
    divergence = taught.sub_(soft[:, :shared]).mul_(chances).sum(-1, keepdim=True)
    losses = weight * temperature**2 * divergence - (1 - weight) * hard.gather(1, targets)
    grad = soft.exp_()
    if hard is not soft:
        grad.mul_(weight * temperature).add_(hard.exp_(), alpha=1 - weight)
    grad[:, :shared].sub_(chances, alpha=weight * temperature)
    student.copy_(grad.scatter_(1, targets, grad.gather(1, targets) - (1 - weight)))
    return losses


def distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    targets: Tensor,
    mix: Mix,
    library: Library = "torch",
) -> Tensor:
    """Summed over the targets. The hidden states are [tokens, each model's width].

    Heads may be padded to different sizes. Rows that only one of them has stand for no token, so
    the teacher gives them no chance.
    """
    vocabulary = len(weight)
    shared = min(vocabulary, len(teacher_weight))
    piece = _CPU_PIECE_LOGITS * torch.get_num_threads() if hidden.is_cpu else _GPU_PIECE_LOGITS
    rows, for_teacher = max(1, piece // vocabulary), library_for(teacher_hidden, library)
    dtype = teacher_hidden.dtype
    teacher = ChunkedHead(teacher_weight, dtype, without_gradients(for_teacher, dtype))

    def criterion(logits: Tensor, wanted: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        taught = teacher.logits(teacher_hidden[chunk])[:, :shared]
        logits[:, vocabulary:] = 0
        parts = (each.split(rows) for each in (logits[:, :vocabulary], taught, wanted))
        losses = [_loss_in_place(a, b, c, mix) for a, b, c in zip(*parts, strict=True)]
        return torch.cat(losses), logits

    return summed_over_chunks(hidden, weight, targets, criterion, library)
