"""Kernels by name and device, and stock attention to hold them against."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import eager_attention_forward

from hfgpt2.kernels import attention
from hfgpt2.kernels.documents import Documents
from hfgpt2.kernels.native import library

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BUILDS = ["AVX2", "AVX512"]
BF16_BUILD = "AVX512_BF16"
CPU_KERNELS = [*(f"native-{build}" for build in (*BUILDS, BF16_BUILD)), "tiled", "sdpa", "eager"]
GPU_KERNELS = ["cudnn", "flash_attn", "torch_flash", "sdpa", "eager"]
EVERY_KERNEL = [
    *(("cpu", name) for name in CPU_KERNELS),
    *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_KERNELS),
]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 0.003, torch.bfloat16: 0.02}


@cache
def _built(build):
    if build == BF16_BUILD:
        return library.build([*library._VECTOR_FLAGS["AVX512"], library._BF16_FLAG])
    return library.build(library._VECTOR_FLAGS[build])


def use_build(monkeypatch, build):
    """Run the C kernels as compiled for this instruction set or, with None, go without them."""
    if build is None:
        monkeypatch.setattr(library, "obstacle", lambda: "there is no compiler")
        return
    if reason := library.obstacle():
        pytest.skip(reason)
    runs = BUILDS[: BUILDS.index(torch.backends.cpu.get_cpu_capability()) + 1]
    if build not in runs and not (build == BF16_BUILD and library.has_bf16_instructions()):
        pytest.skip(f"this processor has no {build}")
    monkeypatch.setattr(library, "load", lambda: _built(build))


def require_dtype(device, dtype):
    if device == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this card has no bf16")


def find_kernel(monkeypatch, name, device="cpu", dtype=torch.float32, head_size=64):
    name, _, build = name.partition("-")
    if build:
        use_build(monkeypatch, build)
    require_dtype(device, dtype)
    if reason := attention.obstacle(name, torch.device(device), dtype, head_size):
        pytest.skip(f"{name}: {reason}")
    return attention.KERNELS[name]


@contextmanager
def threads(count):
    """For our C kernels alone: PyTorch's own results may depend on the number."""
    with mock.patch.object(torch, "get_num_threads", return_value=count):
        yield


def documents_of(layout, device="cpu"):
    """`layout` lists the lengths within each row."""
    rows = [torch.cat([torch.arange(length) for length in row]) for row in layout]
    positions = torch.stack(rows).to(device)
    return Documents.of(positions, positions)


def visible(layout, window):
    """[rows, 1, queries, keys]"""
    rows = [torch.block_diag(*(torch.ones(n, n) for n in row)).tril() for row in layout]
    mask = torch.stack(rows)[:, None]
    return (mask.triu(1 - window) if window else mask).bool()


def stock_attention(q, k, v, seen, scale, kept=1.0):
    """Transformers' eager attention, with `kept` as its scaled dropout mask."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    penalty = torch.where(seen, 0.0, -torch.inf).to(q)
    _, weights = eager_attention_forward(torch.nn.Module(), q, k, v, penalty, scaling=scale)
    return (weights * kept @ v).transpose(1, 2)


def projections(layout, heads, head_size, dtype=torch.float32, device="cpu"):
    """Queries, keys and values side by side, so strided as in a real block."""
    shape = len(layout), sum(layout[0]), 3, heads, head_size
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def output_and_gradients(function, **inputs):
    """Under a fixed random output gradient that 16 bits hold exactly. All come back on the CPU."""
    inputs = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    output = function(*inputs.values())
    incoming = torch.randint(-8, 9, output.shape, generator=torch.Generator().manual_seed(1)) / 4
    output.backward(incoming.to(output))
    results = {"output": output.detach()} | {name: x.grad for name, x in inputs.items()}
    return {name: tensor.cpu() for name, tensor in results.items()}


def attend(function, qkv, *arguments):
    q, k, v = qkv.unbind(2)
    return output_and_gradients(lambda *given: function(*given, *arguments), q=q, k=k, v=v)
