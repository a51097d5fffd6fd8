"""A rough time for one step: arithmetic, memory traffic, launching, communication and waiting.

The rates were set against a simulated H100, which runs the real host code and models each kernel.
"""

import math
from dataclasses import dataclass

from hfgpt2.planning import activations
from hfgpt2.planning.setup import Setup, Share
from hfgpt2.planning.shape import count
from hfgpt2.settings.optimizers import MUON

_SHARE_OF_BANDWIDTH = 0.84  # that small kernels reach
_LEFT_BY_COMPILING = 0.8  # of those kernels' traffic
_LEFT_BY_FUSING = 0.3  # of that of rotating, gating and RMS norms
# Bytes moved for each weight by an update: plain, with master weights, and in DeepSpeed's engine.
_PLAIN_UPDATE, _MASTER_UPDATE, _ENGINE_UPDATE = 40, 50, 100
# The host's seconds in Python and PyTorch, forward and backward, on one core of a server.
_STEP_SECONDS, _PASS_SECONDS, _BLOCK_SECONDS, _REPLAY_SECONDS = 8e-3, 3e-3, 1.3e-3, 3e-4
# More for a block: on Transformers' code, with rotary positions, and for each spelled-out norm.
_GENERAL_SECONDS, _ROTARY_SECONDS, _NORM_SECONDS = 5e-4, 1.2e-3, 5e-4
# DeepSpeed's: for a step, for each gradient, and under ZeRO-3 for gathering each weight.
_ENGINE_STEP_SECONDS, _HOOK_SECONDS, _GATHER_SECONDS = 17e-3, 1.5e-4, 8.5e-4
_DISTILLING_BYTES = 80  # moved for each logit by the loss against a teacher
_COLLECTIVE_SECONDS = 1e-4
_PCIE, _HOST_MEMORY, _NVME = 10e9, 40e9, 2e9  # bytes a second


@dataclass(frozen=True)
class Speed:
    step_seconds: float
    tokens_per_second: float
    sent_bytes: float  # by the busiest device, in a step
    communication_seconds: float  # the part that computing does not hide
    idle_share: float  # of a pipeline's devices
    host_seconds: float = 0  # that the busiest rank spends launching a step's work


def estimate_speed(setup: Setup) -> Speed:
    shares = setup.shares()
    launching = list(map(_launching_seconds, shares))
    working = list(map(_pass_seconds, shares))
    if setup.teacher:  # a forward pass is about a third of the whole
        (teacher,) = setup.teacher.shares()
        launching[0] += _block_seconds(setup.teacher) * teacher.layers / 3 * (not setup.replays)
        logits = setup.micro_batch * setup.mean_length * setup.scored_share * setup.shape.vocabulary
        working[0] += _pass_seconds(teacher) / 3 + logits * _DISTILLING_BYTES / _bandwidth(setup)
    # A GPU works while the next kernels are launched.
    together = sum if setup.on_cpu else max
    passes = list(map(together, zip(working, launching, strict=True)))
    # The first micro-batch goes through every stage, and the slowest one paces the rest.
    computing = sum(passes) + (setup.accumulation - 1) * max(passes)
    idle = 1 - setup.accumulation * sum(passes) / len(shares) / computing
    sent, exposed = max(_communication(share, computing) for share in shares)
    # The engine waits for the gradients before it launches its update.
    engine = _ENGINE_STEP_SECONDS * setup.has_engine
    step = computing + exposed + together((max(map(_update_seconds, shares)), engine))
    host = setup.accumulation * max(launching) + engine
    tokens = setup.global_batch * setup.mean_length
    return Speed(step, tokens / step, sent, exposed, max(0, idle), host)


def _launching_seconds(share: Share) -> float:
    """The host's time for one micro-batch, with its part of the step's."""
    setup = share.setup
    hooks = _HOOK_SECONDS * share.trained_count * bool(setup.has_engine and setup.stage)
    if setup.replays:
        return _REPLAY_SECONDS + (_STEP_SECONDS + hooks) / setup.accumulation
    blocks = _block_seconds(setup) * share.layers
    if setup.stage == 3:
        frozen = sum(number for number, _, _ in share.model_tensors()) if share.frozen else 0
        blocks += _GATHER_SECONDS * (share.trained_count + frozen)
    again = 1 + (setup.checkpointing == "full") / 3
    return _PASS_SECONDS + blocks * again + hooks + _STEP_SECONDS / setup.accumulation


def _block_seconds(setup: Setup) -> float:
    seconds = _BLOCK_SECONDS * (2 if setup.is_stock or setup.lora_rank else 1)
    seconds += _GENERAL_SECONDS * (not (setup.is_stock or setup.shape.has_own_blocks))
    if setup.compiles:
        return seconds
    norms = len(activations.spelled_out_norms(setup))
    return seconds + _ROTARY_SECONDS * setup.shape.is_rotary + _NORM_SECONDS * norms


def _pass_seconds(share: Share) -> float:
    """The device's time for one micro-batch, forward and backward."""
    setup, shape, card = share.setup, share.setup.shape, share.setup.cluster.card
    products = 2 if setup.lora_rank else 3  # frozen weights need no gradient
    again = setup.checkpointing == "full"
    attended = setup.mean_length * setup.length / setup.row_length
    attention = 2 * attended * shape.queries * (3.5 + again) / card.attention_share
    block = 2 * count(shape.block_matrices) * (products + again) + attention
    scored = share.has_head * setup.scored_share
    head = math.prod(shape.embedding)
    flops = share.layers * block + scored * 2 * products * head

    usual, unfused = activations.moved_bytes(setup), activations.unfused_bytes(setup)
    if setup.compiles:
        usual, unfused = usual * _LEFT_BY_COMPILING, unfused * _LEFT_BY_FUSING
    moved = (usual + unfused) * share.layers * (1 + again / 3)
    moved += scored * shape.vocabulary * (2 * setup.compute_bytes if setup.chunks_loss else 40)
    tokens = setup.micro_batch * setup.mean_length
    moved *= tokens
    # Gradients are summed, and the head is centred and its gradient scaled and cast.
    moved += setup.weight_bytes * 3 * share.trained + 24 * head * share.has_head
    moved += 12 * share.block_weights * (setup.autocasts and not setup.lora_rank)  # and their casts

    peak = 1e12 * (card.fp32_tflops if setup.precision == "fp32" else card.half_tflops)
    seconds = tokens * flops / (card.sustained_share * peak) + moved / _bandwidth(setup)
    own = setup.weight_bytes * (share.trained + share.frozen) / setup.replicas
    if offload := setup.offload("param"):
        seconds += 2 * own / _offload_rate(setup, offload["device"])
    if setup.offload("optimizer") and setup.stage > 1:
        seconds += 2 * setup.weight_bytes * share.trained / setup.replicas / _PCIE
    return seconds


def _bandwidth(setup: Setup) -> float:
    return _SHARE_OF_BANDWIDTH * 1e9 * setup.cluster.card.memory_gb_per_second


def _offload_rate(setup: Setup, device: str) -> float:
    return _NVME / setup.cluster.per_node if device == "nvme" else _PCIE


def _update_seconds(share: Share) -> float:
    setup = share.setup
    own = share.trained / (setup.replicas if setup.stage else 1)
    with_masters = _MASTER_UPDATE if setup.skips_engine else _ENGINE_UPDATE
    moved = own * (with_masters if setup.stage else _PLAIN_UPDATE)
    orthogonalizing = _muon_seconds(share) if setup.optim == MUON else 0
    if not (offload := setup.offload("optimizer")):
        return moved / _bandwidth(setup) + orthogonalizing
    rate = _bandwidth(setup) if setup.on_cpu else _HOST_MEMORY / setup.cluster.per_node
    travelling = own * (28 if offload["device"] == "nvme" else 6)
    return moved / rate + travelling / _offload_rate(setup, offload["device"]) + orthogonalizing


def _muon_seconds(share: Share) -> float:
    """Five rounds of three products for each matrix, which the replicas share out."""
    setup, card = share.setup, share.setup.cluster.card
    sides = map(sorted, setup.shape.block_matrices)
    flops = 5 * share.layers * sum(4 * short**2 * long + 2 * short**3 for short, long in sides)
    peak = 1e12 * (card.fp32_tflops if setup.precision == "fp32" else card.half_tflops)
    return flops / setup.replicas / (card.sustained_share * peak)


def _communication(share: Share, computing: float) -> tuple[float, float]:
    """The bytes that one device sends in a step, and the seconds that they add."""
    setup, cluster = share.setup, share.setup.cluster
    replicas, passes = setup.replicas, setup.accumulation
    # In a ring, a gather or a scatter sends this much of the whole, and an all-reduce twice that.
    ring = (replicas - 1) / replicas * setup.weight_bytes
    reductions = passes if setup.stage > 1 and not setup.replays else 1
    if setup.stage == 3:
        reduced = ring * passes * (3 * share.trained + 2 * share.frozen)
    else:
        reduced = ring * share.trained * (2 * reductions + (setup.stage > 0))
    link = 1e9 * cluster.card.link_gb_per_second
    network = min(link, cluster.network_gbps * 1e9 / 8)
    # The replicas of one stage are neighbouring ranks.
    seconds = reduced / (link if cluster.per_node % replicas == 0 else network)
    if setup.stage and replicas > 1:
        buckets = math.ceil(share.trained / setup.zero_size("reduce_bucket_size"))
        seconds += _COLLECTIVE_SECONDS * reductions * buckets
    if setup.overlaps:
        seconds -= min(seconds, computing * reductions / passes) / 2
    if not setup.stage_layers:
        return reduced, seconds

    borders = 2 - share.is_first - share.is_last
    passed = borders * passes * setup.tokens * setup.shape.width * setup.compute_bytes
    if setup.shape.tied and (share.is_first or share.is_last):
        passed += setup.weight_bytes * math.prod(setup.shape.embedding)
    rate = link if cluster.nodes == 1 else network / min(replicas, cluster.per_node)
    return reduced + passed, seconds + passed / rate
