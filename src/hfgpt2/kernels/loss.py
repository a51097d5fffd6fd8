"""The language-model head and its cross-entropy, a chunk of tokens at a time.

Each chunk's logits turn into their own gradient and are used up at once, so the full logits never
exist and no product is computed twice.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hfgpt2.kernels import trial
from hfgpt2.kernels.matmul import Library, add_product, library_for, product
from hfgpt2.kernels.native import calls as native
from hfgpt2.kernels.precision import at_least_fp32, matmul_dtype

IGNORED = -100
LARGEST_LOSS = 700  # a little above this, its perplexity overflows

# Every chunk reads the whole head, so smaller chunks cost time. With GPT-2's vocabulary these
# are 512 tokens on the CPU and 4,096 on a GPU.
_CPU_CHUNK_LOGITS = 512 * 50_304
_GPU_CHUNK_LOGITS = 4096 * 50_304
_MAX_CHUNK_TOKENS = 4096
_CACHED_LOGITS_PER_THREAD = 2**18
_CPU_CENTRING_ROWS = 256
# With no gradient to make, a CPU takes this many tokens and rows of the head at a time. Their
# logits then stay in its cache.
_CPU_SCORING_TILE = (2048, 1024)
# Tensor cores are much slower on rows whose length is not a multiple of this.
_VOCABULARY_MULTIPLE = 64
# The loss scale is not known yet, so it cannot keep a chunk's summed gradient within fp16's range.
_FP16_HEADROOM = 64
_TRIAL_TOKENS = 128

Softmax = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
# From a chunk's logits, targets and place, each token's loss and its gradient, like a Softmax.
Criterion = Callable[[Tensor, Tensor, slice], tuple[Tensor, Tensor]]


def next_tokens(labels: Tensor) -> Tensor:
    """Each position's target. The last of a row has none."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _softmax_in_place(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Each token's loss and its gradient with respect to the logits, which are overwritten."""
    logits[:, vocabulary:] = -math.inf
    scores = at_least_fp32(logits)
    below_top = scores.amax(-1, keepdim=True) - scores.gather(-1, targets)
    torch.softmax(scores, -1, out=scores)
    # The target's own probability may underflow; the largest cannot.
    losses = below_top - scores.amax(-1, keepdim=True).log()
    scores.scatter_(-1, targets, scores.gather(-1, targets) - 1)
    return losses, logits.copy_(scores)


def _softmax_in_cache(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """The same, on so few rows at a time that its passes over them stay in a CPU's cache."""
    rows = max(1, _CACHED_LOGITS_PER_THREAD // logits.shape[1]) * torch.get_num_threads()
    pieces = zip(logits.split(rows), targets.split(rows), strict=True)
    return torch.cat([_softmax_in_place(*piece, vocabulary)[0] for piece in pieces]), logits


def _softmax_to_fuse(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """The same, in the form that the compiler turns into one kernel."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    scores = torch.where(columns < vocabulary, logits.float(), -math.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    grad = (scores - log_total).exp() - (columns == targets).float()
    return log_total - logits.gather(-1, targets).float(), grad.to(logits.dtype)


@cache
def _compiled_softmax() -> Softmax:
    return torch.compile(_softmax_to_fuse)


def _softmax_in_triton(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    from hfgpt2.kernels.triton_softmax import softmax_gradient  # Triton is optional

    return softmax_gradient(logits, targets, vocabulary)


@cache
def _card_softmax(device: torch.device, dtype: torch.dtype, vocabulary: int, width: int) -> Softmax:
    """The Triton kernel, if on this card and vocabulary it agrees with PyTorch and is no slower."""

    def compare() -> None:
        random = torch.Generator(device).manual_seed(0)
        logits = torch.empty(_TRIAL_TOKENS, width, dtype=dtype, device=device)
        logits.normal_(0, 4, generator=random)
        targets = torch.randint(vocabulary, (_TRIAL_TOKENS, 1), generator=random, device=device)
        fused, plain = (
            dict(zip(("the loss", "its gradient"), way(logits.clone(), targets, vocabulary)))  # noqa: B905
            for way in (_softmax_in_triton, _softmax_in_place)
        )
        trial.require_same(fused, plain, trial.TOLERANCE[torch.float32])
        trial.require_no_slower(
            trial.card_seconds(lambda: _softmax_in_triton(logits, targets, vocabulary)),
            trial.card_seconds(lambda: _softmax_in_place(logits, targets, vocabulary)),
        )

    with torch.cuda.device(device):
        reason = trial.objection(compare)
    if reason:
        trial.step_aside("the Triton loss kernel", reason)
    return _softmax_in_place if reason else _softmax_in_triton


def _softmax_for(matrix: Tensor, vocabulary: int, compiled: bool) -> Softmax:
    if matrix.is_cuda and matrix.dtype.itemsize <= 4:
        return _card_softmax(matrix.device, matrix.dtype, vocabulary, len(matrix))
    if matrix.is_cpu:
        if compiled:
            return _compiled_softmax()
        return native.cross_entropy if native.takes(matrix) else _softmax_in_cache
    return _softmax_in_place


def _head_matrix(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The head as the products want it. In 16 bits that is centred and padded.

    Pretrained GPT-2's logits sit near -100, where bf16 steps by 0.5. Taking the mean row from
    every row moves them to zero and changes neither the softmax nor any gradient.
    """
    if dtype.itemsize > 2:
        return weight.to(dtype)
    vocabulary, width = weight.shape
    matrix = weight.new_empty(vocabulary + -vocabulary % _VOCABULARY_MULTIPLE, width, dtype=dtype)
    # On the CPU, the mean and the difference each go through an fp32 copy of what they are given.
    rows = _CPU_CENTRING_ROWS if weight.is_cpu else vocabulary
    pieces = weight.split(rows)
    mean = sum(piece.sum(0, dtype=torch.float32) for piece in pieces) / vocabulary
    for piece, centred in zip(pieces, matrix[:vocabulary].split(rows), strict=True):
        torch.sub(piece, mean, out=centred)
    matrix[vocabulary:] = 0
    return matrix


def _chunk_tokens(matrix: Tensor) -> int:
    logits = _CPU_CHUNK_LOGITS if matrix.is_cpu else _GPU_CHUNK_LOGITS
    return max(1, min(logits // len(matrix), _MAX_CHUNK_TOKENS))


class ChunkedHead:
    """The head, ready to give logits for a chunk of hidden states at a time."""

    def __init__(
        self, weight: Tensor, dtype: torch.dtype, library: Library, compiled: bool = False
    ) -> None:
        self.vocabulary, self.matrix = len(weight), _head_matrix(weight, dtype)
        self.library, self._compiled = library, compiled
        self.headroom = _FP16_HEADROOM if dtype == torch.float16 else 1

    def chunks(self, tokens: int) -> list[slice]:
        size = _chunk_tokens(self.matrix)
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def logits(self, hidden: Tensor) -> Tensor:
        """The columns from `vocabulary` on are padding."""
        return product(hidden, self.matrix.T, self.library)

    def softmax(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's cross-entropy and its gradient, which overwrites the logits."""
        way = _softmax_for(self.matrix, self.vocabulary, self._compiled)
        return way(logits, targets, self.vocabulary)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        predictions: Tensor | None,
        library: Library,
        compiled: bool,
        criterion: Criterion | None,
    ) -> Tensor:
        head = ChunkedHead(weight, hidden.dtype, library, compiled)
        vocabulary, matrix = head.vocabulary, head.matrix
        counted = (targets != IGNORED)[:, None]
        targets = targets[:, None] * counted
        ctx.headroom = head.headroom
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight, losses = None, []
        for chunk in head.chunks(len(hidden)):
            logits = head.logits(hidden[chunk])
            if predictions is not None:
                predictions[chunk] = logits[:, :vocabulary].max(-1).indices
            if criterion:
                loss, grad = criterion(logits, targets[chunk], chunk)
            else:
                loss, grad = head.softmax(logits, targets[chunk])
            losses.append(loss)
            # Ignored tokens are zeroed in the narrow matrices, which saves a pass over the logits.
            if grad_hidden is not None:
                torch.mul(product(grad, matrix, library), counted[chunk], out=grad_hidden[chunk])
            if ctx.needs_input_grad[1]:
                inputs = hidden[chunk] * counted[chunk]
                if ctx.headroom != 1:
                    inputs /= ctx.headroom
                grad_weight = add_product(grad_weight, grad.T, inputs, library)
            del logits, grad
        ctx.save_for_backward(
            grad_hidden, None if grad_weight is None else grad_weight[:vocabulary]
        )
        return (torch.cat(losses) * counted).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        if grad_hidden is not None:
            grad_hidden = at_least_fp32(grad_hidden) * grad
        if grad_weight is not None:
            # In place, as it is the largest tensor alive. Autograd refuses a second backward pass.
            grad_weight = grad_weight.mul_(grad * ctx.headroom).contiguous()
        return grad_hidden, grad_weight, None, None, None, None, None


def _score_chunk(
    hidden: Tensor, matrix: Tensor, targets: Tensor, vocabulary: int, step: int, library: Library
) -> tuple[Tensor, Tensor]:
    """A running softmax over `step` rows of the head at a time."""
    top = at_least_fp32(hidden.new_full(targets.shape, -math.inf))
    total, own = torch.zeros_like(top), torch.full_like(top, math.nan)
    guesses = torch.zeros_like(targets)
    for first in range(0, vocabulary, step):
        logits = product(hidden, matrix[first : first + step].T, library)
        scores = at_least_fp32(logits[:, : vocabulary - first])
        column = (targets - first).clamp_(0, scores.shape[1] - 1)
        own = torch.where(column + first == targets, scores.gather(1, column[:, None])[:, 0], own)
        new_top = torch.maximum(top, scores.amax(-1))
        # Finding where the largest is costs several times more than finding it, so do that rarely.
        risen = (new_top > top).nonzero()[:, 0] if first else slice(None)
        guesses[risen] = first + scores[risen].max(-1).indices
        total = total * (top - new_top).exp() + scores.sub_(new_top[:, None]).exp_().sum(-1)
        top = new_top
    return top - own + total.log(), guesses


@torch.no_grad()
def head_scores(
    hidden: Tensor, weight: Tensor, targets: Tensor, library: Library = "torch"
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, which is 0 where it is ignored, and its likeliest token.

    hidden is [tokens, width] and targets is [tokens].
    """
    library, hidden = library_for(hidden, library), hidden.to(matmul_dtype(hidden))
    matrix = _head_matrix(weight, hidden.dtype)
    size, step = _CPU_SCORING_TILE if hidden.is_cpu else (_chunk_tokens(matrix), len(matrix))
    size = min(size, _MAX_CHUNK_TOKENS)
    with torch.autocast(hidden.device.type, enabled=False):
        chunks = [
            _score_chunk(rows, matrix, wanted, len(weight), step, library)
            for rows, wanted in zip(hidden.split(size), targets.split(size), strict=True)
        ]
    losses, guesses = map(torch.cat, zip(*chunks, strict=True))
    return losses.masked_fill_(targets == IGNORED, 0), guesses


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    predict: bool = False,
    library: Library = "torch",
    compiled: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The summed cross-entropy of hidden @ weight.T, and on request each position's argmax.

    hidden is [..., width] and targets is [...], already shifted.
    """
    if not torch.is_grad_enabled():
        losses, guesses = head_scores(hidden.flatten(0, -2), weight, targets.flatten(), library)
        return losses.sum(), guesses.view(targets.shape) if predict else None
    library = library_for(hidden, library)
    rows = hidden.flatten(0, -2).to(matmul_dtype(hidden))
    predictions = targets.new_empty(len(rows)) if predict else None
    with torch.autocast(hidden.device.type, enabled=False):
        loss = _HeadLoss.apply(
            rows, weight, targets.flatten(), predictions, library, compiled, None
        )
    return loss, None if predictions is None else predictions.view(targets.shape)


def summed_over_chunks(
    hidden: Tensor, weight: Tensor, targets: Tensor, criterion: Criterion, library: Library
) -> Tensor:
    """As `head_loss`, with another loss for each token. hidden is [tokens, width]."""
    library, rows = library_for(hidden, library), hidden.to(matmul_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _HeadLoss.apply(rows, weight, targets, None, library, False, criterion)
