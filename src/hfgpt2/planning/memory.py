"""A run's peak memory, on its fullest device and node, and the size of its checkpoints."""

import dataclasses
import math
from dataclasses import dataclass

from hfgpt2.planning.rank_memory import Parts, RankMemory
from hfgpt2.planning.setup import Setup


@dataclass(frozen=True)
class Memory:
    parts: Parts  # of the fullest device, at its peak
    moment: str
    host_bytes: float  # of the fullest node
    nvme_bytes: float  # of a node
    stage_bytes: tuple[float, ...]  # each pipeline stage's peak

    @property
    def peak_bytes(self) -> int:
        """What train reports: allocated tensors on a GPU, the resident process on the CPU."""
        return round(self.parts.total)


def estimate_memory(setup: Setup) -> Memory:
    ranks = [RankMemory(share) for share in setup.shares()]
    moments = [rank.moments() for rank in ranks]
    peaks = [max(own, key=lambda moment: moment[1].total) for own in moments]
    moment, parts, _ = max(peaks, key=lambda peak: peak[1].total)
    host = max(host.total for own in moments for _, _, host in own)
    per_node = setup.cluster.per_node
    nvme = max(rank.nvme_bytes for rank in ranks)
    return Memory(
        parts, moment, per_node * host, per_node * nvme, tuple(peak[1].total for peak in peaks)
    )


def has_room_for_graph(setup: Setup) -> bool:
    (share,) = setup.shares()
    return RankMemory(share).graph_bytes() <= (setup.cluster.device_room or math.inf)


def checkpoint_bytes(setup: Setup) -> int:
    """Whole fp32 weights and optimizer state, however they were sharded."""
    (whole,) = dataclasses.replace(setup, pipeline_stages=1).shares()
    return 4 * whole.trained + setup.saves_optimizer * whole.state_bytes
