"""The C kernels, with tensors in and tensors out.

The compiler must not trace these calls: it cannot see that C still needs a tensor behind a pointer.
"""

import ctypes
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hfgpt2.kernels.dropout import draw_seed
from hfgpt2.kernels.native import library
from hfgpt2.kernels.native.library import Matrix

_MATRICES = "query key value output log_totals d_output d_query d_key d_value".split()  # noqa: SIM905
_COUNTS = "documents longest heads group head_size window seed".split()  # noqa: SIM905


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@torch.compiler.disable
def matmul(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """left @ right, or that added to a contiguous matrix in place. No autograd."""
    (rows, depth), columns = left.shape, right.shape[1]
    out = _floats(rows, columns) if add_to is None else add_to
    if not 0 < depth == len(right) or out.shape != (rows, columns) or not out.is_contiguous():
        raise ValueError(f"cannot multiply {left.shape} by {right.shape} into {out.shape}")
    code, add = library.load(), add_to is not None
    scratch = _floats(code.matmul_scratch_floats())
    matrices = map(Matrix.of, (left, right, out))
    code.matmul(rows, columns, depth, *matrices, add, scratch.data_ptr(), torch.get_num_threads())
    return out


class _Problem(ctypes.Structure):
    """As in attention.c."""

    _fields_ = (
        *((name, Matrix) for name in _MATRICES),
        ("borders", ctypes.POINTER(ctypes.c_long)),
        *((name, ctypes.c_long) for name in _COUNTS),
        ("scale", ctypes.c_double),
        ("dropout", ctypes.c_double),
    )


@torch.compiler.disable
def _run(settings: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Inputs and outputs together are the first matrices of _Problem, or all of them."""
    rows = [tensor.flatten(1).float() for tensor in inputs]
    rows = [tensor if tensor.stride(1) == 1 else tensor.contiguous() for tensor in rows]
    rows += [tensor.flatten(1) for tensor in outputs]
    problem = ctypes.byref(_Problem(*map(Matrix.of, rows), **settings))
    code, threads = library.load(), torch.get_num_threads()
    scratch = _floats(threads, code.attention_scratch_floats(problem))
    code.attention(problem, len(rows) == len(_MATRICES), scratch.data_ptr(), threads)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: dict[str, Any]) -> Tensor:
        output, log_totals = _floats(*q.shape), _floats(*q.shape[:2])
        _run(settings, [q, k, v], [output, log_totals])
        output = output.to(q.dtype)
        ctx.save_for_backward(q, k, v, output, log_totals)
        ctx.settings = settings
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [_floats(*grad.shape) for _ in "qkv"]
        _run(ctx.settings, [*ctx.saved_tensors, grad], grads)
        if (group := ctx.settings["group"]) > 1:
            grads[1:] = (each.unflatten(1, (-1, group)).sum(2) for each in grads[1:])
        return *grads, None


@torch.compiler.disable
def attention(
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
    tokens, heads, head_size = query.shape
    group = heads // key.shape[1]
    is_grouped = query.shape == (len(key), group * key.shape[1], key.shape[2])
    if not is_grouped or key.shape != value.shape or sum(lengths) != tokens or min(lengths) < 1:
        raise ValueError(f"documents of {lengths} do not fit {query.shape} and {key.shape}")
    if window is not None and window < 1:
        raise ValueError(f"a window of {window} holds no key")
    settings = {
        "borders": (ctypes.c_long * (len(lengths) + 1))(0, *accumulate(lengths)),
        "documents": len(lengths),
        "longest": max(lengths),
        "heads": heads,
        "group": group,
        "head_size": head_size,
        "window": window or tokens,
        "seed": draw_seed() if dropout else 0,
        "scale": scale,
        "dropout": dropout,
    }
    return _Attention.apply(query, key, value, settings)
