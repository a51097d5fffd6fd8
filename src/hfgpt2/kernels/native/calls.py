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


def takes(tensor: Tensor) -> bool:
    """Whether `gelu` and `cross_entropy` can run on it here."""
    return tensor.is_cpu and tensor.dtype in library.DTYPES and library.obstacle() is None


def multiplies(dtype: torch.dtype) -> bool:
    if dtype not in library.DTYPES or library.obstacle():
        return False
    return dtype == torch.float32 or bool(library.load().multiplies_bf16())


@torch.compiler.disable
def matmul(
    left: Tensor, right: Tensor, add_to: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """left @ right + bias, or left @ right added in place to a contiguous matrix of fp32.
    Sums are in fp32. No autograd."""
    (rows, depth), columns, code = left.shape, right.shape[1], library.load()
    if left.dtype != right.dtype or not multiplies(left.dtype):
        raise TypeError(f"expected fp32, or bf16 where it runs, not {left.dtype} and {right.dtype}")
    if add_to is None:
        dtype = left.dtype if depth <= code.matmul_bf16_output_depth() else torch.float32
        out = left.new_empty(rows, columns, dtype=dtype)
        row = None if bias is None else bias.float().expand(1, columns).contiguous()
        base = None if row is None else row.expand(rows, columns)
    else:
        out = base = add_to
    is_fp32 = base is None or base.dtype == torch.float32
    fits = 0 < depth == len(right) and out.shape == (rows, columns) and out.is_contiguous()
    if not fits or not is_fp32:
        raise ValueError(f"cannot multiply {left.shape} by {right.shape} into {out.shape}")
    threads = torch.get_num_threads()
    scratch = _floats(code.matmul_scratch_floats(threads))
    matrices = (Matrix() if each is None else Matrix.of(each) for each in (left, right, base, out))
    code.matmul(rows, columns, depth, *matrices, scratch.data_ptr(), threads)
    return out.to(left.dtype) if add_to is None else out


@torch.compiler.disable
def gelu(values: Tensor, incoming: Tensor | None = None) -> Tensor:
    """The tanh GELU or, given the gradient of that, the gradient of the values. No autograd."""
    row, out = values.contiguous().view(1, -1), values.new_empty(values.shape)
    grad = None if incoming is None else incoming.contiguous().view(row.shape)
    matrices = (Matrix() if m is None else Matrix.of(m) for m in (row, grad, out.view(1, -1)))
    library.load().gelu(out.numel(), *matrices, torch.get_num_threads())
    return out


@torch.compiler.disable
def cross_entropy(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient, which overwrites contiguous logits. Targets and losses are
    [rows, 1]. The columns from `vocabulary` on are padding."""
    logits, code, threads = logits.contiguous(), library.load(), torch.get_num_threads()
    (rows, columns), targets = logits.shape, targets.long().reshape(len(logits)).contiguous()
    if vocabulary > columns or ((targets < 0) | (targets >= vocabulary)).any():
        raise RuntimeError(f"a target is out of bounds for a vocabulary of {vocabulary}")
    losses, scratch = _floats(rows, 1), _floats(threads, code.cross_entropy_scratch_floats(columns))
    pointers = (tensor.data_ptr() for tensor in (targets, losses, scratch))
    code.cross_entropy(rows, columns, vocabulary, Matrix.of(logits), *pointers, threads)
    return losses, logits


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
    rows = [tensor.flatten(1) for tensor in inputs]
    rows = [tensor if tensor.stride(1) == 1 else tensor.contiguous() for tensor in rows]
    rows += [tensor.flatten(1) for tensor in outputs]
    problem = ctypes.byref(_Problem(*map(Matrix.of, rows), **settings))
    code, threads = library.load(), torch.get_num_threads()
    scratch = _floats(threads, code.attention_scratch_floats(problem))
    code.attention(problem, len(rows) == len(_MATRICES), scratch.data_ptr(), threads)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: dict[str, Any]) -> Tensor:
        output, log_totals = q.new_empty(q.shape), _floats(*q.shape[:2])
        _run(settings, [q, k, v], [output, log_totals])
        ctx.save_for_backward(q, k, v, output, log_totals)
        ctx.settings = settings
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad.new_empty(grad.shape) for _ in "qkv"]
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
    if not scale > 0:
        raise ValueError(f"scores cannot be scaled by {scale}")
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
    is_bf16 = query.dtype == key.dtype == value.dtype == torch.bfloat16
    inputs = (tensor if is_bf16 else tensor.float() for tensor in (query, key, value))
    return _Attention.apply(*inputs, settings).to(query.dtype)
