"""One front for every causal attention kernel. Tensors are [rows, length, heads, head size].

Keys and values may have fewer heads than the queries. Neighbouring query heads then share one.
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from hfgpt2.compat import attention_ops
from hfgpt2.kernels import trial
from hfgpt2.kernels.documents import Borders, Layout, out_of_sight
from hfgpt2.kernels.native import calls as native
from hfgpt2.kernels.native import library as native_library
from hfgpt2.kernels.precision import at_least_fp32
from hfgpt2.kernels.tiled_attention import tiled_attention

# Above 192, flash kernels have no backward pass with dropout on consumer cards.
_FLASH_HEAD_SIZES = range(8, 193, 8)
_TRIAL_SHAPE = (8, 1024, 12)  # rows, length, heads


@dataclass(frozen=True)
class Options:
    scale: float
    window: int | None = None  # how many keys a query sees, its own included
    dropout: float = 0.0


Kernel = Callable[[Tensor, Tensor, Tensor, Layout, Options], Tensor]


def _repeating(kernel: Kernel) -> Kernel:
    """For a kernel that needs a head of keys and values for each head of queries."""

    def grouped(q: Tensor, k: Tensor, v: Tensor, documents: Layout, options: Options) -> Tensor:
        if (group := q.shape[2] // k.shape[2]) > 1:
            k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
        return kernel(q, k, v, documents, options)

    return grouped


def _flat(attend_tokens: Callable[..., Tensor]) -> Kernel:
    """Lift a function of [tokens, heads, head size] and the documents' lengths to rows."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, documents: Layout, options: Options) -> Tensor:
        tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return attend_tokens(*tokens, documents.lengths, **vars(options)).view(q.shape)

    return kernel


def _each_document(attend_rows: Callable[[Tensor, Tensor, Tensor, Options], Tensor]) -> Kernel:
    """Lift a function of whole [rows, heads, length, head size] rows to packed documents."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, documents: Layout, options: Options) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return attend_rows(*heads_first, options).transpose(1, 2)

        if not documents.packed:
            return attend(q, k, v)
        pieces = (x.flatten(0, 1)[None].split(list(documents.lengths), 1) for x in (q, k, v))
        return torch.cat(list(map(attend, *pieces)), 1).view(q.shape)

    return kernel


@_repeating
@_each_document
def _eager(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    positions = range(q.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        scores = at_least_fp32(q) @ at_least_fp32(k).mT * options.scale
    hidden = out_of_sight(positions, positions, options.window, q.device)
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1).to(v.dtype)
    return functional.dropout(weights, options.dropout) @ v


@_each_document
def _sdpa_by_document(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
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
        enable_gqa=k.shape[1] < q.shape[1],
    )


@_repeating  # a GPU's sdpa has grouped heads only in its flash kernels and its quadratic one
def _sdpa(q: Tensor, k: Tensor, v: Tensor, documents: Layout, options: Options) -> Tensor:
    """On a GPU, documents and windows take one call, with a mask."""
    has_kernel = q.is_cuda and q.dtype.itemsize <= 4 and q.shape[3] % 8 == 0
    if is_plain(documents, options) or not has_kernel:
        return _sdpa_by_document(q, k, v, documents, options)
    bias = documents.for_card(q.shape[1]).bias(q, options.window)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return attention_ops.causal_with_bias(
        q, k, v, bias, scale=options.scale, dropout=options.dropout
    ).transpose(1, 2)


def _torch_flash(q: Tensor, k: Tensor, v: Tensor, documents: Layout, options: Options) -> Tensor:
    shape, borders, longest = q.shape, None, q.shape[1]
    if documents.packed:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        borders, longest = documents.borders, documents.longest
    scale, window, rate = options.scale, options.window, options.dropout
    output = attention_ops.flash(
        q, k, v, borders, longest, scale=scale, window=window, dropout=rate
    )
    return output.view(shape)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, documents: Layout, options: Options) -> Tensor:
    """cuDNN has no documents or windows here, and rounds a dropout rate to sixteenths."""
    if options.dropout or not is_plain(documents, options):
        return _torch_flash(q, k, v, documents, options)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return _sdpa_by_document(q, k, v, documents, options)


def is_plain(documents: Layout, options: Options) -> bool:
    return not documents.packed and options.window is None


def _flash_attn(q: Tensor, k: Tensor, v: Tensor, documents: Layout, options: Options) -> Tensor:
    import flash_attn

    shared = {
        "dropout_p": options.dropout,
        "softmax_scale": options.scale,
        "causal": True,
        "window_size": (-1, -1) if options.window is None else (options.window - 1, 0),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if not documents.packed:
        return flash_attn.flash_attn_func(q, k, v, **shared)
    return flash_attn.flash_attn_varlen_func(
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        cu_seqlens_q=documents.borders,
        cu_seqlens_k=documents.borders,
        max_seqlen_q=documents.longest,
        max_seqlen_k=documents.longest,
        **shared,
    ).view(q.shape)


# Fastest first.
KERNELS: dict[str, Kernel] = {
    "cudnn": _cudnn,
    "flash_attn": _flash_attn,
    "torch_flash": _torch_flash,
    "native": _flat(native.attention),
    "tiled": _repeating(_flat(tiled_attention)),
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
    if kernel not in ("cudnn", "flash_attn", "torch_flash"):
        return None
    if device.type != "cuda":
        return "it needs a CUDA card"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere card or a newer one"
    if dtype not in (torch.float16, torch.bfloat16):
        return "it needs bf16 or fp16"
    if head_size not in _FLASH_HEAD_SIZES:
        return f"it does not take heads of size {head_size}"
    if kernel == "cudnn":
        if torch.cuda.get_device_capability(device)[0] not in (9, 10) or head_size > 128:
            return "it is the fastest only on Hopper and Blackwell, with heads up to size 128"
        reason = trial.objection(lambda: _compare_cudnn(device, dtype, head_size))
        if reason:
            trial.step_aside("cuDNN's attention", reason)
        return reason
    if kernel != "flash_attn":
        return None if torch.backends.cuda.is_flash_attention_available() else "PyTorch lacks it"
    try:
        version = importlib.import_module("flash_attn").__version__
    except Exception as error:  # a build for another PyTorch or CUDA fails in many ways
        return f"the flash-attn package does not load ({error})"
    return None if version.startswith("2.") else f"flash-attn {version} has no attention dropout"


def _compare_cudnn(device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    """With the flash kernel that it would displace, on enough tokens to fill the card."""
    with torch.inference_mode(False), torch.enable_grad(), torch.cuda.device(device):
        shape, random = (*_TRIAL_SHAPE, head_size), torch.Generator(device).manual_seed(0)
        q, k, v, incoming = (
            torch.randn(shape, generator=random, dtype=dtype, device=device, requires_grad=True)
            for _ in range(4)
        )

        def attend(kernel: Kernel) -> dict[str, Tensor]:
            output = kernel(q, k, v, Borders(None, shape[1]), Options(head_size**-0.5))
            gradients = torch.autograd.grad(output, (q, k, v), incoming)
            named = zip(("queries", "keys", "values"), gradients, strict=True)
            return {"the output": output.detach()} | {f"the {n}' gradient": g for n, g in named}

        trial.require_same(attend(_cudnn), attend(_torch_flash), trial.TOLERANCE[dtype])
        trial.require_no_slower(
            trial.card_seconds(lambda: attend(_cudnn)),
            trial.card_seconds(lambda: attend(_torch_flash)),
        )


def best_kernel(
    device: torch.device, dtype: torch.dtype, head_size: int, plain: bool = False
) -> str:
    """`plain` attention has no dropout, packed documents or windows."""
    names = (name for name in KERNELS if plain or name != "cudnn")
    return next(name for name in names if obstacle(name, device, dtype, head_size) is None)
