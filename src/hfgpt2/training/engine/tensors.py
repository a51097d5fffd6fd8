"""A run's float32 weights and optimizer state, whole and by name, however they are sharded.

Storing them this way is what lets a run go on with any number of ranks, at any ZeRO stage.
Under ZeRO every function here is a collective: all ranks call it, and exhaust its iterator.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hfgpt2.compat import zero_state
from hfgpt2.compat.zero_state import Fragment
from hfgpt2.models.adapters import has_adapter, stored_name
from hfgpt2.models.families import name_in_files
from hfgpt2.storage.shards import Named
from hfgpt2.training.engine.muon import Muon


class WholeTensors:
    """Without ZeRO, the model's parameters are the master weights."""

    def __init__(self, model: torch.nn.Module, optimizer: Any) -> None:
        self.model = model
        self.optimizer = optimizer

    def weights(self) -> Named:
        """All of them; of a model with an adapter, those that are trained."""
        for name, parameter in self._trained():
            yield name, self._weight(parameter)
        stored = () if has_adapter(self.model) else self.model.state_dict().keys()
        yield from ((name, value) for name, value in self.model.named_buffers() if name in stored)

    @torch.no_grad()
    def load_weights(self, stored: Mapping[str, torch.Tensor]) -> None:
        """By the names that they were saved under."""
        is_adapter = has_adapter(self.model)
        for name, parameter in self._trained(write=True):
            key = stored_name(name) if is_adapter else name
            key = key if key in stored else name_in_files(key, self.model.config)
            self._set_weight(parameter, stored[key])

    def optimizer_state(self) -> Named:
        for name, parameter in self.model.named_parameters():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                yield f"{name}/{key}", torch.as_tensor(value)

    def load_optimizer_state(self, stored: Mapping[str, torch.Tensor]) -> None:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        in_order = [p for group in self.optimizer.param_groups for p in group["params"]]
        keys = _keys_by_parameter(stored)
        state = {
            index: {key: _as_state(stored[f"{names[p]}/{key}"], p) for key in keys[names[p]]}
            for index, p in enumerate(in_order)
            if names[p] in keys
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def locate_for_muon(self, device: torch.device) -> None:
        """Tell that optimizer, if it is the run's, where this rank has each weight."""
        if isinstance(self.optimizer, Muon):
            masters = {weight: self._master(weight) for weight in self.optimizer.matrices}
            whole = {key: Fragment(master, 0, 0, master.numel()) for key, master in masters.items()}
            self.optimizer.locate(whole, device, torch.distributed.group.WORLD)

    def _master(self, weight: torch.Tensor) -> torch.Tensor:
        return weight

    def _trained(self, *, write: bool = False) -> Named:
        is_adapter = has_adapter(self.model)
        return (
            (name, parameter)
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad or not is_adapter
        )

    def _weight(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.detach()

    def _set_weight(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        parameter.copy_(value)


class ZeroTensors(WholeTensors):
    def __init__(self, model: torch.nn.Module, optimizer: Any) -> None:
        super().__init__(model, optimizer)
        zero_state.link_weights(optimizer)

    def optimizer_state(self) -> Named:
        from deepspeed.utils import safe_get_full_optimizer_state

        zero_state.link_state(self.optimizer)
        fragments = zero_state.fragments(self.optimizer)
        for name, parameter in self._trained():
            example = self.optimizer.optimizer.state.get(fragments[parameter].holder, {})
            for key in sorted(example):
                value = torch.as_tensor(example[key])
                whole = safe_get_full_optimizer_state(parameter, key) if value.dim() else value
                yield f"{name}/{key}", whole

    def load_optimizer_state(self, stored: Mapping[str, torch.Tensor]) -> None:
        if not stored:
            return
        inner, keys = self.optimizer.optimizer, _keys_by_parameter(stored)
        names = {parameter: name for name, parameter in super()._trained()}
        fragments = zero_state.fragments(self.optimizer)
        examples = {fragments[p].holder: name for p, name in names.items() if name in keys}
        for flats, parameters in zero_state.in_memory(self.optimizer, [*names], write=True):
            for flat in flats:
                device = flat.device if inner.defaults.get("fused") else "cpu"
                example = {key: stored[f"{examples[flat]}/{key}"] for key in keys[examples[flat]]}
                # Each partition counts for itself: a shared step would advance once for each.
                inner.state[flat] = {
                    key: torch.zeros_like(flat) if value.dim() else value.to(device, copy=True)
                    for key, value in example.items()
                }
            zero_state.link_state(self.optimizer)
            for parameter in parameters:
                for key in keys[names[parameter]]:
                    if inner.state[fragments[parameter].holder][key].dim():
                        _set_master(parameter, stored[f"{names[parameter]}/{key}"], key)

    def locate_for_muon(self, device: torch.device) -> None:
        if isinstance(inner := self.optimizer.optimizer, Muon):
            fragments = zero_state.fragments(self.optimizer)
            inner.locate(fragments, device, self.optimizer.dp_process_group)

    def _trained(self, *, write: bool = False) -> Named:
        names = {parameter: name for name, parameter in super()._trained()}
        for _, parameters in zero_state.in_memory(self.optimizer, [*names], write=write):
            yield from ((names[parameter], parameter) for parameter in parameters)

    def _weight(self, parameter: torch.Tensor) -> torch.Tensor:
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter)

    def _set_weight(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        import deepspeed

        _set_master(parameter, value)
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.copy_(value)


class UnroundedWeights:
    """DeepSpeed rounds the model to 16 bits and then clones its master weights from that.
    This holds the exact values across the engine's start, and puts them back."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        is_sharded = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
        self._shards: dict[Any, Callable[[], torch.Tensor]] = {}
        self._whole: dict[Any, torch.Tensor] = {}
        for parameter in model.parameters():
            if hasattr(parameter, "ds_id"):
                read = zero_state.narrow_shard(parameter, dtype)
                if parameter.requires_grad:
                    self._shards[parameter] = read
                continue
            if parameter.requires_grad:
                self._whole[parameter] = parameter.data.cpu()
            if is_sharded:  # An adapter's. The engine shards it, but casts nothing of this model.
                parameter.data = parameter.data.to(dtype)

    def restore(self) -> None:
        for parameter in zero_state.each_in_memory([*self._shards, *self._whole]):
            if parameter in self._shards:
                zero_state.set_master_shard(parameter, self._shards.pop(parameter)())
            else:
                _set_master(parameter, self._whole.pop(parameter))


def _set_master(parameter: Any, whole: torch.Tensor, state_key: str | None = None) -> None:
    from deepspeed import utils

    if hasattr(parameter, "ds_id"):
        # The `full` setters run off the end of a tensor whose size the ranks do not divide.
        zero_state.set_master_shard(parameter, zero_state.own_shard(parameter, whole), state_key)
    elif state_key:
        utils.safe_set_full_optimizer_state(parameter, whole, state_key)
    else:
        utils.safe_set_full_fp32_param(parameter, whole)


def _keys_by_parameter(stored: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for entry in stored:
        name, _, key = entry.partition("/")
        keys[name].append(key)
    return keys


def _as_state(value: torch.Tensor, parameter: torch.Tensor) -> Any:
    if value.dim():
        return value.to(parameter.device)
    return value if value.is_floating_point() else value.item()
