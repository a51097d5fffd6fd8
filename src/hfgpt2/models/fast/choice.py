"""Decide once which kernels a run uses, so that a resumed run can use the very same."""

import importlib.util
import logging
import os
import shutil
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from hfgpt2.errors import UserError
from hfgpt2.kernels.attention import KERNELS, best_kernel, obstacle
from hfgpt2.kernels.matmul import Library, can_run, fastest_library
from hfgpt2.kernels.native import library as native_library
from hfgpt2.models.heads import Head, head_of
from hfgpt2.settings.kernels import Checkpointing, KernelSettings

logger = logging.getLogger(__name__)

# The config's names for them, attention first.
DROPOUT_RATES = {
    "gpt2": ("attn_pdrop", "resid_pdrop", "embd_pdrop"),
    "gpt_neo": ("attention_dropout", "resid_dropout", "embed_dropout"),
}
# Compiling spares about this much memory traffic for each element of a block's input.
_BYTES_SAVED_BY_COMPILING = 120
COMPILING_SECONDS = 25
# Narrower models spend too little time in matrix products to repay comparing the libraries.
_WIDTH_THAT_REPAYS_COMPARING = 256


@dataclass(frozen=True)
class KernelChoice:
    """Everything about the kernels that can change a run's numbers, as plain JSON values."""

    attention: str
    checkpointing: Checkpointing = "off"
    stock: bool = False  # Transformers' own forward pass runs, untouched
    fused_kernels: bool = False
    fused_loss: bool = False
    matmul: Library = "torch"
    compiled: bool = False
    isolated: bool = False
    head_size: int = 0
    graphed: bool | None = None  # micro-batches are replayed as a CUDA graph; None until tried

    def describe(self) -> str:
        parts = {
            "stock model": self.stock,
            f"{self.attention} attention": True,
            f"{self.checkpointing} checkpointing": self.checkpointing != "off",
            "fused GELU and dropout": self.fused_kernels,
            "chunked loss" if self.fused_loss else "stock loss": True,
            f"{self.matmul} matmul": self.matmul != "torch",
            "compiled": self.compiled,
        }
        return ", ".join(text for text, applies in parts.items() if applies)

    def usable_on(self, device: torch.device | str, dtype: torch.dtype) -> bool:
        """Whether a choice made earlier, perhaps on another machine, can run here."""
        device = torch.device(device)
        return (
            self.attention in KERNELS
            and obstacle(self.attention, device, dtype, self.head_size) is None
            and (self.matmul == "torch" or (device.type == "cpu" and can_run(self.matmul, dtype)))
            and not (self.compiled and _compile_obstacle(device))
        )


def has_fast_path(config: PreTrainedConfig) -> bool:
    is_causal = head_of(config) == Head.CAUSAL and getattr(config, "is_causal", True)
    return config.model_type in ("gpt2", "gpt_neo") and is_causal


def has_plain_attention(config: PreTrainedConfig) -> bool:
    """With no dropout and no windows."""
    has_windows = "local" in getattr(config, "attention_layers", ())
    return not (has_windows or getattr(config, DROPOUT_RATES[config.model_type][0]))


def choose_kernels(
    config: PreTrainedConfig,
    settings: KernelSettings,
    *,
    device: torch.device | str,
    dtype: torch.dtype,
    fused_loss: bool,
    planned_tokens: int | None,
    isolated: bool = False,
) -> KernelChoice:
    """`dtype` is that of the matrix products; `planned_tokens` is this rank's total, if known."""
    device = torch.device(device)
    if head_of(config) != Head.CAUSAL:
        return _layer_choice(config, settings, device, dtype)
    if not has_fast_path(config):
        return stock_choice(config.model_type, settings, isolated=isolated)
    if (
        settings.attention in ("sdpa", "eager")
        and settings.checkpointing != "selective"
        and not (settings.fused_kernels or settings.torch_compile)
    ):
        attention = settings.attention
        if attention == "sdpa" and config.model_type == "gpt_neo":
            logger.warning("Stock GPT-Neo has no sdpa attention, so it runs with eager attention.")
            attention = "eager"
        return KernelChoice(attention, settings.checkpointing, stock=True, isolated=isolated)

    head_size = config.hidden_size // config.num_attention_heads
    compiled = _should_compile(config, settings, device, planned_tokens)
    compare_libraries = not compiled and _compares_libraries(config, settings, device)
    plain = not isolated and has_plain_attention(config)
    choice = KernelChoice(
        attention=_attention_kernel(settings.attention, device, dtype, head_size, plain),
        checkpointing=settings.checkpointing,
        fused_kernels=settings.fused_kernels,
        fused_loss=fused_loss and settings.fused_kernels,
        matmul=fastest_library(dtype) if compare_libraries else "torch",
        compiled=compiled,
        isolated=isolated,
        head_size=head_size,
    )
    wants_c = choice.attention == "tiled" or (compare_libraries and dtype == torch.float32)
    if wants_c and (reason := native_library.obstacle()):
        logger.warning("Using somewhat slower kernels written in PyTorch: %s.", reason)
    if settings.attention == "flash" and device.type == "cuda":
        _note_slower_gpu_attention(choice, device, dtype)
    return choice


def _compares_libraries(
    config: PreTrainedConfig, settings: KernelSettings, device: torch.device
) -> bool:
    is_wide = config.hidden_size >= _WIDTH_THAT_REPAYS_COMPARING
    return settings.fused_kernels and device.type == "cpu" and is_wide


def _layer_choice(
    config: PreTrainedConfig, settings: KernelSettings, device: torch.device, dtype: torch.dtype
) -> KernelChoice:
    """Masked models and classifiers: the stock forward pass, with single layers on our kernels."""
    if settings.attention == "flash_attn":
        raise UserError("--attention flash_attn: it serves --task clm only. Use --attention sdpa.")
    if settings.checkpointing == "selective":
        logger.info("This task has no selective checkpointing; --checkpointing full saves memory.")
    if settings.torch_compile:
        logger.warning("--torch_compile has no effect: it serves --task clm only.")
    is_eager = settings.attention == "eager" or config.model_type == "gpt_neo"
    return KernelChoice(
        attention="eager" if is_eager else "sdpa",
        checkpointing="full" if settings.checkpointing == "full" else "off",
        stock=True,
        fused_kernels=settings.fused_kernels,
        matmul=fastest_library(dtype) if _compares_libraries(config, settings, device) else "torch",
    )


def stock_choice(name: str, settings: KernelSettings, *, isolated: bool = False) -> KernelChoice:
    """The choice for a model that has no fast path."""
    limit = f"works only with causal GPT-2 and GPT-Neo language models, and this is {name}"
    if isolated:
        raise UserError(f"--packing isolated: {limit}. Leave the flag out.")
    if settings.attention == "flash_attn":
        raise UserError(f"--attention flash_attn: {limit}. Use --attention sdpa.")
    logger.warning("The fast path %s, so it runs on Transformers' own code, uncompiled.", limit)
    if settings.checkpointing == "selective":
        logger.warning("Selective checkpointing is off too; --checkpointing full saves memory.")
    return KernelChoice(
        attention="eager" if settings.attention == "eager" else "sdpa",
        checkpointing="full" if settings.checkpointing == "full" else "off",
        stock=True,
    )


def _attention_kernel(
    asked: str, device: torch.device, dtype: torch.dtype, head_size: int, plain: bool
) -> str:
    if asked == "flash":
        return best_kernel(device, dtype, head_size, plain)
    if reason := obstacle(asked, device, dtype, head_size):
        raise UserError(
            f"--attention {asked}: {reason}. Use --attention flash, which takes the best kernel "
            "that this machine has."
        )
    return asked


def _note_slower_gpu_attention(
    choice: KernelChoice, device: torch.device, dtype: torch.dtype
) -> None:
    where = device, dtype, choice.head_size
    if choice.attention == "sdpa":
        logger.warning(
            "Using sdpa instead of flash attention: %s.", obstacle("torch_flash", *where)
        )
    if choice.attention == "torch_flash" and importlib.util.find_spec("flash_attn"):
        logger.warning("Using PyTorch's own flash attention: %s.", obstacle("flash_attn", *where))


def _compile_obstacle(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None if shutil.which(os.environ.get("CXX", "g++")) else "it needs a C++ compiler"
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
        return "it needs a CPU, or a Volta card or a newer one"
    if not importlib.util.find_spec("triton"):
        return "it needs the triton package"
    return None if shutil.which(os.environ.get("CC", "gcc")) else "it needs a C compiler"


def seconds_saved_by_compiling(elements: float, bytes_per_second: float) -> float:
    """`elements` are those of all blocks' inputs, over the time in question."""
    return elements * _BYTES_SAVED_BY_COMPILING / bytes_per_second if bytes_per_second else 0.0


def _should_compile(
    config: PreTrainedConfig, settings: KernelSettings, device: torch.device, tokens: int | None
) -> bool:
    if settings.torch_compile is not None:
        if settings.torch_compile and (reason := _compile_obstacle(device)):
            raise UserError(f"--torch_compile true: {reason}. Provide that, or leave the flag out.")
        return settings.torch_compile
    if not (tokens and settings.fused_kernels and device.type == "cuda"):
        return False
    card = torch.cuda.get_device_properties(device)
    bandwidth = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8  # twice a cycle, from kHz
    elements = tokens * config.num_hidden_layers * config.hidden_size
    if seconds_saved_by_compiling(elements, bandwidth) < COMPILING_SECONDS:
        return False
    if reason := _compile_obstacle(device):
        logger.warning("Compiling would make this run faster, but %s.", reason)
    return reason is None
