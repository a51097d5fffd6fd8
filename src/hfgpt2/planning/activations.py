"""The tensors of a forward and backward pass, counted as the kernels and Transformers make them."""

import math

from hfgpt2.models.heads import Head
from hfgpt2.planning.setup import Setup, Share

# As in kernels/loss.py.
_CPU_CHUNK_LOGITS, _GPU_CHUNK_LOGITS, _MAX_CHUNK_TOKENS = 512 * 50_304, 4096 * 50_304, 4096


def kept_bytes(share: Share) -> float:
    """What one micro-batch leaves for its backward pass, but for the head's."""
    setup, width = share.setup, share.setup.shape.width
    residual = setup.weight_bytes * width
    block = residual if setup.checkpointing == "full" else block_bytes(setup)
    ends = 2 * residual + _mask_bytes(setup) * width * setup.shape.residual_dropout
    return setup.tokens * (share.layers * block + ends)


def working_bytes(setup: Setup) -> float:
    """What the backward pass through one block needs on top of that."""
    shape = setup.shape
    again = block_bytes(setup) if setup.checkpointing == "full" else 0
    gradients = max(
        2 * shape.inner * setup.compute_bytes + shape.width * setup.weight_bytes,
        shape.heads * setup.length * 4 * bool(_score_bytes(setup)),
    )
    return setup.tokens * (again + gradients)


def block_bytes(setup: Setup) -> float:
    """What one block keeps for one token, short of full checkpointing."""
    return sum(block_tensors(setup))


def block_tensors(setup: Setup) -> list[int]:
    """A token's bytes in each tensor that a block keeps. The first is the block's input."""
    shape, size = setup.shape, setup.compute_bytes
    is_selective = setup.checkpointing == "selective" and setup.has_fast_path
    projected = [4 if _is_unfused_sdpa(setup) else size] * 3  # that works on fp32 copies
    if _is_eager(setup) and (shape.kind == "gpt_neo" or not setup.is_stock):
        projected = [4, 4, size]
    elif shape.kind == "gpt2" and not _is_unfused_sdpa(setup):
        projected = [3 * size]
    # Both norms' inputs; then queries, keys, values and the attention's output.
    narrow = [setup.weight_bytes] * 2 + projected + [size]
    if not is_selective or setup.stage == 3:
        narrow += [size] * 2  # the norms' outputs
    if shape.residual_dropout:
        narrow += [_mask_bytes(setup)] * 2
    wide = [size] * (2 * shape.wide_matrices - is_selective)
    if shape.spelled_out_gelu and not setup.is_fused:
        wide += [size] + [_upcast_bytes(setup)] * 2
    if setup.lora_drops:  # each adapter keeps a copy of its input, and a mask
        dropped = [size, size if setup.on_cpu else 1]
        narrow, wide = narrow + 3 * dropped, wide + dropped
    kinds = (
        (narrow, shape.width),
        (wide, shape.inner),
        (_score_bytes(setup), shape.heads * setup.length),
    )
    return [each * elements for sizes, elements in kinds for each in sizes]


def moved_bytes(setup: Setup) -> float:
    """What a block's small kernels read and write for one token, forward and backward."""
    shape, size = setup.shape, setup.compute_bytes
    is_selective = setup.checkpointing == "selective" and setup.has_fast_path
    # Passes over a tensor: norms, sums, joins and dropout; then the activation and its bias.
    narrow = 38 + 10 * shape.residual_dropout + 4 * is_selective
    wide = size * (6 + 2 * is_selective + 8 * (shape.wide_matrices - 1))
    if shape.spelled_out_gelu and not setup.is_fused:
        wide = 55 * _upcast_bytes(setup)
    scores = 6 * sum(_score_bytes(setup)) * shape.heads * setup.length
    return narrow * setup.weight_bytes * shape.width + wide * shape.inner + scores


def head_bytes(share: Share, tokens: int, *, learning: bool) -> float:
    """The logits and their like, at their most."""
    setup = share.setup
    size, vocabulary = setup.compute_bytes, setup.shape.vocabulary
    if not share.has_head:
        return 0
    if not setup.chunks_loss:
        scored = tokens * (setup.masked_share if setup.head == Head.MASKED else 1)
        # Log-probabilities and two gradients; or the logits, in fp32 too, and log-probabilities.
        return scored * vocabulary * (12 if learning else 8 + 2 * (size == 2))
    most = (_CPU_CHUNK_LOGITS if setup.on_cpu else _GPU_CHUNK_LOGITS) // vocabulary
    chunk = min(tokens, most, _MAX_CHUNK_TOKENS) * vocabulary
    if size == 4:
        return 4 * chunk
    # Evaluation on a card, and a card without Triton, take an fp32 copy.
    is_in_place = setup.on_cpu or (learning and setup.cluster.card.has_triton)
    centred_head = 2 * math.prod(setup.shape.embedding)
    return centred_head + chunk * (2 if is_in_place else 6)


def evaluation_bytes(share: Share) -> float:
    setup, shape = share.setup, share.setup.shape
    tokens = (setup.own_eval_batch or setup.micro_batch) * setup.length
    wide = shape.inner * (2 if setup.is_fused or not shape.spelled_out_gelu else 4)
    scores = 2 * 4 * shape.heads * setup.length * _is_eager(setup)
    block = (6 * shape.width + wide) * setup.compute_bytes + scores
    return max(tokens * block, head_bytes(share, tokens, learning=False))


def _mask_bytes(setup: Setup) -> int:
    """Our CPU dropout keeps a seed. PyTorch's keeps floats on the CPU, and booleans on a GPU."""
    if not setup.on_cpu:
        return 1
    return 0 if setup.is_fused else setup.compute_bytes


def _upcast_bytes(setup: Setup) -> int:
    """CUDA's autocast runs powers and softmax in fp32."""
    return 4 if setup.autocasts and not setup.on_cpu else setup.compute_bytes


def _is_eager(setup: Setup) -> bool:
    """Transformers has no other attention for GPT-Neo and Megatron-BERT."""
    stock = {"gpt_neo": setup.is_stock, "megatron-bert": not setup.fused_kernels}
    return setup.attention == "eager" or stock.get(setup.shape.kind, False)


def _is_unfused_sdpa(setup: Setup) -> bool:
    """On the CPU, sdpa's own fused kernel has no dropout."""
    is_sdpa = not _is_eager(setup) and (setup.is_stock or setup.attention == "sdpa")
    return is_sdpa and setup.on_cpu and setup.shape.attention_dropout


def _score_bytes(setup: Setup) -> list[int]:
    """The tensors kept for each pair of a query and a key. Flash kernels keep none."""
    if _is_unfused_sdpa(setup):
        return [4] * 3  # the softmax, the mask and their product
    if not _is_eager(setup):
        return []
    size = setup.compute_bytes
    is_fp32 = setup.shape.kind == "gpt_neo" or not setup.is_stock or setup.autocasts
    softmax = 4 if is_fp32 else size
    if setup.shape.attention_dropout:
        return [softmax, size if setup.on_cpu else 1, size]
    return [softmax, size] if size < softmax else [softmax]
