"""Capture a CUDA graph so that the process can go on if that fails."""

from collections.abc import Callable
from contextlib import suppress

import torch


def captured(
    work: Callable[[], object],
    stream: torch.cuda.Stream,
    sharing: torch.cuda.CUDAGraph | None = None,
) -> torch.cuda.CUDAGraph:
    """In the memory pool of `sharing`, if given. After a failure, `torch.cuda.graph` would stay on
    the capture's stream."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # a graph's pool cannot use what the allocator has cached
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        # Other threads pin memory and watch collectives meanwhile.
        graph.capture_begin(sharing.pool() if sharing else None, "thread_local")
        try:
            work()
            graph.capture_end()
        except BaseException:
            _abandon(graph)
            raise
    return graph


def _abandon(graph: torch.cuda.CUDAGraph) -> None:
    """A capture that ends badly leaves the random generator refusing to draw outside of one. The
    next capture that ends well resets it."""
    with suppress(RuntimeError):
        graph.capture_end()
        return
    harmless = torch.cuda.CUDAGraph()
    harmless.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device="cuda")
    harmless.capture_end()
