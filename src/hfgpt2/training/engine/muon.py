"""Muon on the blocks' matrices, and AdamW on the other weights, at one learning rate.

Muon (Jordan et al., 2024) moves a matrix along its momentum with all singular values set near one.
The momentum is elementwise, so it is kept wherever the weight is, also in ZeRO's flat partitions.
Only orthogonalizing needs a whole matrix: one rank does that for each, and hands out the result.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from hfgpt2.compat.scaled_optimizer import SkipsOnDevice
from hfgpt2.compat.zero_state import Fragment
from hfgpt2.errors import RunError
from hfgpt2.kernels.matmul import Library, product
from hfgpt2.models.matrices import Matrix
from hfgpt2.settings.optimizers import MUON_BATCH_ELEMENTS

# The paper's quintic. Five rounds bring singular values from 0.003 upward to between 0.7 and 1.2.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
# The root mean square of an update, which is about AdamW's (Liu et al., arXiv 2502.16982).
_UPDATE_SIZE = 0.2
_SMALLEST_NORM = 1e-30  # makes 0/0 come out as 0

Group = dict[str, Any]  # PyTorch's parameter group


@dataclass(frozen=True, eq=False)
class _Share:
    """This rank's part of one matrix."""

    matrix: Matrix
    fragment: Fragment
    owner: int  # the rank of the group that orthogonalizes it
    others_have: Literal["nothing", "copies", "the rest"]


class Muon(SkipsOnDevice):
    """Call `locate` before the first step, once an engine has put its own tensors in the groups."""

    def __init__(
        self,
        params: Iterable[Group],
        *,
        matrices: Mapping[Tensor, Matrix],
        momentum: float,
        dtype: torch.dtype = torch.float32,
        library: Library = "torch",
        **adamw_options: float | tuple[float, float],
    ) -> None:
        groups = [
            group | {"params": weights, "is_orthogonal": kind}
            for group in params
            for kind in (True, False)
            if (weights := [weight for weight in group["params"] if (weight in matrices) == kind])
        ]
        super().__init__(groups, {"weight_decay": 0.0, "fused": True, **adamw_options})
        self.matrices, self._momentum = matrices, momentum
        self._dtype, self._library = dtype, library

    def locate(
        self,
        fragments: Mapping[Tensor, Fragment],
        device: torch.device,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """A collective of the ranks that train these weights. With no group, this one is alone."""
        self._device, self._group = device, group
        self._rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        sizes = [[fragments[weight].size for weight in self.matrices]] * ranks
        if ranks > 1:
            dist.all_gather_object(sizes, sizes[0], group)
        self._shares: dict[Tensor, list[_Share]] = defaultdict(list)
        work = [0] * ranks
        for (weight, matrix), *held in zip(self.matrices.items(), *sizes, strict=True):
            fragment, owner = fragments[weight], work.index(min(work))
            if sum(held) == max(held) == matrix.size:
                share = _Share(matrix, fragment, held.index(matrix.size), "nothing")
            elif matrix.size in (sum(held), min(held)):
                work[owner] += matrix.size * min(matrix.shape)
                is_copy = fragment.size == matrix.size
                share = _Share(matrix, fragment, owner, "copies" if is_copy else "the rest")
            else:
                raise RunError(
                    "--optim muon: the ranks' parts of a matrix do not add up to it. Use a shipped "
                    "ZeRO JSON, or another --optim."
                )
            if share.others_have != "nothing" or share.owner == self._rank:
                self._shares[fragment.holder].append(share)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            tensors = [tensor for tensor in group["params"] if tensor.grad is not None]
            (self._muon if group["is_orthogonal"] else self._adamw)(tensors, group)
        return loss

    def _adamw(self, tensors: list[Tensor], group: Group) -> None:
        for tensor in tensors:
            if not (state := self.state[tensor]):
                state["step"] = tensor.new_zeros(())
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(tensor) for _ in range(2))
        states = [self.state[tensor] for tensor in tensors]
        adamw(
            tensors,
            [_gradient(tensor) for tensor in tensors],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "fused")},
            **dict(zip(("beta1", "beta2"), group["betas"], strict=True)),
            grad_scale=self.gradient_scale,
            found_inf=self.overflowed,
            amsgrad=False,
            maximize=False,
        )

    def _muon(self, tensors: list[Tensor], group: Group) -> None:
        for tensor in tensors:
            if not (state := self.state[tensor]):
                state["momentum_buffer"] = torch.zeros_like(tensor)
        shares = [share for tensor in tensors for share in self._shares[tensor]]
        is_skipped = None if self.overflowed is None else self.overflowed.bool()
        decay = group["lr"] * group["weight_decay"]
        kept = 1 - decay if is_skipped is None else torch.where(is_skipped, 1.0, 1 - decay)
        # Those that take all ranks come first, so that none waits while another does its own.
        common = [share for share in shares if share.others_have != "nothing"]
        own = [share for share in shares if share.others_have == "nothing"]
        for batch in (*_batches(common), *_batches(own)):
            for share, update in self._updates(batch, is_skipped):
                weight = share.fragment.of_holder(share.fragment.holder)
                if decay:
                    weight.mul_(kept)
                weight.sub_(share.fragment.of_whole(update).to(weight.device), alpha=group["lr"])

    def _updates(
        self, batch: list[_Share], is_skipped: Tensor | None
    ) -> Iterator[tuple[_Share, Tensor]]:
        """Each matrix's whole update. A rank holds those that it owns, and one more."""
        directions = {}
        for share in batch:
            direction = self._direction(share.fragment, is_skipped).to(self._device)
            if share.others_have == "the rest":
                part, direction = direction, direction.new_zeros(share.matrix.size)
                share.fragment.of_whole(direction).copy_(part)
                dist.reduce(direction, group=self._group, group_dst=share.owner)
            if share.owner == self._rank:
                directions[share] = direction
        maps = [each for share, whole in directions.items() for each in share.matrix.maps(whole)]
        orthogonalize_(maps, self._dtype, self._library)
        for share in batch:
            if share in directions:
                update = directions.pop(share).to(self._dtype)
            else:
                update = torch.empty(share.matrix.size, dtype=self._dtype, device=self._device)
            if share.others_have != "nothing":
                dist.broadcast(update, group=self._group, group_src=share.owner)
            yield share, update

    def _direction(self, fragment: Fragment, is_skipped: Tensor | None) -> Tensor:
        """Advance the momentum, and look ahead along it as Nesterov's does."""
        gradient = fragment.of_holder(_gradient(fragment.holder))
        average = fragment.of_holder(self.state[fragment.holder]["momentum_buffer"])
        if self.gradient_scale is not None:
            gradient = gradient / self.gradient_scale
        if is_skipped is not None:
            gradient = torch.where(is_skipped, average, gradient)  # which leaves it as it is
        direction = gradient.lerp(average.lerp_(gradient, 1 - self._momentum), self._momentum)
        return direction if is_skipped is None else direction.masked_fill_(is_skipped, 0)


def orthogonalize_(maps: Sequence[Tensor], dtype: torch.dtype, library: Library) -> None:
    """Turn each [groups, outputs, inputs] into its update, by Newton-Schulz iteration."""
    by_shape = defaultdict(list)
    for each in maps:
        by_shape[each.shape].append(each)
    a, b, c = _COEFFICIENTS
    for alike in by_shape.values():
        stack = torch.stack(alike).flatten(1, 2)
        # The products are smallest with the shorter side first.
        wide = stack if stack.shape[1] <= stack.shape[2] else stack.mT
        norms = torch.linalg.matrix_norm(wide, keepdim=True).clamp_(min=_SMALLEST_NORM)
        x = wide.div_(norms).to(dtype).contiguous()
        for _ in range(_ROUNDS):
            gram = _added_products(None, 0, x, x.mT, 1, library)
            polynomial = _added_products(gram, b, gram, gram, c, library)
            x = _added_products(x, a, polynomial, x, 1, library)
        wide.copy_(x).mul_(_UPDATE_SIZE * x.shape[2] ** 0.5)
        torch._foreach_copy_(alike, stack.unflatten(1, alike[0].shape[:2]).unbind())


def _added_products(
    start: Tensor | None, beta: float, left: Tensor, right: Tensor, alpha: float, library: Library
) -> Tensor:
    """beta * start + alpha * left @ right, for stacks of matrices. With no start, the product."""
    if library == "torch":
        return left @ right if start is None else start.baddbmm(left, right, beta=beta, alpha=alpha)
    result = torch.stack([product(*pair, library) for pair in zip(left, right, strict=True)])
    return result if start is None else result.mul_(alpha).add_(start, alpha=beta)


def _batches(shares: list[_Share]) -> Iterator[list[_Share]]:
    batch: list[_Share] = []
    elements: Counter[int] = Counter()
    for share in shares:
        if elements[share.owner] >= MUON_BATCH_ELEMENTS:
            yield batch
            batch, elements = [], Counter()
        batch.append(share)
        elements[share.owner] += share.matrix.size
    yield batch


def _gradient(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad
