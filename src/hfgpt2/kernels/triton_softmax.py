"""Cross-entropy and its gradient in one Triton kernel, which overwrites the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 8192, 16


@triton.jit(do_not_specialize=["vocabulary"])
def softmax_gradient_kernel(  # type: ignore[no-untyped-def]
    logits, targets, losses, vocabulary, width: tl.constexpr, BLOCK: tl.constexpr
):
    """One row a program. Its second reading of the row mostly comes from the L2 cache."""
    row = tl.program_id(0).to(tl.int64)
    first = logits + row * width
    target = tl.load(targets + row)
    own = tl.load(first + target).to(tl.float32)
    top, total = own, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # Masking by the padded width lets each thread load 16 bytes at a time.
        scores = tl.load(first + columns, columns < width).to(tl.float32)
        scores = tl.where(columns < vocabulary, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top))
        top = new_top
    tl.store(losses + row, top - own + tl.log(total))
    share = 1 / total
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(first + columns, columns < width, eviction_policy="evict_first")
        chances = tl.where(columns < vocabulary, tl.exp(scores.to(tl.float32) - top) * share, 0.0)
        gradient = tl.where(columns == target, chances - 1, chances)
        tl.store(first + columns, gradient.to(scores.dtype), columns < width)


def softmax_gradient(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Each token's loss and its gradient. Columns from `vocabulary` on are padding."""
    assert logits.is_contiguous() and targets.is_contiguous()
    rows, width = logits.shape
    losses = logits.new_empty(rows, 1, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        softmax_gradient_kernel[(rows,)](
            logits, targets, losses, vocabulary, width, BLOCK=BLOCK, num_warps=WARPS
        )
    return losses, logits
