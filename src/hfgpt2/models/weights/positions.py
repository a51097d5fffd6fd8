"""Give a pretrained model more learned positions. docs/performance.md compares the methods."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hfgpt2.errors import UserError

logger = logging.getLogger(__name__)

# The first rows differ sharply from their neighbours, so blending them costs the most.
KEPT_ROWS = 16


def extend_positions(model: Any, count: int) -> None:
    """Stretch the position table of a GPT-2 or GPT-Neo to `count` rows, in place."""
    config = model.config
    if config.model_type not in ("gpt2", "gpt_neo"):
        raise UserError(
            f"--max_positions: only GPT-2 and GPT-Neo can be extended, and this model is "
            f"{config.model_type}. Leave the flag out."
        )
    current = config.max_position_embeddings
    if count < current:
        raise UserError(
            f"--max_positions {count}: the model already has {current} positions. Leave the flag "
            f"out; --block_size {count} trains on shorter blocks."
        )
    if count == current:
        return

    _resize_table(model.base_model.wpe, count)
    config.max_position_embeddings = count
    if hasattr(config, "n_ctx"):  # unused by Transformers, but converters read it
        config.n_ctx = count
    if config.model_type == "gpt_neo":
        _resize_neo_masks(model.base_model.h, count, config.window_size)
    logger.info("Stretched the model's %d positions to %d.", current, count)


def stretch(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Keep the first rows, and interpolate the others linearly to give `count` in all."""
    kept = min(KEPT_ROWS, len(rows) // 2)
    columns = rows[kept:].float().T[None]
    others = F.interpolate(columns, size=count - kept, mode="linear", align_corners=True)[0].T
    return torch.cat([rows[:kept], others.to(rows.dtype)])


def _resize_table(table: nn.Embedding, count: int) -> None:
    rows = stretch(table.weight.detach(), count)
    table.weight = nn.Parameter(rows, requires_grad=table.weight.requires_grad)
    table.num_embeddings = count


def _resize_neo_masks(blocks: nn.ModuleList, count: int, window: int) -> None:
    """GPT-Neo keeps a square causal mask in each layer. Layers of one kind can share theirs."""
    layers: list[Any] = [block.get_submodule("attn.attention") for block in blocks]
    causal = torch.ones(1, 1, count, count, dtype=torch.bool, device=layers[0].bias.device).tril_()
    masks = {"global": causal, "local": causal.triu(1 - window)}
    for layer in layers:
        layer.bias = masks[layer.attention_type]
