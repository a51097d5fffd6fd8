"""Causal attention for the CPU, in memory that grows linearly with length, dropout included.

PyTorch's own CPU flash kernel has no dropout. Here a tile is a few queries of a few heads with
every key that they can see, so the hidden half of the scores is never computed. The backward pass
walks the same tiles and makes their probabilities and dropout masks again. Sums run in fp32.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hfgpt2.kernels.documents import out_of_sight
from hfgpt2.kernels.dropout import MaskStream, draw_seed
from hfgpt2.kernels.precision import at_least_fp32

# These two fix the order in which masks are drawn, so they must not depend on the machine.
_TILE_QUERIES = 64
_TILE_HEADS = 12
# Scores are kept in base 2, because exp2 takes half the time of exp.
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class _Problem:
    lengths: tuple[int, ...]
    scale: float
    window: int | None
    dropout: float
    seed: int

    def parts(self, heads: int) -> Iterator[tuple[slice, slice]]:
        """Indices into [tokens, heads, ...]: each document, a group of heads at a time."""
        start = 0
        for length in self.lengths:
            for head in range(0, heads, _TILE_HEADS):
                yield slice(start, start + length), slice(head, head + _TILE_HEADS)
            start += length

    def tiles(self, length: int) -> Iterator[tuple[slice, slice]]:
        """The queries and keys of each tile of one document."""
        for start in range(0, length, _TILE_QUERIES):
            stop = min(start + _TILE_QUERIES, length)
            first_key = 0 if self.window is None else max(0, start - self.window + 1)
            yield slice(start, stop), slice(first_key, stop)


class _Scratch:
    """One allocation that serves every tile in turn."""

    def __init__(self, problem: _Problem, query: Tensor) -> None:
        size = min(query.shape[1], _TILE_HEADS) * _TILE_QUERIES * max(problem.lengths)
        self._memory = torch.empty(size, dtype=torch.promote_types(query.dtype, torch.float32))

    def shaped(self, *shape: int) -> Tensor:
        return self._memory[: math.prod(shape)].view(shape)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left, right, out=self.shaped(*left.shape[:2], right.shape[2]))


@lru_cache(maxsize=256)
def _penalty(queries: int, keys: int, window: int | None) -> Tensor:
    """0 or -inf for each score of a tile whose last query is also its last key."""
    hidden = out_of_sight(range(keys - queries, keys), range(keys), window, torch.device("cpu"))
    return torch.where(hidden, -math.inf, 0.0)


def _scores(query: Tensor, key: Tensor, window: int | None, scratch: _Scratch) -> Tensor:
    scores = scratch.product(query, key.mT)
    _, queries, keys = scores.shape
    if window is not None and keys > window:
        return scores.add_(_penalty(queries, keys, window))
    scores[..., -queries:].add_(_penalty(queries, queries, None))
    return scores


def _heads_first(part: Tensor) -> Tensor:
    return at_least_fp32(part.transpose(0, 1)).contiguous()


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, problem: _Problem) -> Tensor:
        output = query.new_empty(query.shape)
        log_totals = at_least_fp32(query.new_empty(*query.shape[:2], 1))
        masks = MaskStream(problem.dropout, problem.seed)
        score_memory, mask_memory = _Scratch(problem, query), _Scratch(problem, query)
        for part in problem.parts(query.shape[1]):
            q = _heads_first(query[part]) * (problem.scale * _LOG2_E)
            k, v = _heads_first(key[part]), _heads_first(value[part])
            out, log_total = output[part].transpose(0, 1), log_totals[part].transpose(0, 1)
            for queries, keys in problem.tiles(q.shape[1]):
                scores = _scores(q[:, queries], k[:, keys], problem.window, score_memory)
                top = scores.amax(-1, keepdim=True)
                weights = scores.sub_(top).exp2_()
                total = weights.sum(-1, keepdim=True)
                log_total[:, queries] = top.add_(total.log2())
                if problem.dropout:
                    weights.mul_(masks.fill(mask_memory.shaped(*weights.shape)))
                torch.mul(weights @ v[:, keys], masks.scale / total, out=out[:, queries])
        ctx.save_for_backward(query, key, value, output, log_totals)
        ctx.problem = problem
        return output

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_totals = ctx.saved_tensors
        problem: _Problem = ctx.problem
        grad_query, grad_key, grad_value = (query.new_empty(query.shape) for _ in range(3))
        masks = MaskStream(problem.dropout, problem.seed)
        score_memory, mask_memory, grad_memory = (_Scratch(problem, query) for _ in range(3))
        for part in problem.parts(query.shape[1]):
            q = _heads_first(query[part]) * (problem.scale * _LOG2_E)
            k, v, d_out = (_heads_first(tensor[part]) for tensor in (key, value, grad))
            expected = (d_out * output[part].transpose(0, 1)).sum(-1, keepdim=True)
            d_out = d_out * masks.scale
            log_total = _heads_first(log_totals[part])
            d_q, d_k, d_v = grad_query[part].transpose(0, 1), *torch.zeros(2, *k.shape).to(k)
            for queries, keys in problem.tiles(q.shape[1]):
                scores = _scores(q[:, queries], k[:, keys], problem.window, score_memory)
                kept = weights = scores.sub_(log_total[:, queries]).exp2_()
                if problem.dropout:
                    kept = masks.fill(mask_memory.shaped(*weights.shape)).mul_(weights)
                d_v[:, keys].add_(kept.mT @ d_out[:, queries])
                d_scores = grad_memory.product(d_out[:, queries], v[:, keys].mT)
                d_scores.mul_(kept).addcmul_(weights, expected[:, queries], value=-1)
                torch.mul(d_scores @ k[:, keys], problem.scale, out=d_q[:, queries])
                d_k[:, keys].add_(d_scores.mT @ q[:, queries])
            torch.mul(d_k.transpose(0, 1), 1 / _LOG2_E, out=grad_key[part])
            grad_value[part] = d_v.transpose(0, 1)
        return grad_query, grad_key, grad_value, None


@torch.compiler.disable  # it would unroll the loop over tiles, and cannot follow the masks
def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: tuple[int, ...],
    *,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    """Attention within consecutive documents of these lengths, on [tokens, heads, head size]."""
    problem = _Problem(lengths, scale, window, dropout, draw_seed() if dropout else 0)
    return _TiledAttention.apply(query, key, value, problem)
