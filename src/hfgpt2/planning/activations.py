"""The tensors of a forward and backward pass, counted as the kernels and Transformers make them."""

import math

from hfgpt2.planning.setup import Setup, Share

# As in kernels/loss.py.
_CPU_CHUNK_LOGITS, _GPU_CHUNK_LOGITS, _MAX_CHUNK_TOKENS = 512 * 50_304, 4096 * 50_304, 4096
_GPU_PIECE_LOGITS = 2**25  # as in kernels/distillation.py


def kept_bytes(share: Share) -> float:
    """What one micro-batch leaves for its backward pass, but for the head's."""
    setup, width = share.setup, share.setup.shape.width
    residual = setup.weight_bytes * width
    block = residual if setup.checkpointing == "full" else block_bytes(setup)
    final_norm = sum(_norm_bytes(setup, setup.weight_bytes)) * width + residual
    ends = final_norm + _mask_bytes(setup) * width * setup.shape.residual_dropout
    return setup.tokens * (share.layers * block + ends)


def working_bytes(setup: Setup) -> float:
    """What the backward pass through one block needs on top of that."""
    shape = setup.shape
    again = block_bytes(setup) if setup.checkpointing == "full" else 0
    # The softmax has a gradient on each side. By then, other scores that were kept are freed.
    kept = _score_bytes(setup)
    scores = max(4, 12 - sum(kept)) if kept else 0
    gradients = max(
        (1 + shape.wide_matrices) * shape.inner * setup.compute_bytes
        + shape.width * setup.weight_bytes,
        shape.heads * setup.length * scores,
    )
    return setup.tokens * (again + gradients)


def block_bytes(setup: Setup) -> float:
    """What one block keeps for one token, short of full checkpointing."""
    return sum(block_tensors(setup))


def block_tensors(setup: Setup) -> list[int]:
    """A token's bytes in each tensor that a block keeps. The first is the block's input."""
    shape, size = setup.shape, setup.compute_bytes
    narrow = _norm_bytes(setup, setup.weight_bytes) * 2
    if shape.parallel_residual:
        narrow.pop()
    if setup.remakes_activations and narrow[0] != setup.weight_bytes:
        narrow = [setup.weight_bytes] * 2 + narrow  # their outputs are made again from these
    narrow += _norm_bytes(setup, size) * 2 * shape.block.norms_outputs
    readers = len(shape.attention_matrices) - 1 + shape.wide_matrices  # of the two norms' outputs
    if not setup.is_selective or setup.stage == 3:
        # Autocast makes each layer a copy, unless our own blocks have cast it for them all.
        is_copied = setup.autocasts and (setup.is_stock or not shape.has_own_blocks)
        narrow += [size] * (readers if is_copied else 2)
    if shape.residual_dropout:
        narrow += [_mask_bytes(setup)] * 2
    wide = [size] * (shape.wide_matrices + (not setup.remakes_activations))
    if shape.wide_matrices > 1 and not (setup.fuses_layers or setup.is_selective):
        wide += [size]  # the activated gate
    if shape.spelled_out_gelu and not setup.is_fused:
        wide += [size] + [_upcast_bytes(setup)] * 2
    if setup.lora_drops:  # each adapter keeps a copy of its input, and a mask
        dropped = [size, size if setup.on_cpu else 1]
        narrow, wide = narrow + (readers + 1) * dropped, wide + dropped
    head_norms = _norm_bytes(setup, size) * shape.block.norms_heads
    kinds = (
        (narrow, shape.width),
        (wide, shape.inner),
        (head_norms, shape.queries),
        (head_norms, shape.keys),
        (_score_bytes(setup), shape.heads * setup.length),
    )
    tensors = [each * elements for sizes, elements in kinds for each in sizes]
    return [*tensors, *_projections(setup), size * shape.queries]  # and the attention's output


def _norm_bytes(setup: Setup, given: int) -> list[int]:
    """What a norm keeps for each element of an input of `given` bytes."""
    norm = setup.shape.block.norm
    if norm == "layer" or setup.fuses_layers:
        return [given]
    # Transformers keeps the input in fp32 and, for the gain's gradient, the normed input.
    return [4] if setup.lora_rank else [4, given if norm == "rms" else 4]


def _projections(setup: Setup) -> list[int]:
    """A token's bytes in the queries, keys and values that attention keeps."""
    shape, size = setup.shape, setup.compute_bytes
    queries = shape.queries
    keys = queries if _repeats_keys(setup) else shape.keys
    if _is_unfused_sdpa(setup):
        return [4 * queries] * 3  # it works on fp32 copies
    if is_eager(setup):
        is_fp32 = shape.kind == "gpt_neo" or not setup.has_stock_attention
        if is_fp32 or shape.kind != "gpt2":
            return [(4 if is_fp32 else size) * queries] * 2 + [size * queries]
    if not shape.is_joint:
        return [size * queries, size * keys, size * keys]
    # The values are a view of the joint layer's output, which so stays whole.
    whole = size * (queries + 2 * shape.keys)
    if not shape.is_rotary:
        return [whole]
    # Rotating puts the heads first. PyTorch's kernels follow that in their output, which is copied.
    is_copied = _is_sdpa(setup) or not setup.on_cpu
    return [whole, size * queries, size * keys] + [size * queries] * is_copied


def moved_bytes(setup: Setup) -> float:
    """What a block's small kernels read and write for one token, forward and backward."""
    shape, size = setup.shape, setup.compute_bytes
    # Passes over a tensor: norms, sums, joins and dropout; then the activation and its bias.
    narrow = 38 + 10 * shape.residual_dropout + 4 * setup.is_selective
    wide = size * (6 + 2 * setup.remakes_activations)
    if shape.spelled_out_gelu and not setup.is_fused:
        wide = 55 * _upcast_bytes(setup)
    scores = 6 * sum(_score_bytes(setup)) * shape.heads * setup.length
    return narrow * setup.weight_bytes * shape.width + wide * shape.inner + scores


def unfused_bytes(setup: Setup) -> float:
    """The same, for the small kernels that GPT-2's block does not have."""
    shape, size, residual = setup.shape, setup.compute_bytes, setup.weight_bytes
    rotated = 30 * residual * (shape.queries + shape.keys) * shape.is_rotary
    gated = (10 + 3 * setup.remakes_activations) * size * shape.inner * (shape.wide_matrices - 1)
    # Each further reader of a norm's output adds a gradient to it, and under autocast a copy.
    readers = len(shape.attention_matrices) + shape.wide_matrices - 3
    shared = readers * (3 * residual + 12 * setup.autocasts) * shape.width
    repeated = 4 * size * (shape.queries + shape.keys) * _repeats_keys(setup)
    head_norms = 8 * size * (shape.queries + shape.keys) * shape.block.norms_heads
    return rotated + gated + shared + repeated + head_norms + 120 * sum(spelled_out_norms(setup))


def spelled_out_norms(setup: Setup) -> list[int]:
    """The widths of a block's RMS norms that take a dozen kernels in fp32, instead of one."""
    shape, block = setup.shape, setup.shape.block
    of_heads = [shape.queries, shape.keys] * block.norms_heads
    if block.norm == "layer":
        return []
    if block.norm == "rms" and setup.fuses_layers and not setup.on_cpu:
        return of_heads * setup.autocasts  # PyTorch's one kernel takes no mixed types
    return [shape.width] * (2 + 2 * block.norms_outputs) + of_heads


def head_bytes(share: Share, tokens: int, *, learning: bool) -> float:
    """The logits and their like, at their most, for a batch of so many tokens."""
    setup = share.setup
    scored = setup.most_scored(setup.micro_batch) * tokens / setup.tokens
    size, vocabulary = setup.compute_bytes, setup.shape.vocabulary
    if not share.has_head:
        return 0
    if not setup.chunks_loss:
        # Log-probabilities and two gradients; or the logits, in fp32 too, and log-probabilities.
        return scored * vocabulary * (12 if learning else 8 + 2 * (size == 2))
    most = (_CPU_CHUNK_LOGITS if setup.on_cpu else _GPU_CHUNK_LOGITS) // vocabulary
    chunk = min(scored, most, _MAX_CHUNK_TOKENS) * vocabulary
    if size == 4:
        return 4 * chunk
    # Evaluation on a card, and a card without Triton, take an fp32 copy.
    is_in_place = setup.on_cpu or (learning and setup.cluster.card.has_triton)
    centred_head = 2 * math.prod(setup.shape.embedding)
    return centred_head + chunk * (2 if is_in_place else 6)


def teaching_bytes(setup: Setup) -> float:
    """What a teacher adds to the student's head, at its most."""
    if not (teacher := setup.teacher):
        return 0
    scored, vocabulary = setup.most_scored(setup.micro_batch), setup.shape.vocabulary
    if not setup.chunks_loss:  # its logits, and four fp32 tensors for the divergence
        return scored * vocabulary * (setup.compute_bytes + 16)
    (whole,) = teacher.shares()
    hidden = 2 * setup.tokens * teacher.shape.width * setup.compute_bytes
    pieces = 0 if setup.on_cpu else 4 * 4 * min(scored * vocabulary, _GPU_PIECE_LOGITS)
    return hidden + head_bytes(whole, setup.tokens, learning=True) + pieces


def evaluation_bytes(share: Share) -> float:
    setup, shape = share.setup, share.setup.shape
    tokens = setup.most_tokens(setup.own_eval_batch or setup.micro_batch)
    is_spelled_out = shape.spelled_out_gelu and not setup.is_fused
    wide = shape.inner * (4 if is_spelled_out else 1 + shape.wide_matrices)
    is_quadratic = is_eager(setup) or (_is_unfused_sdpa(setup) and not setup.on_cpu)
    scores = 2 * 4 * shape.heads * setup.length * is_quadratic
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


def is_eager(setup: Setup) -> bool:
    """Transformers has no other attention for GPT-Neo and Megatron-BERT."""
    stock = {"gpt_neo": setup.is_stock, "megatron-bert": not setup.fused_kernels}
    return setup.attention == "eager" or stock.get(setup.shape.kind, False)


def _has_flash(setup: Setup) -> bool:
    return setup.cluster.card.has_flash_attention and setup.compute_bytes == 2


def _is_sdpa(setup: Setup) -> bool:
    is_asked = setup.is_stock or setup.attention == "sdpa"
    return not is_eager(setup) and (is_asked or not (setup.on_cpu or _has_flash(setup)))


def _repeats_keys(setup: Setup) -> bool:
    """Our sdpa has a copy of shared keys for each head. One head of keys needs only a view."""
    shape = setup.shape
    return _is_sdpa(setup) and not setup.is_stock and shape.keys * shape.heads > shape.queries


def _is_unfused_sdpa(setup: Setup) -> bool:
    """On the CPU, sdpa's own fused kernel has no dropout. On a card, up to PyTorch 2.13, only its
    flash kernel takes the shared keys that Transformers gives it."""
    shape = setup.shape
    if setup.on_cpu:
        return _is_sdpa(setup) and shape.attention_dropout
    shares_keys = setup.is_stock and shape.keys < shape.queries
    return _is_sdpa(setup) and shares_keys and not _has_flash(setup)


def _score_bytes(setup: Setup) -> list[int]:
    """The tensors kept for each pair of a query and a key. Flash kernels keep none."""
    if _is_unfused_sdpa(setup):
        # The softmax, and dropout's mask and product.
        return [4, 4 if setup.on_cpu else 1, 4] if setup.shape.attention_dropout else [4]
    if not is_eager(setup):
        return []
    size = setup.compute_bytes
    is_narrow = setup.is_stock and (setup.shape.kind == "gpt2" or not setup.shape.family)
    is_fp32 = not is_narrow or setup.autocasts
    softmax = 4 if is_fp32 else size
    if setup.shape.attention_dropout:
        return [softmax, size if setup.on_cpu else 1, size]
    return [softmax, size] if size < softmax else [softmax]
