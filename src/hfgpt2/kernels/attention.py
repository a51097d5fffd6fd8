"""One front for every causal attention kernel. Tensors are [rows, length, heads, head size]."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from hfgpt2.kernels.documents import Documents, out_of_sight
from hfgpt2.kernels.native import calls as native
from hfgpt2.kernels.native import library as native_library
from hfgpt2.kernels.precision import at_least_fp32
from hfgpt2.kernels.tiled_attention import tiled_attention

# Above 192, flash kernels have no backward pass with dropout on consumer cards.
_FLASH_HEAD_SIZES = range(8, 193, 8)


@dataclass(frozen=True)
class Options:
    scale: float
    window: int | None = None  # how many keys a query sees, its own included
    dropout: float = 0.0


Kernel = Callable[[Tensor, Tensor, Tensor, Documents, Options], Tensor]


def _flat(attend_tokens: Callable[..., Tensor]) -> Kernel:
    """Lift a function of [tokens, heads, head size] and the documents' lengths to rows."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, documents: Documents, options: Options) -> Tensor:
        tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return attend_tokens(*tokens, documents.lengths, **vars(options)).view(q.shape)

    return kernel


def _each_document(attend_rows: Callable[[Tensor, Tensor, Tensor, Options], Tensor]) -> Kernel:
    """Lift a function of whole [rows, heads, length, head size] rows to packed documents."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, documents: Documents, options: Options) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return attend_rows(*heads_first, options).transpose(1, 2)

        if not documents.packed:
            return attend(q, k, v)
        pieces = (x.flatten(0, 1)[None].split(list(documents.lengths), 1) for x in (q, k, v))
        return torch.cat(list(map(attend, *pieces)), 1).view(q.shape)

    return kernel


@_each_document
def _eager(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    positions = range(q.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        scores = at_least_fp32(q) @ at_least_fp32(k).mT * options.scale
    hidden = out_of_sight(positions, positions, options.window, q.device)
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1).to(v.dtype)
    return functional.dropout(weights, options.dropout) @ v


@_each_document
def _sdpa(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    positions, visible = range(q.shape[2]), None
    if options.window is not None and options.window < len(positions):
        visible = ~out_of_sight(positions, positions, options.window, q.device)
    return functional.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=visible,
        dropout_p=options.dropout,
        is_causal=visible is None,
        scale=options.scale,
    )


def _torch_flash(q: Tensor, k: Tensor, v: Tensor, documents: Documents, options: Options) -> Tensor:
    """sdpa picks PyTorch's flash kernel for plain rows; its variable-length form has no dropout."""
    if options.dropout or not (documents.packed or options.window):
        return _sdpa(q, k, v, documents, options)
    from torch.nn.attention.varlen import varlen_attn

    longest = max(documents.lengths)
    output = varlen_attn(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        cu_seq_q=documents.borders,
        cu_seq_k=documents.borders,
        max_q=longest,
        max_k=longest,
        scale=options.scale,
        window_size=(_keys_to_the_left(options), 0),
    )
    assert isinstance(output, Tensor)
    return output.view(q.shape)


def _flash_attn(q: Tensor, k: Tensor, v: Tensor, documents: Documents, options: Options) -> Tensor:
    import flash_attn

    shared = {
        "dropout_p": options.dropout,
        "softmax_scale": options.scale,
        "causal": True,
        "window_size": (-1, -1) if options.window is None else (_keys_to_the_left(options), 0),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if not documents.packed:
        return flash_attn.flash_attn_func(q, k, v, **shared)
    longest = max(documents.lengths)
    return flash_attn.flash_attn_varlen_func(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        cu_seqlens_q=documents.borders,
        cu_seqlens_k=documents.borders,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        **shared,
    ).view(q.shape)


def _keys_to_the_left(options: Options) -> int:
    return -1 if options.window is None else options.window - 1


# Fastest first.
KERNELS: dict[str, Kernel] = {
    "flash_attn": _flash_attn,
    "torch_flash": _torch_flash,
    "native": _flat(native.attention),
    "tiled": _flat(tiled_attention),
    "sdpa": _sdpa,
    "eager": _eager,
}


@cache
def obstacle(kernel: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why this kernel cannot run here, or None if it can."""
    if kernel in ("native", "tiled") and device.type != "cpu":
        return "it runs only on the CPU"
    if kernel == "native":
        return "it sums in fp32" if dtype == torch.float64 else native_library.obstacle()
    if kernel not in ("flash_attn", "torch_flash"):
        return None
    if device.type != "cuda":
        return "it needs a CUDA card"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere card or a newer one"
    if dtype not in (torch.float16, torch.bfloat16):
        return "it needs bf16 or fp16"
    if head_size not in _FLASH_HEAD_SIZES:
        return f"it does not take heads of size {head_size}"
    if kernel == "torch_flash":
        return None if torch.backends.cuda.is_flash_attention_available() else "PyTorch lacks it"
    try:
        version = importlib.import_module("flash_attn").__version__
    except Exception as error:  # a build for another PyTorch or CUDA fails in many ways
        return f"the flash-attn package does not load ({error})"
    return None if version.startswith("2.") else f"flash-attn {version} has no attention dropout"


def best_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    return next(name for name in KERNELS if obstacle(name, device, dtype, head_size) is None)
