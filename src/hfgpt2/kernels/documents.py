"""Where the documents of a micro-batch begin and end."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Documents:
    """The stretches of a [rows, length] batch, row after row, that attention may not leave."""

    lengths: tuple[int, ...]
    packed: bool  # whether any row holds more than one
    device: torch.device

    @classmethod
    def of(cls, input_ids: Tensor, position_ids: Tensor | None = None) -> "Documents":
        """As in Transformers, a document starts wherever a position is not the last plus one."""
        rows, length = input_ids.shape
        if position_ids is None:
            return cls((length,) * rows, False, input_ids.device)
        begins = torch.ones(rows, length, dtype=torch.bool)
        begins[:, 1:] = position_ids.cpu().diff() != 1
        starts = begins.flatten().nonzero().flatten()
        lengths = starts.diff(append=torch.tensor([rows * length])).tolist()
        return cls(tuple(lengths), len(lengths) > rows, input_ids.device)

    @cached_property
    def borders(self) -> Tensor:
        """The cumulative lengths that variable-length GPU kernels take."""
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)


def out_of_sight(queries: range, keys: range, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys], true where the key is in the future or has left the window."""
    query = torch.arange(queries.start, queries.stop, device=device)
    age = query[:, None] - torch.arange(keys.start, keys.stop, device=device)
    return age < 0 if window is None else (age < 0) | (age >= window)
