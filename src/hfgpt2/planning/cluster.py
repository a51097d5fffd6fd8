"""The machines of a plan: this one, or those that --hardware describes."""

import dataclasses
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from hfgpt2.errors import UserError
from hfgpt2.planning.cards import CARDS, CORE, GIB, Card, find_card, plain_name
from hfgpt2.settings import hardware
from hfgpt2.settings.sources.suggestions import suggestion

_CARDS_PER_NODE = 8
_MOST_DEVICES = 2**16
# CUDA's context and libraries, and NCCL's buffers, are on the card but in no tensor.
_CONTEXT_BYTES, _NCCL_BYTES = 0.6 * GIB, 0.5 * GIB
# For the allocator's fragments and for the estimate's own error.
_HEADROOM = 0.1
_COUNTS = re.compile(r"(?:(\d{1,9}) *x *)?(?:(\d{1,9}) *x *)?(.*)", re.IGNORECASE | re.DOTALL)
# With its unit anywhere after the name, or without it at the end.
_SIZE = re.compile(r"[-_ :](\d{1,4}(?:\.\d+)?) *G(?:i?B)?\b|[-_:](\d{1,3})$", re.IGNORECASE)


@dataclass(frozen=True)
class Cluster:
    card: Card
    per_node: int
    nodes: int
    card_bytes: float | None  # None on the CPU
    host_bytes: float | None  # of one node; None where it is not known
    network_gbps: float = 100

    def __str__(self) -> str:
        size = f" ({self.card_bytes / GIB:.1f} GiB)" if self.card_bytes else ""
        nodes = f"{self.nodes} nodes of " if self.nodes > 1 else ""
        return f"{nodes}{self.per_node} x {self.card.name}{size}"

    @property
    def devices(self) -> int:
        return self.per_node * self.nodes

    @property
    def machine(self) -> hardware.Machine:
        if self.card.is_cpu:
            return hardware.Machine(
                "cpu", self.devices, hardware.has_bf16("cpu"), hardware.has_fp16("cpu")
            )
        return hardware.Machine("cuda", self.devices, self.card.has_bf16, has_fp16=True)

    @property
    def host_room(self) -> float | None:
        """What the ranks of one node may take of its memory."""
        return self.host_bytes and self.host_bytes * (1 - _HEADROOM)

    @property
    def device_room(self) -> float | None:
        """What one rank's peak may be."""
        if self.card_bytes is None:
            return self.host_room and self.host_room / self.per_node
        taken = _CONTEXT_BYTES + (_NCCL_BYTES if self.devices > 1 else 0)
        return max(1, (self.card_bytes - taken) * (1 - _HEADROOM))

    def with_devices(self, devices: int) -> "Cluster":
        """More of the same cards."""
        per_node = self.per_node if self.nodes > 1 else max(self.per_node, _CARDS_PER_NODE)
        nodes = next(n for n in range(-(-devices // per_node), devices + 1) if devices % n == 0)
        return dataclasses.replace(self, per_node=devices // nodes, nodes=nodes)


def named_cluster(text: str) -> Cluster:
    """[NODESx][CARDSx]NAME[-SIZE]"""
    found = _COUNTS.fullmatch(text.replace("\N{MULTIPLICATION SIGN}", "x").strip())
    assert found is not None
    name, sized = _SIZE.sub("", found[3]), _SIZE.search(found[3])
    if not (card := find_card(name)):
        names = [card.name for card in (*CARDS, CORE)]
        hint = suggestion(plain_name(name), names)
        raise UserError(
            f"--hardware {text!r}: no such card is known.{hint} Write it like 8xV100-16GB, or "
            f"2x8xA100-80GB for two nodes. The cards are {', '.join(names)}; for another, name the "
            "nearest with your card's size."
        )
    counts = [int(count) for count in found.group(1, 2) if count]
    nodes, per_node = [1, 1, *counts][-2:]
    size = float(sized[1] or sized[2]) if sized else next(iter(card.sizes_gb), None)
    if not 0 < nodes * per_node <= _MOST_DEVICES or size == 0:
        raise UserError(
            f"--hardware {text!r}: give from 1 to {_MOST_DEVICES:,} devices, and a size above 0."
        )
    size_bytes = size and size * GIB * card.usable_share
    if card.is_cpu:
        return Cluster(_cores(per_node), per_node, nodes, None, size_bytes)
    cluster = Cluster(card, per_node, nodes, size_bytes, None)
    if len(counts) == 1:
        return dataclasses.replace(cluster, per_node=1).with_devices(per_node)
    return cluster


def this_cluster(device_type: str, per_node: int, world_size: int) -> Cluster:
    """By the whole memory, not by what is free now: every rank, and a restart, must see the same.
    Other nodes are taken to be like this one."""
    nodes = max(1, world_size // per_node)
    if device_type == "cpu":
        return Cluster(_cores(per_node), per_node, nodes, None, host_memory_bytes())
    cards = map(torch.cuda.get_device_properties, range(min(per_node, torch.cuda.device_count())))
    least = min(cards, key=lambda card: card.total_memory)
    # Only the time estimate rests on the stand-in.
    like = find_card(least.name) or find_card("RTX3090" if least.major >= 8 else "RTX2080")
    assert like is not None
    card = dataclasses.replace(like, name=least.name, capability=least.major)
    return Cluster(card, per_node, nodes, least.total_memory, host_memory_bytes())


def _cores(ranks: int) -> Card:
    """One rank's share of this machine's."""
    cores = max(1, (psutil.cpu_count(logical=False) or os.cpu_count() or 1) / ranks)
    half = CORE.half_tflops if hardware.has_bf16("cpu") else CORE.fp32_tflops / 2
    return dataclasses.replace(
        CORE,
        fp32_tflops=CORE.fp32_tflops * cores,
        half_tflops=half * cores,
        memory_gb_per_second=CORE.memory_gb_per_second * cores,
    )


def host_memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the least that a container or a Slurm job allows this process."""
    limits = [psutil.virtual_memory().total]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(
                    int((root / "sys/fs/cgroup" / controllers / group / name).read_text())
                )
    # Like nodes differ by a few pages.
    return min(limits) // 2**26 * 2**26
