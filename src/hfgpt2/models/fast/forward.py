"""Give a stock model our forward pass, which hands back to the stock one what it cannot do."""

import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import (
    BaseModelOutputWithPastAndCrossAttentions,
    CausalLMOutputWithCrossAttentions,
)
from transformers.utils import ModelOutput

from hfgpt2.compat import block_checkpointing
from hfgpt2.kernels.attention import best_kernel, obstacle
from hfgpt2.kernels.documents import Borders, Documents, Layout
from hfgpt2.kernels.loss import IGNORED, head_loss, next_tokens
from hfgpt2.kernels.precision import matmul_dtype
from hfgpt2.models.families import family_of, has_own_blocks
from hfgpt2.models.fast import general, layers
from hfgpt2.models.fast.block import Pass, drop, run_block
from hfgpt2.models.fast.choice import KernelChoice, has_plain_attention
from hfgpt2.models.fast.layers import is_ours, override

logger = logging.getLogger(__name__)

# Transformers' name for the cumulative lengths of packed documents.
BORDERS = "cu_seq_lens_q"
# Flat indices that hold every position whose next token is a target. Others may fill them up.
TARGETS = "target_positions"
# What to run in the head's place, given its input and its weight. The result is the output's loss.
HEAD_FUNCTION = "head_function"
HeadFunction = Callable[[Tensor, Tensor], Tensor]
_UNDERSTOOD = {
    "input_ids",
    "labels",
    "position_ids",
    BORDERS,
    "attention_mask",
    "num_items_in_batch",
    "use_cache",
    "return_dict",
    TARGETS,
}
# Collators for packed rows add these. To a listed family they say no more than the borders do.
_BESIDE_BORDERS = {"cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
# Transformers' own trunks deal with these, whatever their attention.
_LEFT_TO_THE_TRUNK = {"output_router_logits", "output_hidden_states"}
_IN_STOCK_CALL = ContextVar("in_stock_call", default=False)
# The head skips positions that have no target, where that spares it this share of its work.
LEAST_SKIPPED = 1 / 8


@dataclass
class FastOutput(CausalLMOutputWithCrossAttentions):
    """The stock output and, from the fused loss in evaluation, each position's likeliest token."""

    predictions: Tensor | None = None


def install(model: Any, choice: KernelChoice) -> None:
    """Replace `forward` on these instances alone: classes and weights stay as they are.

    The trunk gets one too, since trl and others call it directly and apply the head themselves.
    """
    trunk, head = model.base_model, model.get_output_embeddings()
    _intercept(model, partial(_run_model, choice=choice), is_trunk=False)
    if "attention" not in choice.stock_parts:
        _intercept(trunk, partial(_run_trunk, choice=choice), is_trunk=True)
    if has_own_blocks(model.config):
        for block in trunk.h:
            override(block, _block_forward)
            layers.use_library(block, choice.matmul)
    else:
        if "attention" not in choice.stock_parts:
            general.install(model)
        layers.install(trunk, choice)
    if choice.fused_loss and type(head) is nn.Linear:
        override(head, _head_forward)


def _intercept(
    module: nn.Module, run: Callable[[Any, dict[str, Any]], object], is_trunk: bool
) -> None:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_trunk and _IN_STOCK_CALL.get():
            return type(self).forward(self, *args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        given = {name: value for name, value in given.items() if value is not None}
        if HEAD_FUNCTION in given or not (reason := _stock_only(self, given, is_trunk)):
            return run(self, given)
        if self.training and torch.is_grad_enabled():
            _note_once(f"This call takes the slower stock path, because {reason}.")
        token = _IN_STOCK_CALL.set(True)
        try:
            return type(self).forward(self, *args, **kwargs)
        finally:
            _IN_STOCK_CALL.reset(token)

    # Trainer and generate read the signature to learn which inputs the model takes.
    signature = inspect.signature(type(module).forward)
    names = list(signature.parameters)[1:]
    forward.__signature__ = signature  # type: ignore[attr-defined]
    override(module, forward)


def _block_forward(self: Any, *args: Any, fast_pass: Pass | None = None, **kwargs: Any) -> Any:
    if fast_pass is None:
        return type(self).forward(self, *args, **kwargs)
    return block_checkpointing.run(self, partial(run_block, self, this=fast_pass), args[0])


def _head_forward(
    self: Any,
    hidden: Tensor,
    targets: Tensor | None = None,
    function: HeadFunction | None = None,
    **options: Any,
) -> Any:
    """The loss runs inside the head's own call, the only time that ZeRO-3 gathers its weight."""
    if function:
        return function(hidden, self.weight)
    if targets is None:
        return type(self).forward(self, hidden)
    return head_loss(hidden, self.weight, targets, **options)


@cache
def _note_once(message: str) -> None:
    logger.warning(message)


def _stock_only(model: Any, given: dict[str, Any], is_trunk: bool = False) -> str | None:
    """Why this call needs the stock forward pass, or None if it does not."""
    config, is_ours_throughout = model.config, has_own_blocks(model.config)
    understood = _UNDERSTOOD
    if is_trunk and not is_ours_throughout:
        understood = _UNDERSTOOD | _LEFT_TO_THE_TRUNK
    if family_of(config) and {BORDERS, "position_ids"} <= given.keys():
        understood = understood | _BESIDE_BORDERS
    for name, value in given.items():
        switched_off = isinstance(value, int) and not value
        if name not in understood and not switched_off:
            return f"it passes {name}"
    if (config.output_hidden_states and is_ours_throughout) or config.output_attentions:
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
    if given.get("use_cache", getattr(config, "use_cache", False) and may_decode):
        return "it asks for a key-value cache"
    if is_trunk and model.training and mask is not None and mask.shape == input_ids.shape:
        labels = torch.full_like(input_ids, IGNORED)  # its caller has them, and scores no padding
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
    trunk = model.base_model
    sharded = hasattr(next(trunk.parameters(), None), "ds_id")
    if choice.compiled and sharded:
        _note_once("ZeRO-3's hooks would split the compiled blocks, so they are not compiled.")
    learning = model.training and torch.is_grad_enabled()
    selective = (
        learning
        and choice.checkpointing == "selective"
        and not getattr(trunk, "gradient_checkpointing", False)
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
    trunk, length = model.base_model, input_ids.shape[1]
    if not has_own_blocks(model.config):
        inputs = {"input_ids": input_ids, "position_ids": positions}
        if "attention" not in choice.stock_parts:
            inputs[BORDERS] = borders
        hidden = trunk(**inputs, use_cache=False, return_dict=True).last_hidden_state
        return hidden if wanted is None else hidden[wanted][None]
    documents = _documents(input_ids, positions, borders)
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


def _documents(input_ids: Tensor, positions: Tensor | None, borders: Tensor | None) -> Layout:
    if borders is not None and positions is not None:
        return Borders(borders, input_ids.shape[1])
    documents = Documents.of(input_ids, positions)
    return documents.for_card(input_ids.shape[1]) if input_ids.is_cuda else documents


def _run_trunk(trunk: Any, given: dict[str, Any], choice: KernelChoice) -> ModelOutput:
    ids, positions, borders = given["input_ids"], given.get("position_ids"), given.get(BORDERS)
    if has_own_blocks(trunk.config):
        hidden = final_hidden(trunk, choice, ids, positions, borders=borders)
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden)
    like_hidden = ids.new_empty(0, dtype=trunk.dtype)
    fast_pass = plan_pass(trunk, choice, like_hidden, _documents(ids, positions, borders))
    kept = {"input_ids", "position_ids", *_LEFT_TO_THE_TRUNK}
    return general.run_trunk(trunk, {name: given[name] for name in kept & {*given}}, fast_pass)


def _run_model(model: Any, given: dict[str, Any], choice: KernelChoice) -> ModelOutput:
    head, labels = model.get_output_embeddings(), given.get("labels")
    fuses_loss = labels is not None and choice.fused_loss and is_ours(head) and head.bias is None
    if choice.fused_loss and labels is not None and not fuses_loss:
        _note_once("The head is not the stock one that was optimized: its loss is not fused.")
    function = given.get(HEAD_FUNCTION)
    if not (fuses_loss or function or has_own_blocks(model.config)):
        # The model's own head and loss, with whatever they add.
        dropped = {TARGETS, "attention_mask"} if "position_ids" in given else {TARGETS}
        inputs = {name: value for name, value in given.items() if name not in dropped}
        return type(model).forward(model, **inputs | {"use_cache": False})
    hidden = final_hidden(
        model, choice, given["input_ids"], given.get("position_ids"), borders=given.get(BORDERS)
    )
    if function:
        return FastOutput(loss=head(hidden, function=function))
    if labels is None:
        return FastOutput(logits=head(hidden))
    targets, count = next_tokens(labels).to(hidden.device), given.get("num_items_in_batch")
    logits = predictions = None
    if fuses_loss:
        total, predictions = _fused_loss(model, choice, hidden, targets, given.get(TARGETS))
    else:
        logits = head(hidden)
        scores = logits.flatten(0, 1).float()
        total = nn.functional.cross_entropy(scores, targets.flatten(), reduction="sum")
    count = (targets != IGNORED).sum() if count is None else count
    loss = total / (count.clamp(min=1).to(total) if isinstance(count, Tensor) else max(count, 1))
    return FastOutput(loss=loss, logits=logits, predictions=predictions)


def target_positions(targets: Tensor) -> Tensor | None:
    """None where too few positions lack a target to repay leaving them out."""
    positions = (targets.flatten() != IGNORED).nonzero()[:, 0]
    return positions if 0 < len(positions) <= (1 - LEAST_SKIPPED) * targets.numel() else None


def reads_without_waiting(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _fused_loss(
    model: Any, choice: KernelChoice, hidden: Tensor, targets: Tensor, scored: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    head = partial(
        model.get_output_embeddings(),
        predict=not model.training,
        library=choice.matmul,
        compiled=choice.compiled and model.training,
    )
    if scored is None and reads_without_waiting(targets):
        scored = target_positions(targets)
    if scored is None or not len(scored):
        return head(hidden, targets)
    total, guesses = head(hidden.flatten(0, 1).index_select(0, scored), targets.flatten()[scored])
    if guesses is None:
        return total, None
    return total, targets.new_zeros(targets.numel()).index_copy(0, scored, guesses).view_as(targets)
