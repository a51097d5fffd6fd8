"""What Accelerate, Transformers and DeepSpeed keep in globals, as if a process trained once."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers.integrations import deepspeed as integration

from hfgpt2.compat.swapping import swapped

_HOLDERS_OF_THE_GROUP = {
    "deepspeed.comm.comm": ["cdb"],
    "deepspeed.utils.groups": ["_WORLD_GROUP", "_ZERO_PARAM_INTRA_PARALLEL_GROUP", "mpu"],
}


@contextmanager
def own_trainer_state() -> Iterator[None]:
    """The block sees no earlier Trainer's device, precision or ZeRO config, and leaves none behind.
    After ZeRO-3, `from_pretrained` would go on sharding whatever it loads."""
    shared = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    earlier = [dict(state) for state in shared]
    for state in shared:
        state.clear()
    try:
        with swapped(integration, "_hf_deepspeed_config_weak_ref", None):
            yield
    finally:
        for state, values in zip(shared, earlier, strict=True):
            state.clear()
            state.update(values)


def forget_process_group() -> None:
    """DeepSpeed would go on using a group that has been destroyed."""
    for module, names in _HOLDERS_OF_THE_GROUP.items():
        if module in sys.modules:
            vars(sys.modules[module]).update(dict.fromkeys(names))
