"""A rough time for one step: arithmetic, memory traffic, communication and waiting."""

import dataclasses
import math
from dataclasses import dataclass

from hfgpt2.models.heads import Head
from hfgpt2.planning import activations
from hfgpt2.planning.setup import Setup, Share
from hfgpt2.planning.shape import count

_SHARE_OF_PEAK = 0.7  # that large matrix products reach
_PASSES_OVER_ACTIVATIONS = 6
_OPTIMIZER_BYTES_PER_WEIGHT = 40
# Launching one block's kernels, forward and backward; ZeRO-3's hooks cost as much again.
_BLOCK_SECONDS = 1e-3
_COLLECTIVE_SECONDS = 1e-4
_PCIE, _HOST_MEMORY, _NVME = 10e9, 40e9, 2e9  # bytes a second


@dataclass(frozen=True)
class Speed:
    step_seconds: float
    tokens_per_second: float
    sent_bytes: float  # by the busiest device, in a step
    communication_seconds: float  # the part that computing does not hide
    idle_share: float  # of a pipeline's devices


def estimate_speed(setup: Setup) -> Speed:
    shares = setup.shares()
    passes = [_pass_seconds(share) for share in shares]
    # The first micro-batch goes through every stage, and the slowest one paces the rest.
    computing = sum(passes) + (setup.accumulation - 1) * max(passes)
    idle = 1 - setup.accumulation * sum(passes) / len(shares) / computing
    sent, exposed = max(_communication(share, computing) for share in shares)
    step = computing + exposed + max(map(_update_seconds, shares))
    return Speed(step, setup.global_batch * setup.length / step, sent, exposed, max(0, idle))


def _pass_seconds(share: Share) -> float:
    """One micro-batch, forward and backward."""
    setup, shape, card = share.setup, share.setup.shape, share.setup.cluster.card
    is_selective = setup.checkpointing == "selective" and setup.has_fast_path
    products = 2 if setup.lora_rank else 3  # frozen weights need no gradient
    again = setup.checkpointing == "full"
    weights = count(shape.block_matrices)
    block = 2 * weights * (products + again) + 2 * setup.length * shape.width * (3.5 + again)
    scored = share.has_head * (setup.masked_share if setup.head == Head.MASKED else 1)
    flops = share.layers * block + scored * 2 * products * math.prod(shape.embedding)

    made = activations.block_bytes(dataclasses.replace(setup, checkpointing="off"))
    made *= share.layers * (1 + again / 3 + is_selective / 8)
    made += scored * shape.vocabulary * (1 if setup.chunks_loss else 6)
    moved = _PASSES_OVER_ACTIVATIONS * made * setup.tokens
    moved += setup.weight_bytes * (2 * share.frozen + 5 * share.trained)

    peak = 1e12 * (card.fp32_tflops if setup.precision == "fp32" else card.half_tflops)
    launching = share.layers * _BLOCK_SECONDS * (1 + again / 3 + (setup.stage == 3))
    working = setup.tokens * flops / (_SHARE_OF_PEAK * peak) + moved / _bandwidth(setup)
    # A GPU works while the next kernels are launched.
    seconds = working + launching if setup.on_cpu else math.hypot(working, launching)
    own = setup.weight_bytes * (share.trained + share.frozen) / setup.replicas
    if offload := setup.offload("param"):
        seconds += 2 * own / _offload_rate(setup, offload["device"])
    if setup.offload("optimizer") and setup.stage > 1:
        seconds += 2 * setup.weight_bytes * share.trained / setup.replicas / _PCIE
    return seconds


def _bandwidth(setup: Setup) -> float:
    return 1e9 * setup.cluster.card.memory_gb_per_second


def _offload_rate(setup: Setup, device: str) -> float:
    return _NVME / setup.cluster.per_node if device == "nvme" else _PCIE


def _update_seconds(share: Share) -> float:
    setup = share.setup
    own = share.trained / (setup.replicas if setup.stage else 1)
    moved = own * _OPTIMIZER_BYTES_PER_WEIGHT * (1.5 if setup.stage else 1)
    if not (offload := setup.offload("optimizer")):
        return moved / _bandwidth(setup)
    rate = _bandwidth(setup) if setup.on_cpu else _HOST_MEMORY / setup.cluster.per_node
    travelling = own * (28 if offload["device"] == "nvme" else 6)
    return moved / rate + travelling / _offload_rate(setup, offload["device"])


def _communication(share: Share, computing: float) -> tuple[float, float]:
    """The bytes that one device sends in a step, and the seconds that they add."""
    setup, cluster = share.setup, share.setup.cluster
    replicas, passes = setup.replicas, setup.accumulation
    # In a ring, a gather or a scatter sends this much of the whole, and an all-reduce twice that.
    ring = (replicas - 1) / replicas * setup.weight_bytes
    reductions = passes if setup.stage > 1 else 1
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
