"""A JSON's zero_optimization block, as typed values with DeepSpeed's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Offload:
    device: Literal["cpu", "nvme"]
    buffer_count: int
    max_in_cpu: int


@dataclass(frozen=True)
class Sharding:
    """Sizes are in elements. A bucket of None is "auto", which Trainer makes the width squared."""

    stage: int
    offload_optimizer: Offload | None
    offload_param: Offload | None
    overlap_comm: bool
    reduce_bucket_size: int | None
    prefetch_bucket_size: int | None
    sub_group_size: int
    max_live_parameters: int
    max_reuse_distance: int

    @classmethod
    def of(cls, block: Mapping[str, Any]) -> Self:
        given = {key.removeprefix("stage3_"): value for key, value in block.items()}

        def bucket(key: str, default: float) -> int | None:
            return None if given.get(key) == "auto" else _size(given, key, default)

        return cls(
            stage=block["stage"],
            offload_optimizer=_offload(block.get("offload_optimizer") or {}, buffers=4),
            offload_param=_offload(block.get("offload_param") or {}, buffers=8),
            overlap_comm=bool(block.get("overlap_comm", block["stage"] == 3)),
            reduce_bucket_size=bucket("reduce_bucket_size", 5e8),
            prefetch_bucket_size=bucket("prefetch_bucket_size", 5e7),
            sub_group_size=_size(given, "sub_group_size", 1e9),
            max_live_parameters=_size(given, "max_live_parameters", 1e9),
            max_reuse_distance=_size(given, "max_reuse_distance", 1e9),
        )


def _offload(block: Mapping[str, Any], buffers: int) -> Offload | None:
    if block.get("device") not in ("cpu", "nvme"):
        return None
    return Offload(
        block["device"], _size(block, "buffer_count", buffers), _size(block, "max_in_cpu", 1e9)
    )


def _size(block: Mapping[str, Any], key: str, default: float) -> int:
    value = block.get(key, "auto")
    return int(default if value == "auto" else float(value))
