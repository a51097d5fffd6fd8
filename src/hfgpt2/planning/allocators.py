"""What the CPU's allocators hold beyond the tensors that are alive. On a GPU all of this is zero.

With our kernels, large tensors come from kernels/native/pages.cpp, in whole huge pages. All others
come from the C library, whose heap has gaps and does not shrink.
"""

import math

from hfgpt2.planning import activations
from hfgpt2.planning.setup import Setup, Share

# From these sizes up a tensor has pages of its own: with pages.cpp, and with glibc.
_PAGE_BYTES, _MAPPED_BYTES = 2 * 2**20, 32 * 2**20
_HEAP_GAPS = 0.22  # measured, as a share of the tensors in the heap
# Measured, in tensors: those that a block frees at once. Eager attention's are whole blocks.
_ROTARY_GAPS, _GENERAL_GAPS, _EAGER_GAPS = 2, 3, 3


def activation_waste(share: Share) -> float:
    """At the end of the forward pass: the heap's gaps, and the rest of each tensor's last page."""
    setup, blocks = share.setup, share.in_flight * share.layers
    sizes = _block_sizes(setup)
    in_heap = sum(size for size in sizes if _is_in_heap(setup, size))
    padding = sum(_padding(setup, size) for size in sizes)
    if setup.checkpointing != "full":
        return blocks * (_HEAP_GAPS * in_heap + _passing_gaps(setup) + padding)
    # A recomputed block's tensors are freed, but only small ones can use their place again.
    heap = (_HEAP_GAPS * blocks + _recomputed(setup)) * in_heap
    return heap + padding + blocks * _padding(setup, sizes[0])


def idle_heap(share: Share) -> float:
    """Where activations were: resident after the backward pass, and of no use to large tensors."""
    setup, blocks = share.setup, share.in_flight * share.layers
    in_heap = sum(size for size in _block_sizes(setup) if _is_in_heap(setup, size))
    # The backward pass works on about one block more.
    kept = _recomputed(setup) if setup.checkpointing == "full" else blocks
    heap = (kept + 1 + _HEAP_GAPS * blocks) * in_heap + kept * _passing_gaps(setup)
    return max(0, heap - _gradients_in_heap(share))


def idle_gradients(share: Share) -> float:
    """Where small gradients were: resident in the next pass, and of use only to small tensors."""
    setup, blocks = share.setup, share.in_flight * share.layers
    in_heap = sum(size for size in _block_sizes(setup) if _is_in_heap(setup, size))
    kept = 1 if setup.checkpointing == "full" else blocks
    return max(0, _gradients_in_heap(share) - kept * in_heap)


def _gradients_in_heap(share: Share) -> int:
    """From stage 2 on, they move at once into one large tensor."""
    setup = share.setup
    sizes = ((n, setup.weight_bytes * math.prod(size)) for n, size, _ in share.trained_tensors())
    return sum(n * size for n, size in sizes if setup.stage < 2 and _is_in_heap(setup, size))


def _recomputed(setup: Setup) -> int:
    """The blocks' worth of heap that full checkpointing keeps."""
    return 1 + _EAGER_GAPS * activations.is_eager(setup)


def _passing_gaps(setup: Setup) -> int:
    """Of one block. Rotating, adapters and Transformers' own code make tensors and free them."""
    shape, row = setup.shape, setup.tokens * setup.weight_bytes
    rotated = (row * each for each in (shape.queries, shape.keys) if shape.is_rotary)
    gaps = _ROTARY_GAPS * sum(size for size in rotated if _is_in_heap(setup, size))
    others = _GENERAL_GAPS * (not shape.has_own_blocks) + len(setup.adapters) // 2
    return gaps + others * min(row * shape.width, _PAGE_BYTES) * (
        setup.on_cpu and setup.fuses_layers
    )


def weight_padding(share: Share, *, frozen: bool = False) -> float:
    """The rest of the last pages of one copy of the weights, where each is a tensor of its own."""
    setup = share.setup
    tensors = share.model_tensors() if frozen else share.trained_tensors()
    each = setup.compute_bytes if frozen else setup.weight_bytes
    return sum(number * _padding(setup, each * math.prod(size)) for number, size, _ in tensors)


def spares_unwritten(setup: Setup) -> bool:
    """Whether a tensor costs nothing until it is written. pages.cpp gives it used pages."""
    return setup.on_cpu and not setup.fused_kernels


def _block_sizes(setup: Setup) -> list[int]:
    return [setup.tokens * each for each in activations.block_tensors(setup)]


def _is_in_heap(setup: Setup, size: int) -> bool:
    return setup.on_cpu and size < (_PAGE_BYTES if setup.fused_kernels else _MAPPED_BYTES)


def _padding(setup: Setup, size: int) -> int:
    is_paged = setup.on_cpu and setup.fused_kernels and size >= _PAGE_BYTES
    return -size % _PAGE_BYTES if is_paged else 0
