"""Compile a model's blocks at the run's own shape, and hold them against the plain ones."""

import copy
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfgpt2.kernels import trial
from hfgpt2.kernels.documents import Borders
from hfgpt2.models.families import FAMILIES
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.fast.forward import plan_pass
from hfgpt2.models.fast.layers import is_ours

logger = logging.getLogger(__name__)


def require_sound_compiling(
    model: PreTrainedModel,
    choice: KernelChoice,
    shape: tuple[int, int],
    *,
    device: torch.device,
    dtype: torch.dtype,
    autocast: bool,
    must_pay: bool,
) -> None:
    """Raise unless one block of each kind agrees, at its own dropout rates and precision.

    The blocks are copies, so the model stays as it is. Training finds their code compiled.
    """
    began, gains = time.perf_counter(), []
    model.train()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for original, others in _calls(model, shape, choice.isolated):
            block = copy.deepcopy(original).to(device, None if autocast else dtype)
            plain, compiled = (
                _BlockPass(
                    model, block, others, replace(choice, compiled=flag), shape, dtype, autocast
                )
                for flag in (False, True)
            )
            trial.require_same(compiled.outcome(), plain.outcome(), trial.TOLERANCE[dtype])
            if must_pay:
                seconds, plain_seconds = map(trial.card_seconds, (compiled.run, plain.run))
                trial.require_no_slower(seconds, plain_seconds)
                gains.append(plain_seconds / seconds)
    gain = f", which makes them {min(gains):.2f} times as fast" if gains else ""
    logger.info("Compiled the blocks in %.0f s%s.", time.perf_counter() - began, gain)


class _Inputs(NamedTuple):
    """What a block is given beside the hidden state."""

    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = {}


def _calls(
    model: PreTrainedModel, shape: tuple[int, int], isolated: bool
) -> list[tuple[nn.Module, _Inputs]]:
    """One block of each kind. Transformers' trunk runs with idle blocks, to show their inputs."""
    config = model.config
    family = FAMILIES[config.model_type]
    kinds = getattr(config, "attention_layers", None) or getattr(config, "layer_types", None)
    numbered = family.blocks_of(model).named_children()
    blocks = {at: block for at, block in numbered if is_ours(block)}
    chosen = {kinds[int(at)] if kinds else None: block for at, block in blocks.items()}.values()
    if family.has_own_blocks:
        return [(block, _Inputs()) for block in chosen]
    seen: dict[nn.Module, _Inputs] = {}

    def note(block: nn.Module, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
        seen[block] = _Inputs(args, kwargs)
        return hidden

    ids = torch.zeros(shape, dtype=torch.long, device=model.device)
    positions = torch.arange(shape[1], device=model.device).repeat(shape[0], 1)
    ours = {block: block.forward for block in blocks.values()}
    try:
        for block in ours:
            block.forward = partial(note, block)
        with torch.no_grad():
            model.base_model(ids, position_ids=positions if isolated else None, use_cache=False)
    finally:
        for block, forward in ours.items():
            block.forward = forward
    return [(block, seen[block]) for block in chosen]


class _BlockPass:
    def __init__(
        self,
        model: PreTrainedModel,
        block: nn.Module,
        others: _Inputs,
        choice: KernelChoice,
        shape: tuple[int, int],
        dtype: torch.dtype,
        autocast: bool,
    ) -> None:
        (rows, length), like = shape, next(block.parameters())
        self._block, self._autocast = block, (like.device.type, dtype, autocast, False)

        def moved(each: object) -> object:
            if isinstance(each, Tensor):
                return each.to(like) if each.is_floating_point() else each.to(like.device)
            return tuple(map(moved, each)) if type(each) is tuple else each

        self._args = tuple(map(moved, others.args))
        self._kwargs = {name: moved(each) for name, each in others.kwargs.items()}
        random = torch.Generator(like.device).manual_seed(0)
        self._hidden, self._incoming = (
            like.new_empty(rows, length, model.config.hidden_size).normal_(generator=random)
            for _ in range(2)
        )
        self._hidden.requires_grad_()
        self._incoming /= (rows * length) ** 0.5  # keeps the weights' gradients within fp16
        borders = None
        if choice.isolated:  # two documents a row
            starts = [
                at for row in range(rows) for at in (row * length, row * length + length // 3)
            ]
            borders = torch.tensor([*starts, rows * length], dtype=torch.int32, device=like.device)
        with torch.autocast(*self._autocast):
            documents = Borders(borders, length)
            self._kwargs["fast_pass"] = plan_pass(model, choice, self._hidden, documents)

    def run(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        with torch.autocast(*self._autocast):
            output = self._block(self._hidden, *self._args, **self._kwargs)
        inputs = [self._hidden, *(p for p in self._block.parameters() if p.requires_grad)]
        return output, torch.autograd.grad(output, inputs, self._incoming, materialize_grads=True)

    def outcome(self) -> dict[str, Tensor]:
        torch.manual_seed(0)
        output, gradients = self.run()
        names = ["the input", *(n for n, p in self._block.named_parameters() if p.requires_grad)]
        named = {f"the gradient of {n}": value for n, value in zip(names, gradients, strict=True)}
        return {"the output": output.detach()} | named
