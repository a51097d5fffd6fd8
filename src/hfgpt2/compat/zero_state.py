"""The parts of a live ZeRO optimizer that DeepSpeed's `safe_get_*` functions do not reach."""

from typing import Any

import torch


def flat_partitions(zero_optimizer: Any) -> list[torch.Tensor]:
    """This rank's slices of the master weights, by which the inner optimizer keys its state."""
    if hasattr(zero_optimizer, "fp32_partitioned_groups_flat"):
        return zero_optimizer.fp32_partitioned_groups_flat
    return [group["params"][0] for group in zero_optimizer.optimizer.param_groups]


def link_state(zero_optimizer: Any) -> None:
    """Stages 1 and 2 map parameters to their optimizer state once, in the middle of the first
    step, when only the first parameter group has any."""
    if hasattr(zero_optimizer, "_lazy_init_hp_params_optimizer_state"):
        zero_optimizer._hp_optimizer_states_linked = False
        zero_optimizer._lazy_init_hp_params_optimizer_state()


def narrow_shard(parameter: Any, dtype: torch.dtype) -> torch.Tensor:
    """Cast a ZeRO-3 parameter, which the engine will not do; return its unrounded shard."""
    exact = parameter.ds_tensor.data
    parameter.ds_tensor.data = exact.to(dtype)
    parameter.data = parameter.data.to(dtype)
    return exact.cpu()


def own_shard(parameter: Any, whole: torch.Tensor) -> torch.Tensor:
    """This rank's part of a whole tensor, padded as ZeRO-3 pads the parameter's."""
    size = parameter.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank()
    part = whole.flatten()[start : start + size]
    return torch.nn.functional.pad(part, (0, size - len(part)))
