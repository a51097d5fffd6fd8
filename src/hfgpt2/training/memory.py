"""The most memory that any rank has used."""

import resource
import sys

import torch

from hfgpt2.parallel.ranks import Ranks


def peak_memory_bytes(ranks: Ranks) -> int:
    """Allocated tensors on a GPU; the whole process's resident memory on the CPU."""
    if ranks.device.type == "cuda":
        own = torch.cuda.max_memory_allocated(ranks.device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return int(ranks.max(own)[0])
