"""fp16's loss scale, whether Accelerate, DeepSpeed's engine or our own step keeps it."""

import copy
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from deepspeed.runtime.fp16.loss_scaler import LossScalerBase

State = dict[str, float]

_DEEPSPEED_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScale(Protocol):
    @property
    def is_dynamic(self) -> bool: ...

    def on_device(self) -> Tensor | float:
        """The present scale, without a wait."""

    def value(self) -> float: ...

    def state(self) -> State: ...

    def load(self, state: State) -> None: ...

    def with_value(self, state: State, value: float) -> State: ...


class TorchScale:
    is_dynamic = True

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self._scaler, self._one = scaler, torch.ones((), device=device)

    def on_device(self) -> Tensor:
        return self._scaler.scale(self._one)

    def value(self) -> float:
        return self._scaler.get_scale()

    def state(self) -> State:
        return self._scaler.state_dict()

    def load(self, state: State) -> None:
        self._scaler.load_state_dict(state)

    def with_value(self, state: State, value: float) -> State:
        return state | {"scale": value}


class EngineScale:
    def __init__(self, scaler: "LossScalerBase") -> None:
        self._scaler = scaler
        # The run stops by itself on a string of overflows, and says why.
        scaler.raise_error_at_min_scale = False

    @property
    def is_dynamic(self) -> bool:
        return bool(self._scaler.dynamic)

    def on_device(self) -> Tensor | float:
        return self.value()

    def value(self) -> float:
        return float(self._scaler.cur_scale)

    def state(self) -> State:
        return {k: v for k, v in vars(self._scaler).items() if k in _DEEPSPEED_STATE}

    def load(self, state: State) -> None:
        vars(self._scaler).update(state)

    def with_value(self, state: State, value: float) -> State:
        return state | {"cur_scale": max(value, self._scaler.min_scale)}


class LateScale(EngineScale):
    """DeepSpeed's rule, for a host that hears of an overflow a step late. It works out the next
    scale for both cases, and the card picks one."""

    def __init__(self, scaler: "LossScalerBase", device: torch.device) -> None:
        super().__init__(scaler)
        self._on_device = torch.full((), self.value(), device=device)

    def on_device(self) -> Tensor:
        return self._on_device

    def load(self, state: State) -> None:
        super().load(state)
        self._on_device.fill_(self.value())

    def advance(self, overflowed: Tensor) -> None:
        """The host must have caught up with all earlier steps."""
        lowered, kept = copy.copy(self._scaler), copy.copy(self._scaler)
        lowered.update_scale(True)
        kept.update_scale(False)
        self._on_device.fill_(kept.cur_scale).masked_fill_(overflowed, lowered.cur_scale)

    def catch_up(self, overflowed: bool) -> None:
        self._scaler.update_scale(overflowed)
