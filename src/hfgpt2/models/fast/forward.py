"""Give a stock model our forward pass, which hands back to the stock one what it cannot do."""

import inspect
import logging
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions

from hfgpt2.compat import block_checkpointing
from hfgpt2.kernels.attention import best_kernel, obstacle
from hfgpt2.kernels.documents import Borders, Documents, Layout
from hfgpt2.kernels.loss import IGNORED, head_loss, next_tokens
from hfgpt2.kernels.precision import matmul_dtype
from hfgpt2.models.fast.block import Pass, drop, run_block
from hfgpt2.models.fast.choice import KernelChoice, has_plain_attention
from hfgpt2.models.fast.layers import is_ours, override, use_library

logger = logging.getLogger(__name__)

# Transformers' name for the cumulative lengths of packed documents.
BORDERS = "cu_seq_lens_q"
_UNDERSTOOD = {
    "input_ids",
    "labels",
    "position_ids",
    BORDERS,
    "attention_mask",
    "num_items_in_batch",
    "use_cache",
    "return_dict",
}


@dataclass
class FastOutput(CausalLMOutputWithCrossAttentions):
    """The stock output and, from the fused loss in evaluation, each position's likeliest token."""

    predictions: Tensor | None = None


def install(model: Any, choice: KernelChoice) -> None:
    """Replace `forward` on these instances alone: classes, weights and config stay as they are."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        given = {name: value for name, value in given.items() if value is not None}
        if reason := _stock_only(self, given):
            if self.training and torch.is_grad_enabled():
                _note_once(f"This call takes the slower stock path, because {reason}.")
            return type(self).forward(self, *args, **kwargs)
        return _run_model(self, choice, given)

    # Trainer and generate read the signature to learn which inputs the model takes.
    signature = inspect.signature(type(model).forward)
    names = list(signature.parameters)[1:]
    forward.__signature__ = signature  # type: ignore[attr-defined]
    override(model, forward)
    for block in model.transformer.h:
        override(block, _block_forward)
        use_library(block, choice.matmul)
    if choice.fused_loss and type(model.lm_head) is nn.Linear:
        override(model.lm_head, _head_forward)


def _block_forward(self: Any, *args: Any, fast_pass: Pass | None = None, **kwargs: Any) -> Any:
    if fast_pass is None:
        return type(self).forward(self, *args, **kwargs)
    return block_checkpointing.run(self, partial(run_block, self, this=fast_pass), args[0])


def _head_forward(self: Any, hidden: Tensor, targets: Tensor | None = None, **options: Any) -> Any:
    """The loss runs inside the head's own call, the only time that ZeRO-3 gathers its weight."""
    if targets is None:
        return type(self).forward(self, hidden)
    return head_loss(hidden, self.weight, targets, **options)


@cache
def _note_once(message: str) -> None:
    logger.warning(message)


def _stock_only(model: Any, given: dict[str, Any]) -> str | None:
    """Why this call needs the stock forward pass, or None if it does not."""
    for name, value in given.items():
        switched_off = isinstance(value, int) and not value
        if name not in _UNDERSTOOD and not switched_off:
            return f"it passes {name}"
    config = model.config
    if config.output_hidden_states or config.output_attentions:
        return "the config asks for hidden states or attentions"
    if not given.get("return_dict", config.return_dict):
        return "it asks for a tuple"
    input_ids, labels, mask = (given.get(key) for key in ("input_ids", "labels", "attention_mask"))
    if input_ids is None or input_ids.ndim != 2:
        return "input_ids is not [rows, length]"
    if labels is not None and hasattr(model, "_loss_function"):  # set by model.loss_function = ...
        return "the model has a loss_function of its own"
    # The config's use_cache is on by default, so it counts only in calls that may be decoding.
    may_decode = not (model.training or "labels" in given or "position_ids" in given)
    if given.get("use_cache", config.use_cache and may_decode):
        return "it asks for a key-value cache"
    if mask is not None and not _changes_nothing(mask, input_ids, labels):
        return "its attention_mask hides more than right padding labelled -100"
    return None


def _changes_nothing(mask: Tensor, input_ids: Tensor, labels: Tensor | None) -> bool:
    """Causal attention never looks right, so padding there matters only if it is scored."""
    if mask.shape != input_ids.shape:
        return False
    padding = mask == 0
    if labels is None:
        return not padding.any()
    inside = padding[:, :-1] & ~padding[:, 1:]
    return not (inside.any() | (padding & (labels != IGNORED)).any())


def plan_pass(model: Any, choice: KernelChoice, hidden: Tensor, documents: Layout) -> Pass:
    where = hidden.device, matmul_dtype(hidden), choice.head_size
    kernel = choice.attention
    if kernel == "flash":
        kernel = best_kernel(
            *where, plain=not documents.packed and has_plain_attention(model.config)
        )
    elif reason := obstacle(kernel, *where):
        kernel = best_kernel(*where)
        _note_once(f"Using {kernel} attention instead of {choice.attention}: {reason}.")
    # Under ZeRO-3 a weight exists only during its own module's call.
    sharded = hasattr(model.transformer.ln_f.weight, "ds_id")
    if choice.compiled and sharded:
        _note_once("ZeRO-3's hooks would split the compiled blocks, so they are not compiled.")
    learning = model.training and torch.is_grad_enabled()
    selective = (
        learning
        and choice.checkpointing == "selective"
        and not model.transformer.gradient_checkpointing
    )
    return Pass(
        documents=documents,
        attention=kernel,
        fused=choice.fused_kernels,
        compiled=choice.compiled and learning and not sharded,
        recompute_activations=selective,
        recompute_norms=selective and not sharded,
    )


def final_hidden(
    model: Any,
    choice: KernelChoice,
    input_ids: Tensor,
    positions: Tensor | None = None,
    wanted: Tensor | None = None,
    borders: Tensor | None = None,
) -> Tensor:
    """What the head is given, for a model that `install` has been applied to. With a mask of the
    `wanted` positions, it gives those alone, as one row. `borders` saves finding the documents."""
    trunk, length = model.transformer, input_ids.shape[1]
    documents: Layout
    if borders is not None and positions is not None:
        documents = Borders(borders, length)
    else:
        documents = Documents.of(input_ids, positions)
    if input_ids.is_cuda:
        documents = documents.for_card(length)
    if positions is None:
        positions = torch.arange(length, device=input_ids.device)[None]
    hidden = drop(trunk.drop, trunk.wte(input_ids) + trunk.wpe(positions), choice.fused_kernels)
    fast_pass = plan_pass(model, choice, hidden, documents)
    if fast_pass.compiled:
        hidden.requires_grad_()  # or frozen embeddings would compile the first block apart
    for number, block in enumerate(trunk.h, 1):
        is_last = number == len(trunk.h)
        hidden = block(hidden, fast_pass=fast_pass._replace(wanted=wanted if is_last else None))
    return trunk.ln_f(hidden)


def _run_model(model: Any, choice: KernelChoice, given: dict[str, Any]) -> FastOutput:
    hidden = final_hidden(
        model, choice, given["input_ids"], given.get("position_ids"), borders=given.get(BORDERS)
    )
    labels, count = given.get("labels"), given.get("num_items_in_batch")
    if labels is None:
        return FastOutput(logits=model.lm_head(hidden))
    targets = next_tokens(labels).to(hidden.device)
    logits = predictions = None
    if choice.fused_loss and is_ours(model.lm_head) and model.lm_head.bias is None:
        total, predictions = model.lm_head(
            hidden,
            targets,
            predict=not model.training,
            library=choice.matmul,
            compiled=choice.compiled and model.training,
        )
    else:
        if choice.fused_loss:
            _note_once("The head is not the stock one that was optimized: its loss is not fused.")
        logits = model.lm_head(hidden)
        scores = logits.flatten(0, 1).float()
        total = nn.functional.cross_entropy(scores, targets.flatten(), reduction="sum")
    count = (targets != IGNORED).sum() if count is None else count
    loss = total / (count.clamp(min=1).to(total) if isinstance(count, Tensor) else max(count, 1))
    return FastOutput(loss=loss, logits=logits, predictions=predictions)
