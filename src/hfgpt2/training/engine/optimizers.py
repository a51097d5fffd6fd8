"""The optimizers that are ours, and their options. Muon's maths is in `muon.py`.

Adafactor and SM3 keep a number for each row and column of a matrix, not for each element. They work
through a matrix a few rows at a time: one full-size temporary of the embedding would be hundreds of
times larger than all their state.
"""

import logging
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, TrainingArguments

from hfgpt2.errors import UserError
from hfgpt2.kernels.matmul import fastest_library
from hfgpt2.models.matrices import block_matrices
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.optimizers import muon_momentum
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.engine.muon import Muon

logger = logging.getLogger(__name__)

# A piece stays in a CPU's cache; on a GPU it is large enough to hide the launches.
_CPU_PIECE_ELEMENTS = 2**18
_GPU_PIECE_ELEMENTS = 2**23
_SM3_EPSILON = 1e-30  # makes 0/0 come out as 0
_SM3_LEAST_USEFUL_RATE = 2e-4
_UNUSED_FLAGS = ("adam_beta1", "adam_beta2", "adam_epsilon", "optim_args")


class Adafactor(transformers.Adafactor):
    """Transformers' Adafactor as Trainer sets it up, with the same maths and the same state:
    the schedule's learning rate, no momentum, and updates clipped to a root mean square of 1."""

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, lr=lr, scale_parameter=False, relative_step=False)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _evaluate(closure)
        for weight, grad, group in _with_gradients(self):
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            state["RMS"] = weight.norm() / weight.numel() ** 0.5  # unused, but part of the format
            memory = 1.0 - state["step"] ** group["decay_rate"]
            accumulate = _accumulate_factored if grad.dim() > 1 else _accumulate_whole
            updates = accumulate(weight, grad, state, memory, group["eps"][0])

            norm = torch.stack([update.norm() for _, update in updates()]).norm()
            excess = (norm / grad.numel() ** 0.5 / group["clip_threshold"]).clamp_(min=1.0)
            for part, update in updates():
                _descend(part, update.div_(excess), group)
        return loss


# Each call makes the pieces of the weight, with their updates, anew.
_Updates = Callable[[], Iterator[tuple[Tensor, Tensor]]]


def _accumulate_whole(
    weight: Tensor, grad: Tensor, state: dict[str, Any], memory: float, epsilon: float
) -> _Updates:
    if "exp_avg_sq" not in state:
        state["exp_avg_sq"] = torch.zeros_like(grad)
    squares = state["exp_avg_sq"].mul_(memory).add_(grad.square().add_(epsilon), alpha=1 - memory)
    return lambda: iter([(weight, squares.rsqrt().mul_(grad))])


def _accumulate_factored(
    weight: Tensor, grad: Tensor, state: dict[str, Any], memory: float, epsilon: float
) -> _Updates:
    if "exp_avg_sq_row" not in state:
        state["exp_avg_sq_row"] = grad.new_zeros(grad.shape[:-1])
        state["exp_avg_sq_col"] = grad.new_zeros(grad.shape[:-2] + grad.shape[-1:])
    rows, columns = state["exp_avg_sq_row"].unsqueeze(-1), state["exp_avg_sq_col"].unsqueeze(-2)
    column_means = torch.zeros_like(columns)
    for piece, own_rows in _pieces(grad, rows, dim=-2):
        squares = piece.square().add_(epsilon)
        own_rows.mul_(memory).add_(squares.mean(-1, keepdim=True), alpha=1 - memory)
        column_means.add_(squares.mean(-2, keepdim=True), alpha=piece.numel() / grad.numel())
    columns.mul_(memory).add_(column_means, alpha=1 - memory)

    by_row, by_column = (rows / rows.mean(-2, keepdim=True)).rsqrt_(), columns.rsqrt()
    return lambda: (
        (part, (scale * by_column).mul_(piece))
        for part, piece, scale in _pieces(weight, grad, by_row, dim=-2)
    )


class SM3(torch.optim.Optimizer):
    """SM3-II of Anil et al., "Memory-Efficient Adaptive Optimization" (2019), without momentum,
    and with weight decay as in AdamW.

    It is Adagrad, but each row and column keeps only the largest of its elements' sums of squared
    gradients. An element takes the smaller of its row's and its column's for its own.
    """

    def __init__(self, params: Any, lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = _evaluate(closure)
        for whole, whole_grad, group in _with_gradients(self):
            weight, grad = torch.atleast_1d(whole, whole_grad)
            state, dims = self.state[whole], range(grad.dim())
            keys = [f"accumulator_{dim}" for dim in dims]
            if not state:
                for dim, key in enumerate(keys):
                    state[key] = grad.new_zeros([grad.shape[d] if d == dim else 1 for d in dims])
            rows, *columns = (state[key] for key in keys)
            # Every piece must see the columns as they were before this step.
            new_columns = [torch.zeros_like(column) for column in columns]
            for part, piece, own_rows in _pieces(weight, grad, rows, dim=0):
                sums = torch.addcmul(reduce(torch.minimum, columns, own_rows), piece, piece)
                own_rows.copy_(_largest(sums, kept_dim=0))
                for dim, column in enumerate(new_columns, 1):
                    torch.maximum(column, _largest(sums, kept_dim=dim), out=column)
                _descend(part, sums.add_(_SM3_EPSILON).rsqrt_().mul_(piece), group)
            state.update(zip(keys[1:], new_columns, strict=True))
        return loss


def _largest(values: Tensor, kept_dim: int) -> Tensor:
    others = [dim for dim in range(values.dim()) if dim != kept_dim]
    return values.amax(others, keepdim=True) if others else values


def _pieces(first: Tensor, *others: Tensor, dim: int) -> Iterator[tuple[Tensor, ...]]:
    """Views of the same few rows of each tensor."""
    elements = _CPU_PIECE_ELEMENTS if first.is_cpu else _GPU_PIECE_ELEMENTS
    rows = max(1, elements * first.shape[dim] // first.numel())
    return zip(*(tensor.split(rows, dim) for tensor in (first, *others)), strict=True)


def _descend(weight: Tensor, update: Tensor, group: dict[str, Any]) -> None:
    if group["weight_decay"]:
        weight.add_(weight, alpha=-group["weight_decay"] * group["lr"])
    weight.sub_(update.mul_(group["lr"]))


def _with_gradients(optimizer: Any) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and weight.numel():
                yield weight, weight.grad, group


def _evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return closure() if closure else None


_CLASSES: dict[str, type[torch.optim.Optimizer]] = {"adafactor": Adafactor, "sm3": SM3}


def own_optimizer(
    settings: Settings, args: TrainingArguments
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]] | None:
    """The class and its options, or None where Trainer makes the optimizer."""
    name = settings.trainer.optim
    if name not in _CLASSES:
        return None
    for flag in _UNUSED_FLAGS:
        if flag in settings.origins:
            logger.warning("--%s has no effect with --optim %s.", flag, name)
    if name == "sm3" and args.learning_rate < _SM3_LEAST_USEFUL_RATE:
        logger.warning(
            "--learning_rate %g suits AdamW, and SM3's steps are much smaller: try 3e-3, with "
            "--warmup_steps.",
            args.learning_rate,
        )
    return _CLASSES[name], {"lr": args.learning_rate}


def muon_for(
    model: PreTrainedModel, settings: Settings, args: TrainingArguments
) -> tuple[type[torch.optim.Optimizer], dict[str, object]]:
    """It orthogonalizes in the run's precision, with the library that is fastest for that."""
    matrices, dtype = block_matrices(model), DTYPES[settings.precision]
    if not matrices and settings.run.pipeline_stages == 1:  # a last stage may be only the head
        raise UserError(
            f"--optim muon: this {model.config.model_type} model has no list of blocks with "
            "linear layers in them. Leave the flag out."
        )
    is_chosen = settings.device_type == "cpu" and settings.kernels.fused_kernels
    return Muon, {
        "matrices": matrices,
        "momentum": muon_momentum(args.optim_args),
        "dtype": dtype,
        "library": fastest_library(dtype) if is_chosen else "torch",
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
    }
