"""The choice of library for matrix products on the CPU.

For fp32 PyTorch calls MKL, which is not tuned for AMD's processors and leaves their AVX-512 unused.
"native" is our own C kernel, which also takes bf16 on the processors that multiply it. oneDNN is as
fast only if neither operand is transposed. For 16 bits on a processor without such instructions
PyTorch runs a plain loop; "widened" multiplies in fp32 and rounds, which is the same arithmetic.
"""

import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hfgpt2.compat import onednn
from hfgpt2.kernels import trial
from hfgpt2.kernels.native import calls as native
from hfgpt2.kernels.native import library as native_library
from hfgpt2.kernels.precision import at_least_fp32, matmul_dtype

Library = Literal["torch", "native", "onednn", "widened"]

# To displace the likeliest winner a library must lead by more than the usual timing noise.
_CLEAR_WIN = 1.3
# A product that is added at once stays in the cache if it is made in pieces of this size.
_PIECE_ELEMENTS = 2**21


def library_for(inputs: Tensor, chosen: Library) -> Library:
    """The chosen library if it suits these inputs, which may have moved since the choice."""
    suits = inputs.is_cpu and can_run(chosen, matmul_dtype(inputs))
    return chosen if suits else "torch"


def can_run(library: Library, dtype: torch.dtype) -> bool:
    """On the CPU."""
    if library == "native":
        return native.multiplies(dtype)
    if library == "onednn":
        return dtype == torch.float32 and onednn.is_available()
    return library == "torch" or (library == "widened" and dtype.itemsize == 2)


def product(left: Tensor, right: Tensor, library: Library, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, without autograd."""
    if library == "onednn":
        if bias is None and not left.is_contiguous() and left.numel() > right.numel():
            # oneDNN copies a transposed left operand, so let that be the smaller one.
            return onednn.linear(right.T, left).T
        return onednn.linear(left, right.T, bias)
    if library == "native":
        return native.matmul(left, right, bias=bias)
    result = left.float() @ right.float() if library == "widened" else left @ right
    return (result if bias is None else result.add_(bias)).to(left.dtype)


def add_product(total: Tensor | None, left: Tensor, right: Tensor, library: Library) -> Tensor:
    """total + left @ right, in place, summed in fp32 or better."""
    if left.is_cuda and left.dtype.itemsize == 2 and _card_adds_in_fp32(left.device, left.dtype):
        return _add_in_fp32(total, left, right)
    if total is None and left.is_cpu and left.dtype.itemsize == 2:
        total = torch.zeros(len(left), right.shape[1], dtype=torch.float32, device="cpu")
    if total is None:
        return at_least_fp32(product(left, right, library))
    if library == "native":
        return native.matmul(left, right, total)
    if library == "torch" and total.dtype == left.dtype:
        return total.addmm_(left, right)
    rows = max(1, _PIECE_ELEMENTS // right.shape[1]) if left.is_cpu else len(left)
    for part, piece in zip(total.split(rows), left.split(rows), strict=True):
        part.add_(product(piece, right, library))
    return total


def _add_in_fp32(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """cuBLAS adds a 16-bit product to fp32 sums without rounding it first."""
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@cache
def _card_adds_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    def compare() -> None:
        random = torch.Generator(device).manual_seed(0)
        grads, inputs = torch.randn(2, 2, 136, 64, generator=random, dtype=dtype, device=device)
        total = _add_in_fp32(_add_in_fp32(None, grads[0].T, inputs[0]), grads[1].T, inputs[1])
        exact = grads.flatten(0, 1).T.float() @ inputs.flatten(0, 1).float()
        trial.require_same({"a sum": total}, {"a sum": exact}, trial.TOLERANCE[torch.float32])

    if reason := trial.objection(compare):
        trial.step_aside("adding 16-bit products straight into fp32", reason)
    return not reason


class _Affine(torch.autograd.Function):
    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        outputs_first: bool,
        library: Library,
    ) -> Tensor:
        # The parameter itself and no view of it: ZeRO-3 swaps its data out and in again.
        ctx.save_for_backward(rows, weight)
        ctx.outputs_first, ctx.library = outputs_first, library
        return product(rows, weight.T if outputs_first else weight, library, bias)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_rows = product(grad, weight if ctx.outputs_first else weight.T, ctx.library)
        if ctx.needs_input_grad[1]:
            left, right = (grad, rows) if ctx.outputs_first else (rows, grad)
            grad_weight = product(left.T, right, ctx.library).contiguous()
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_rows, grad_weight, grad_bias, None, None


def affine(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, *, outputs_first: bool, library: Library
) -> Tensor:
    """A linear layer. nn.Linear stores its weight with the outputs first; Conv1D does not."""
    dtype = matmul_dtype(inputs)
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    outputs = _Affine.apply(rows, weight.to(dtype), bias, outputs_first, library)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _layer_seconds(library: Library) -> float:
    """The three products of one layer's forward and backward passes."""
    inputs, weight, grad = torch.ones(512, 768), torch.ones(768, 1536), torch.ones(512, 1536)
    start = time.perf_counter()
    for left, right in (inputs, weight), (grad, weight.T), (inputs.T, grad):
        product(left, right, library).contiguous()
    return time.perf_counter() - start


@cache
def fastest_library(dtype: torch.dtype) -> Library:
    processor = _processor()
    if dtype.itemsize == 2:
        # Intel's matrix units, which oneDNN uses, are far beyond our kernel.
        if "AuthenticAMD" in processor and can_run("native", dtype):
            return "native"
        return "torch" if onednn.multiplies(dtype) else "widened"
    likeliest_first: list[Library] = ["native", "onednn", "torch"]
    if "AuthenticAMD" not in processor:
        likeliest_first.reverse()
    libraries = [library for library in likeliest_first if can_run(library, dtype)]
    # A busy machine upsets any timing, so the first answer stands: runs must repeat bit for bit.
    with suppress(OSError, RuntimeError):  # the latter: a user with no home folder
        note = native_library.cache_path((processor, libraries), ".matmul")
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(_timed_winner(libraries))
        if (noted := note.read_text()) in libraries:
            return cast(Library, noted)
    return libraries[0]


def without_gradients(library: Library, dtype: torch.dtype = torch.float32) -> Library:
    """For the forward product alone oneDNN is as fast, and can lay the weights out once."""
    return "onednn" if library == "native" and can_run("onednn", dtype) else library


def _timed_winner(libraries: list[Library]) -> Library:
    rounds = [{library: _layer_seconds(library) for library in libraries} for _ in range(4)]
    seconds = {library: min(times[library] for times in rounds) for library in libraries}
    return next(name for name in libraries if seconds[name] <= _CLEAR_WIN * min(seconds.values()))


def _processor() -> str:
    """Its maker, family and model."""
    description = Path("/proc/cpuinfo")
    return "\n".join(description.read_text().splitlines()[1:5]) if description.exists() else ""
