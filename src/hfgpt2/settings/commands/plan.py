"""The flags that `plan` has besides those of `train`."""

import re
from dataclasses import dataclass

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class PlanSettings:
    """Plan"""

    hardware: str | None = flag(
        None,
        "the devices to plan for, such as 8xV100-16GB, or 2x8xA100-80GB for two nodes; by default "
        "this machine",
    )
    host_memory: str | None = flag(None, "the main memory of each node, such as 64GB")
    network_gbps: float = flag(
        100.0, "the speed of the network between nodes, in gigabits a second"
    )
    write_json: str | None = flag(None, "write the recommended ZeRO JSON to this new file")

    def __post_init__(self) -> None:
        if self.network_gbps <= 0:
            raise UserError(f"--network_gbps: {self.network_gbps:g} is too low. Give more than 0.")
        _ = self.host_bytes

    @property
    def host_bytes(self) -> float | None:
        """Memory is sold in powers of two, so GB means GiB."""
        if self.host_memory is None:
            return None
        found = re.fullmatch(
            r"(\d{1,9}(?:\.\d+)?) *([mgt])(?:i?b)?", self.host_memory.lower().strip()
        )
        if not (found and float(found[1])):
            raise UserError(
                f"--host_memory: cannot read {self.host_memory!r} as a size. Give one with its "
                "unit, such as 64GB."
            )
        return float(found[1]) * 1024 ** (2 + "mgt".index(found[2]))
