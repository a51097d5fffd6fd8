"""The fastest settings that fit, and what else would help. The global batch never changes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from hfgpt2.planning.cards import GIB
from hfgpt2.planning.memory import Memory, estimate_memory, has_room_for_graph
from hfgpt2.planning.setup import Setup
from hfgpt2.planning.speed import Speed, estimate_speed
from hfgpt2.settings.optimizers import MUON, needs_whole_tensors
from hfgpt2.settings.shipped import shipped

# Simplest first. NVMe needs a folder from the user, so it is only ever suggested.
SHARDINGS = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
_LARGE_BUCKET = 50_000_000
_LARGEST_MICRO_BATCH = 1024
# The estimates cannot tell settings apart that are closer than this.
_AS_FAST, _AS_LEAN = 1.05, 1.03
_WORTH_A_TIP = 1.15
_LEAST_HOST_SHARE, _TRIAL_NOISE = 0.1, 1.02  # as in training/engine/replay_trial.py
_SHORTEST_BLOCK, _MOST_CARDS, _MOST_STAGES, _LORA_RANK = 128, 1024, 16, 16


@dataclass(frozen=True)
class Plan:
    setup: Setup
    memory: Memory
    speed: Speed
    replays: bool = False  # micro-batches, as a CUDA graph

    @property
    def fullness(self) -> float:
        """The greatest share that it takes of what the device and the host allow."""
        cluster = self.setup.cluster
        return max(
            self.memory.peak_bytes / (cluster.device_room or math.inf),
            self.memory.host_bytes / (cluster.host_room or math.inf),
        )

    @property
    def fits(self) -> bool:
        return self.fullness <= 1


def plan_of(setup: Setup) -> Plan:
    """With a CUDA graph where the run's trial of one should succeed."""
    plain = replace(setup, cuda_graphs=False)
    speed = estimate_speed(plain)
    if setup.replays and has_room_for_graph(setup):
        replayed = estimate_speed(setup)
        keeps_waiting = speed.host_seconds >= _LEAST_HOST_SHARE * speed.step_seconds
        gains = keeps_waiting and replayed.step_seconds <= speed.step_seconds * _TRIAL_NOISE
        if setup.cuda_graphs or gains:
            return Plan(setup, estimate_memory(setup), replayed, replays=True)
    return Plan(setup, estimate_memory(plain), speed)


@cache
def shipped_json(name: str) -> dict[str, Any]:
    return json.loads(shipped("deepspeed")[name].read_bytes())


def alternatives(setup: Setup) -> list[Plan]:
    """Plans with the same global batch and maths: the given one, then the least changed first."""
    return [plan_of(other) for other in (setup, *_variations(setup))]


def fastest(plans: list[Plan]) -> Plan | None:
    """Of those that fit."""
    fitting = [plan for plan in plans if plan.fits]
    best = min((plan.speed.step_seconds for plan in fitting), default=0)
    return next((plan for plan in fitting if plan.speed.step_seconds <= best * _AS_FAST), None)


def leanest(plans: list[Plan]) -> Plan:
    least = min(plan.fullness for plan in plans)
    close = (plan for plan in plans if plan.fullness <= least * _AS_LEAN)
    return min(close, key=lambda plan: plan.speed.step_seconds)


def _variations(setup: Setup) -> Iterator[Setup]:
    blocks = setup.micro_batch * setup.accumulation
    sizes = [n for n in range(1, min(blocks, _LARGEST_MICRO_BATCH) + 1) if blocks % n == 0]
    sizes.sort(key=lambda size: abs(math.log(size / setup.micro_batch)))
    # Selective checkpointing is part of the fast path.
    modes = ["off", "full"] if setup.is_stock else ["off", "selective", "full"]
    modes.sort(key=lambda mode: mode != setup.checkpointing)
    for own_eval_batch in dict.fromkeys([setup.own_eval_batch, None]):
        for sharding in _shardings(setup):
            for mode in modes:
                for size in sizes:
                    yield replace(
                        setup,
                        sharding=sharding,
                        checkpointing=mode,
                        micro_batch=size,
                        accumulation=blocks // size,
                        own_eval_batch=own_eval_batch,
                    )


def _shardings(setup: Setup) -> Iterator[dict[str, Any] | None]:
    yield setup.sharding
    if needs_whole_tensors(setup.optim):
        return
    if setup.stage_layers:  # it runs at stage 1 alone
        blocks = [setup.sharding or {}]
    else:
        blocks = [shipped_json(name)["zero_optimization"] for name in SHARDINGS]
        yield from blocks
    if setup.replicas > 1:
        yield from (block | {"reduce_bucket_size": _LARGE_BUCKET} for block in blocks)


def tips(plan: Plan) -> list[tuple[str, Plan]]:
    """Changes that are the user's to make, and would make a run that fits much faster."""
    found = _first_fitting([[change] for change in _speed_ups(plan.setup)])
    seconds = plan.speed.step_seconds / _WORTH_A_TIP
    found += _fastest_pipeline(plan.setup)
    return [(text, other) for text, other in found if other.speed.step_seconds < seconds]


def remedies(setup: Setup) -> list[tuple[str, Plan]]:
    """Changes that would each make the run fit. If none does alone, they come with the speed-ups,
    which save memory too."""
    speed_ups = _speed_ups(setup)
    found = _fastest_pipeline(setup)
    found += _first_fitting([[change] for change in speed_ups] + _sacrifices(setup))
    if found or not speed_ups:
        return found
    texts = []
    while speed_ups := _speed_ups(setup):
        text, setup = speed_ups[0]
        texts.append(text)
    both = " ".join(texts)
    if plan := fastest(alternatives(setup)):
        return [(both, plan)]
    return [(f"{both}, and {text}", plan) for text, plan in _first_fitting(_sacrifices(setup))]


_Change = tuple[str, Setup]


def _first_fitting(ladders: list[list[_Change]]) -> list[tuple[str, Plan]]:
    """The mildest step of each ladder that is enough."""
    found = []
    for ladder in ladders:
        plans = ((text, fastest(alternatives(other))) for text, other in ladder)
        if first := next(((text, plan) for text, plan in plans if plan), None):
            found.append(first)
    return found


def _fastest_pipeline(setup: Setup) -> list[tuple[str, Plan]]:
    """The best other number of stages, of which one means no pipeline."""
    if not setup.fits_pipeline or needs_whole_tensors(setup.optim):
        return []
    devices, sharding = setup.cluster.devices, shipped_json("pipeline")["zero_optimization"]
    found = []
    for stages in range(1, min(setup.shape.layers, _MOST_STAGES) + 1):
        blocks, left_over = divmod(setup.global_batch * stages, devices)
        if stages != setup.pipeline_stages and not (devices % stages or left_over):
            other = replace(setup, pipeline_stages=stages, micro_batch=1, accumulation=blocks)
            if plan := fastest(alternatives(replace(other, sharding=sharding))):
                # Stages change the number of replicas, so the same global batch takes other flags.
                text = f"--pipeline_stages {stages} {_batch_flags(plan.setup)}"
                found.append((text, plan))
    return sorted(found, key=lambda each: each[1].speed.step_seconds)[:1]


def _speed_ups(setup: Setup) -> list[_Change]:
    changes = []
    is_slowed = not setup.fused_kernels or setup.attention == "eager"
    if is_slowed and setup.has_fast_path:
        optim = "adamw_torch_fused" if setup.optim == "adamw_torch" else setup.optim
        fast = replace(setup, attention="flash", fused_kernels=True, optim=optim)
        changes.append(("--attention flash --fused_kernels true", fast))
    machine = setup.cluster.machine
    half = "bf16" if machine.has_bf16 else "fp16" if machine.has_fp16 else None
    if half and setup.precision == "fp32":
        # Stage 0 has no 16-bit form.
        halved = replace(setup, precision=half, sharding=setup.sharding if setup.stage else None)
        must_leave = setup.sharding and needs_whole_tensors(setup.optim)
        changes.append(
            (_json_flags("none", halved) if must_leave else f"--precision {half}", halved)
        )
    return changes


def _sacrifices(setup: Setup) -> list[list[_Change]]:
    """Ladders of changes that cost something: another result, or more hardware."""
    ladders = [_shorter_blocks(setup), _more_host_memory(setup), _more_cards(setup)]
    if setup.stage_layers:
        return ladders
    if not (setup.lora_rank or setup.from_scratch or setup.optim == MUON):
        lora = replace(setup, lora_rank=_LORA_RANK)
        ladders.insert(0, [(f"--lora_rank {_LORA_RANK}", lora)])
    if setup.optim not in ("adafactor", "sm3"):
        frugal = replace(setup, optim="adafactor", sharding=None)
        no_zero = f" {_json_flags('none', setup)}" if setup.sharding else ""
        ladders.append([(f"--optim adafactor{no_zero}", frugal)])
    if not needs_whole_tensors(setup.optim) and setup.optim != MUON:
        nvme = replace(setup, sharding=shipped_json("zero3_nvme")["zero_optimization"])
        ladders.append([(f"{_json_flags('zero3_nvme', setup)} --nvme_path DIR", nvme)])
    return ladders


def _shorter_blocks(setup: Setup) -> list[_Change]:
    lengths = [setup.length >> halvings for halvings in range(1, setup.length.bit_length())]
    return [
        (f"--block_size {length}", replace(setup, length=length))
        for length in lengths
        if length >= _SHORTEST_BLOCK
    ]


def _more_host_memory(setup: Setup) -> list[_Change]:
    cluster = setup.cluster
    if not (cluster.host_bytes and cluster.host_room):
        return []
    unlimited = alternatives(replace(setup, cluster=replace(cluster, host_bytes=None)))
    if not (needs := [plan.memory.host_bytes for plan in unlimited if plan.fits]):
        return []
    gib = math.ceil(min(needs) * cluster.host_bytes / cluster.host_room / GIB)
    larger = replace(setup, cluster=replace(cluster, host_bytes=gib * GIB))
    return [(f"{gib} GiB of host memory", larger)]


def _more_cards(setup: Setup) -> list[_Change]:
    changes: list[_Change] = []
    devices = 2 * setup.cluster.devices
    while devices <= _MOST_CARDS and not setup.on_cpu:
        cluster = setup.cluster.with_devices(devices)
        replicas = devices // setup.pipeline_stages
        blocks = -(-setup.global_batch // replicas)
        wider = replace(setup, cluster=cluster, micro_batch=1, accumulation=blocks)
        text = f"{cluster} with {_batch_flags(wider)}"
        if wider.global_batch != setup.global_batch:
            text += f", a global batch of {wider.global_batch}"
        changes.append((text, wider))
        devices *= 2
    return changes


def _batch_flags(setup: Setup) -> str:
    return (
        f"--per_device_train_batch_size {setup.micro_batch} "
        f"--gradient_accumulation_steps {setup.accumulation}"
    )


def _json_flags(name: str, setup: Setup) -> str:
    """The JSON that is set aside may have given the precision and the batch."""
    return f"--deepspeed {name} --precision {setup.precision} {_batch_flags(setup)}"
