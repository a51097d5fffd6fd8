"""The most memory that any rank has used, and what is said when there is no more."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from hfgpt2.compat.error_messages import is_out_of_memory
from hfgpt2.errors import RunError
from hfgpt2.parallel.ranks import Ranks


def own_peak_bytes(device: torch.device) -> int:
    """Allocated tensors on a GPU; the whole process's resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_memory_bytes(ranks: Ranks) -> int:
    return int(ranks.max(own_peak_bytes(ranks.device))[0])


@contextmanager
def explained_out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError, RunError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition(". ")[0].strip()[:200] or type(error).__name__
        raise RunError(
            f"out of memory ({cause}). Any checkpoints are intact, and a run goes on from them "
            f"with other settings too. {advice()}"
        ) from None
