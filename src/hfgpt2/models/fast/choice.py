"""Decide once which kernels a run uses, so that a resumed run can use the very same."""

import importlib.util
import logging
import os
import shutil
from dataclasses import dataclass, replace
from typing import Literal

import torch
from transformers import PreTrainedConfig

from hfgpt2.errors import UserError
from hfgpt2.kernels import trial
from hfgpt2.kernels.attention import KERNELS, best_kernel, obstacle
from hfgpt2.kernels.matmul import Library, can_run, fastest_library
from hfgpt2.kernels.native import library as native_library
from hfgpt2.models import families
from hfgpt2.models.heads import Head, head_of
from hfgpt2.settings.kernels import Checkpointing, KernelSettings

logger = logging.getLogger(__name__)

Part = Literal["attention", "layers", "loss"]
DROPOUT_RATES = {kind: family.dropout_rates for kind, family in families.FAMILIES.items()}
_PART_NAMES = {"attention": "our attention", "layers": "fused layers", "loss": "the chunked loss"}
# Compiling spares about this much memory traffic for each element of a block's input.
_BYTES_SAVED_BY_COMPILING = 120
COMPILING_SECONDS = 25
# Narrower models spend too little time in matrix products to repay comparing the libraries.
_WIDTH_THAT_REPAYS_COMPARING = 256


class CannotIsolate(UserError):
    @classmethod
    def of(cls, name: str) -> "CannotIsolate":
        return cls(
            f"--packing isolated: {name} would let the documents or rows that share a block see "
            f"each other. Leave the flag out, or use a model of these: {families.TITLES}."
        )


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
    stock_parts: tuple[Part, ...] = ()  # what this architecture computes in a way of its own

    def __post_init__(self) -> None:
        object.__setattr__(self, "stock_parts", tuple(self.stock_parts))  # JSON gives a list

    def describe(self) -> str:
        parts = {
            "stock model": self.stock,
            f"{'stock ' * ('attention' in self.stock_parts)}{self.attention} attention": True,
            f"{self.checkpointing} checkpointing": self.checkpointing != "off",
            "fused layers": self.fused_kernels and "layers" not in self.stock_parts,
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
    """Whether it is a causal model of a listed family. Others may take parts of the fast path."""
    return _is_causal(config) and families.family_of(config) is not None


def _is_causal(config: PreTrainedConfig) -> bool:
    sees_ahead = getattr(config, "use_bidirectional_attention", False)
    return head_of(config) == Head.CAUSAL and getattr(config, "is_causal", True) and not sees_ahead


def has_plain_attention(config: PreTrainedConfig) -> bool:
    """With no dropout and no windows."""
    return not (families.has_windows(config) or families.attention_dropout(config))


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
    if not _is_causal(config):
        return stock_choice(config.model_type, settings, isolated=isolated)
    if (
        settings.attention in ("sdpa", "eager")
        and settings.checkpointing != "selective"
        and not (settings.fused_kernels or settings.torch_compile)
        and (families.has_own_blocks(config) or not isolated)
    ):
        attention = settings.attention
        if attention == "sdpa" and config.model_type == "gpt_neo":
            logger.warning("Stock GPT-Neo has no sdpa attention, so it runs with eager attention.")
            attention = "eager"
        return KernelChoice(attention, settings.checkpointing, stock=True, isolated=isolated)

    choice = KernelChoice(
        attention="eager" if settings.attention == "eager" else "sdpa",
        checkpointing=settings.checkpointing,
        fused_kernels=settings.fused_kernels,
        fused_loss=fused_loss and settings.fused_kernels,
        isolated=isolated,
    )
    if not families.has_own_blocks(config):
        choice = _allowed_parts(config, settings, choice)
        if choice.stock:
            return choice
    has_our_attention = "attention" not in choice.stock_parts
    if has_our_attention and has_fast_path(config):
        choice = replace(choice, compiled=_should_compile(config, settings, device, planned_tokens))
    elif settings.torch_compile:
        logger.warning("--torch_compile has no effect: it serves only %s.", families.TITLES)
    if not choice.compiled and _compares_libraries(config, settings, device):
        choice = replace(choice, matmul=fastest_library(dtype))
    if not has_our_attention:
        return _noting_missing_c(choice, device)
    head_size, plain = families.head_size(config), not isolated and has_plain_attention(config)
    kernel = _attention_kernel(settings.attention, device, dtype, head_size, plain)
    choice = replace(choice, attention=kernel, head_size=head_size)
    if settings.attention == "flash" and device.type == "cuda":
        _note_slower_gpu_attention(choice, device, dtype)
    return _noting_missing_c(choice, device)


def _noting_missing_c(choice: KernelChoice, device: torch.device) -> KernelChoice:
    wants_c = choice.attention == "tiled" or (choice.fused_kernels and device.type == "cpu")
    if wants_c and (reason := native_library.obstacle()):
        logger.warning("Using somewhat slower kernels written in PyTorch: %s.", reason)
    return choice


def _allowed_parts(
    config: PreTrainedConfig, settings: KernelSettings, wanted: KernelChoice
) -> KernelChoice:
    """Without the parts that would change this architecture's loss or gradients."""
    from hfgpt2.models.fast.probe import Probe  # it applies choices, so it imports this module

    kind, allowed = config.model_type, []
    if settings.attention == "eager":
        wanted = replace(wanted, stock_parts=("attention",))

    def find() -> None:
        probe = Probe(config)
        objections = probe.objections(wanted)
        left = {*wanted.stock_parts, *objections}
        has_fused_loss = wanted.fused_loss and "loss" not in left
        choice = replace(wanted, stock_parts=tuple(sorted(left)), fused_loss=has_fused_loss)
        allowed.append((choice, objections, wanted.isolated and probe.leaks(choice)))

    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
        if reason := trial.objection(find):
            return stock_choice(kind, settings, isolated=wanted.isolated, reason=reason)
    choice, objections, leaks = allowed[0]
    if leaks:
        raise CannotIsolate.of(kind)
    if "attention" in objections and settings.attention == "flash_attn":
        reason = objections["attention"]
        raise UserError(f"--attention flash_attn: not with {kind}, as {reason}. Leave it out.")
    for part, reason in objections.items():
        logger.warning("%s goes without %s: %s.", kind, _PART_NAMES[part], reason)
    if "layers" in objections and choice.checkpointing == "selective":
        logger.warning("Selective checkpointing is off too; --checkpointing full saves memory.")
        return replace(choice, checkpointing="off")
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
    choice = KernelChoice(
        attention="eager" if is_eager else "sdpa",
        checkpointing="full" if settings.checkpointing == "full" else "off",
        stock=True,
        fused_kernels=settings.fused_kernels,
        matmul=fastest_library(dtype) if _compares_libraries(config, settings, device) else "torch",
    )
    return _noting_missing_c(choice, device)


def stock_choice(
    name: str,
    settings: KernelSettings,
    *,
    isolated: bool = False,
    reason: str = "it is no stock causal language model",
) -> KernelChoice:
    """The choice for a model that has no fast path."""
    if isolated:
        raise CannotIsolate.of(name)
    if settings.attention == "flash_attn":
        raise UserError(
            f"--attention flash_attn: not with {name}, as {reason}. Use --attention sdpa."
        )
    logger.warning(
        "No fast path: this is %s, and %s. It runs on Transformers' own code, uncompiled.",
        name,
        reason,
    )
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
