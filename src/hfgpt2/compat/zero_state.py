"""The parts of a live ZeRO optimizer that DeepSpeed's `safe_get_*` functions do not reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hfgpt2.compat.swapping import swapped

# At stages 1 and 2; in the same with fp32 sums of bf16 gradients; at stage 3.
_GROUPS_OF_PARAMETERS = ("bit16_groups", "bf16_groups", "fp16_groups")


@dataclass(frozen=True, eq=False)
class Fragment:
    """The run of a weight's elements that this rank updates. It may be empty, or the whole."""

    holder: torch.Tensor  # what the optimizer steps: a flat partition, or the weight's own master
    start_in_holder: int
    start_in_whole: int
    size: int

    def of_holder(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(-1).narrow(0, self.start_in_holder, self.size)

    def of_whole(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(-1).narrow(0, self.start_in_whole, self.size)


def fragments(zero_optimizer: Any) -> dict[torch.Tensor, Fragment]:
    """Stages 1 and 2 cut a group's joined parameters among the ranks. Stage 3 cuts each one."""
    name = next(n for n in _GROUPS_OF_PARAMETERS if hasattr(zero_optimizer, n))
    found, rank = {}, zero_optimizer.dp_process_group.rank()
    for flat, group in zip(
        flat_partitions(zero_optimizer), getattr(zero_optimizer, name), strict=True
    ):
        offset = 0
        for parameter in group:
            if hasattr(parameter, "ds_id"):
                padded, whole = parameter.ds_tensor.ds_numel, parameter.ds_numel
                start = min(rank * padded, whole)
                found[parameter] = Fragment(flat, offset, start, min(padded, whole - start))
                offset += padded
            elif mapping := parameter._hp_mapping:
                held, part = mapping.hp_fragment_address, mapping.lp_fragment_address
                found[parameter] = Fragment(flat, held.start, part.start, part.numel)
            else:
                found[parameter] = Fragment(flat, 0, 0, 0)
    return found


def flat_partitions(zero_optimizer: Any) -> list[torch.Tensor]:
    """This rank's slices of the master weights, by which the inner optimizer keys its state."""
    if hasattr(zero_optimizer, "fp32_partitioned_groups_flat"):
        return zero_optimizer.fp32_partitioned_groups_flat
    return [group["params"][0] for group in zero_optimizer.optimizer.param_groups]


def in_memory(
    zero_optimizer: Any, parameters: list[Any], *, write: bool = False
) -> Iterator[tuple[list[torch.Tensor], list[Any]]]:
    """Partitions and those of `parameters` in them, a few at a time, while they are in memory.

    With NVMe offload, each `safe_get_*` or `safe_set_*` call would move a whole partition with all
    its state for the sake of one tensor, and could not reach state that does not exist yet.
    """
    flats = flat_partitions(zero_optimizer)
    if not getattr(zero_optimizer, "swap_optimizer", False):
        yield flats, parameters
        return
    for index, flat in enumerate(flats):
        group = set(zero_optimizer.fp16_groups[index])
        if is_on_disk := zero_optimizer._swappable_optimizer_subgroup(index):
            zero_optimizer._optimizer_states_and_gradient_swap_in(index)
        try:
            with swapped(zero_optimizer, "swap_optimizer", False):
                yield [flat], [parameter for parameter in parameters if parameter in group]
        finally:
            if is_on_disk and write:
                zero_optimizer._optimizer_states_and_gradient_swap_out(index)
            elif is_on_disk:
                zero_optimizer._release_swap_buffers(index)


def each_in_memory(parameters: list[Any]) -> Iterator[Any]:
    """These parameters of one engine, each while its master weight can be written."""
    if not hasattr(parameters[0], "ds_id"):
        yield from parameters
        return
    for _, present in in_memory(parameters[0]._z3_optimizer, parameters, write=True):
        yield from present


def link_weights(zero_optimizer: Any) -> None:
    """With round_robin_gradients, stages 1 and 2 reorder the parameters in their partitions, but
    map them in the first order. The `safe_*` functions would then mix up the master weights."""
    if getattr(zero_optimizer, "round_robin_gradients", False):
        with swapped(zero_optimizer, "bit16_groups", zero_optimizer.round_robin_bit16_groups):
            zero_optimizer._link_all_hp_params()


def link_state(zero_optimizer: Any) -> None:
    """Stages 1 and 2 map parameters to their optimizer state once, in the middle of the first
    step, when only the first parameter group has any."""
    if hasattr(zero_optimizer, "_lazy_init_hp_params_optimizer_state"):
        zero_optimizer._hp_optimizer_states_linked = False
        zero_optimizer._lazy_init_hp_params_optimizer_state()


def narrow_shard(parameter: Any, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Cast a ZeRO-3 parameter, which the engine will not do; the result reads the exact shard."""
    if parameter.nvme_swapper is not None:  # `Sharder` has cast it
        return getattr(parameter, "read_exact_shard", parameter.ds_tensor.detach)
    exact = parameter.ds_tensor.data
    parameter.ds_tensor.data = exact.to(dtype)
    parameter.data = parameter.data.to(dtype)
    return exact.cpu().detach


def set_master_shard(parameter: Any, value: torch.Tensor, state_key: str | None = None) -> None:
    """DeepSpeed checks the value against the shard's length in memory, which is not its length
    while it is on a disk."""
    assert len(value) == parameter.ds_tensor.ds_numel
    with swapped(parameter, "ds_tensor", value):
        parameter._z3_optimizer.set_local_hp_param(value, parameter, state_key)


def own_shard(parameter: Any, whole: torch.Tensor) -> torch.Tensor:
    """This rank's part of a whole tensor, padded as ZeRO-3 pads the parameter's."""
    size = parameter.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank()
    part = whole.flatten()[start : start + size]
    return torch.nn.functional.pad(part, (0, size - len(part)))
