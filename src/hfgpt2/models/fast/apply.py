"""Apply the fast path to a stock Transformers model, from outside."""

import logging
from dataclasses import replace
from typing import Any, get_args

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from hfgpt2.compat import block_checkpointing, hub_kernels
from hfgpt2.errors import UserError
from hfgpt2.models.fast import forward as fast_forward
from hfgpt2.models.fast import layers as fast_layers
from hfgpt2.models.fast.choice import KernelChoice, choose_kernels, stock_choice
from hfgpt2.settings.kernels import Attention, Checkpointing, KernelSettings

__all__ = ["KernelChoice", "apply_kernels", "choose_kernels", "optimize"]

logger = logging.getLogger(__name__)


def optimize(
    model: PreTrainedModel,
    *,
    attention: Attention = "flash",
    checkpointing: Checkpointing = "off",
    fused_kernels: bool = True,
    fused_loss: bool = False,
    torch_compile: bool = False,
) -> PreTrainedModel:
    """Speed up a causal language model in place, and return it.

    Its class, weights and config stay stock. Calls that the fast path does not cover, such as
    cached generation or left padding, run Transformers' own code. So does any part that an
    architecture computes in a way of its own, with a note.

    Args:
        attention: "flash" takes the best kernel for the device and precision of each call.
            "flash_attn", "sdpa" and "eager" insist on one.
        checkpointing: "selective" recomputes norms and activations; "full", whole blocks.
        fused_kernels: fused activations and norms, fast dropout and the fastest matmul library.
        fused_loss: given labels, compute the loss in chunks and return no logits.
        torch_compile: compile the blocks and the loss for training, which pays on long GPU runs.
    """
    _require_one_of("attention", attention, Attention)
    _require_one_of("checkpointing", checkpointing, Checkpointing)
    if fused_loss and not fused_kernels:
        raise UserError("optimize: fused_loss is one of the fused kernels. Set fused_kernels=True.")
    settings = KernelSettings(attention, checkpointing, fused_kernels, torch_compile)
    if not _has_stock_forward(model):
        apply_kernels(model, stock_choice(type(model).__name__, settings))
        return model
    # fp32 weights on a GPU usually run under autocast, which cannot be seen from here.
    autocast_likely = model.device.type == "cuda" and model.dtype == torch.float32
    choice = choose_kernels(
        model.config,
        settings,
        device=model.device,
        dtype=torch.bfloat16 if autocast_likely else model.dtype,
        fused_loss=fused_loss,
        planned_tokens=None,
    )
    if attention == "flash" and not (choice.stock or "attention" in choice.stock_parts):
        choice = replace(choice, attention="flash")
    apply_kernels(model, choice)
    return model


def apply_kernels(model: PreTrainedModel, choice: KernelChoice) -> None:
    """Put the choice into effect, in place of any earlier one, before DeepSpeed takes the model."""
    fast_layers.uninstall(model)
    hub_kernels.switch_off(model)
    if choice.stock:
        if model.config.model_type != "megatron-bert":  # its sdpa is one of our layers
            _set_stock_attention(model, choice.attention)
        fast_layers.install(model, choice)
    elif _has_stock_forward(model):
        if "attention" in choice.stock_parts:
            _set_stock_attention(model, choice.attention)
        fast_forward.install(model, choice)
    else:
        raise UserError(
            f"{type(model).__name__} has a forward pass of its own, which the fast path would "
            "replace. Use --attention sdpa --fused_kernels false --checkpointing off."
        )
    if choice.checkpointing == "full":
        if not model.supports_gradient_checkpointing:
            raise UserError(
                f"--checkpointing full: {type(model).__name__} has no gradient checkpointing. "
                "Use --checkpointing off."
            )
        block_checkpointing.enable(model)


def _require_one_of(name: str, value: str, allowed: Any) -> None:
    if value not in get_args(allowed):
        choices = ", ".join(get_args(allowed))
        raise UserError(f"optimize: {name}={value!r} is unknown. Use one of {choices}.")


def _has_stock_forward(model: PreTrainedModel) -> bool:
    kind = type(model.config)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    return type(model).forward is MODEL_FOR_CAUSAL_LM_MAPPING[kind].forward


def _set_stock_attention(model: PreTrainedModel, name: str) -> None:
    try:
        model.set_attn_implementation(name)
    except ValueError:
        logger.warning("%s has no %s attention, so it keeps its own.", type(model).__name__, name)
