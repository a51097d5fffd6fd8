"""Where the documents of a micro-batch begin and end."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

# The rows of an attention bias must start at multiples of this many elements.
_BIAS_ALIGNMENT = 16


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

    def for_card(self, length: int) -> "Borders":
        return Borders(self.borders if self.packed else None, length)

    @cached_property
    def borders(self) -> Tensor:
        """The cumulative lengths that variable-length GPU kernels take."""
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)

    @property
    def longest(self) -> int:
        return max(self.lengths)


@dataclass(frozen=True)
class Borders:
    """The same for a GPU. Only the card knows the lengths, so the host neither waits for them nor
    fixes them in compiled code or a CUDA graph."""

    borders: Tensor | None  # None for whole rows. The last may repeat, as documents of no tokens.
    longest: int  # the length of a row
    _biases: dict[int | None, Tensor] = field(default_factory=dict, compare=False)

    def for_card(self, length: int) -> "Borders":
        return self

    @property
    def packed(self) -> bool:
        return self.borders is not None

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """Of packed documents. This waits for the card."""
        assert self.borders is not None
        return tuple(filter(None, self.borders.diff().tolist()))

    def bias(self, like: Tensor, window: int | None) -> Tensor:
        """[rows or 1, 1, queries, keys], -inf where the key is out of sight. Layers share it."""
        if window not in self._biases:
            length, device = self.longest, like.device
            hidden = out_of_sight(range(length), range(length), window, device)[None]
            if self.borders is not None:
                tokens = torch.arange(len(like) * length, dtype=torch.int32, device=device)
                owner = torch.searchsorted(self.borders, tokens, right=True).view(-1, length)
                hidden = hidden | (owner[:, :, None] != owner[:, None, :])
            padded = like.new_zeros(len(hidden), 1, length, length + -length % _BIAS_ALIGNMENT)
            self._biases[window] = padded[..., :length].masked_fill_(hidden[:, None], -math.inf)
        return self._biases[window]


Layout = Documents | Borders


def out_of_sight(queries: range, keys: range, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys], true where the key is in the future or has left the window."""
    query = torch.arange(queries.start, queries.stop, device=device)
    age = query[:, None] - torch.arange(keys.start, keys.stop, device=device)
    return age < 0 if window is None else (age < 0) | (age >= window)
