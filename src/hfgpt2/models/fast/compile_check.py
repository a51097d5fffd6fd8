"""Compile a model's blocks at the run's own shape, and hold them against the plain ones."""

import copy
import logging
import time
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfgpt2.kernels import trial
from hfgpt2.kernels.documents import Borders
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.fast.forward import plan_pass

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
    kinds = {getattr(block.attn, "attention_type", None): block for block in model.transformer.h}
    model.train()
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for original in kinds.values():
            block = copy.deepcopy(original).to(device, None if autocast else dtype)
            plain, compiled = (
                _BlockPass(model, block, replace(choice, compiled=flag), shape, dtype, autocast)
                for flag in (False, True)
            )
            trial.require_same(compiled.outcome(), plain.outcome(), trial.TOLERANCE[dtype])
            if must_pay:
                seconds, plain_seconds = map(trial.card_seconds, (compiled.run, plain.run))
                trial.require_no_slower(seconds, plain_seconds)
                gains.append(plain_seconds / seconds)
    gain = f", which makes them {min(gains):.2f} times as fast" if gains else ""
    logger.info("Compiled the blocks in %.0f s%s.", time.perf_counter() - began, gain)


class _BlockPass:
    def __init__(
        self,
        model: PreTrainedModel,
        block: nn.Module,
        choice: KernelChoice,
        shape: tuple[int, int],
        dtype: torch.dtype,
        autocast: bool,
    ) -> None:
        (rows, length), like = shape, next(block.parameters())
        self._block, self._autocast = block, (like.device.type, dtype, autocast, False)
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
            self._pass = plan_pass(model, choice, self._hidden, Borders(borders, length))

    def run(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        with torch.autocast(*self._autocast):
            output = self._block(self._hidden, fast_pass=self._pass)
        inputs = [self._hidden, *(p for p in self._block.parameters() if p.requires_grad)]
        return output, torch.autograd.grad(output, inputs, self._incoming, materialize_grads=True)

    def outcome(self) -> dict[str, Tensor]:
        torch.manual_seed(0)
        output, gradients = self.run()
        names = ["the input", *(n for n, p in self._block.named_parameters() if p.requires_grad)]
        named = {f"the gradient of {n}": value for n, value in zip(names, gradients, strict=True)}
        return {"the output": output.detach()} | named
