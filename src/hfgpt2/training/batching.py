"""How a global batch is split into ranks, micro-batches and accumulation."""

import logging
from dataclasses import dataclass

from hfgpt2.errors import UserError
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    micro_batch: int
    accumulation: int
    world_size: int

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.world_size

    def keeping(self, global_batch: int) -> "Split":
        """The nearest split of another global batch, never with a larger micro-batch."""
        if global_batch == self.global_batch:
            return self
        per_rank, left_over = divmod(global_batch, self.world_size)
        if left_over:
            fitting = [n for n in range(1, global_batch + 1) if global_batch % n == 0]
            raise UserError(
                f"this run's global batch is {counted(global_batch, 'block')}, which "
                f"{self.world_size} ranks cannot share evenly. Go on with "
                f"{', '.join([*map(str, fitting[:-1]), counted(fitting[-1], 'rank')])}."
            )
        micro = max(n for n in range(1, self.micro_batch + 1) if per_rank % n == 0)
        logger.warning(
            "keeping the run's global batch of %d: micro-batch %d x accumulation %d x ranks %d.",
            *(global_batch, micro, per_rank // micro, self.world_size),
        )
        return Split(micro, per_rank // micro, self.world_size)
