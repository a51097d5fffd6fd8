"""The C decoder, with token ids in and tensors out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hfgpt2.kernels.native.decoding import library
from hfgpt2.kernels.native.decoding.library import Block, Span, Trunk, Work
from hfgpt2.kernels.native.decoding.packing import Format, Packer, round_up

TOKENS_AT_ONCE = 192
_OUTLIERS = 7
_PROBE_TOKENS = 16
_LINE_FLOATS = 16


class BlockWeights(NamedTuple):
    attention_norm: nn.LayerNorm
    mlp_norm: nn.LayerNorm
    linears: list[tuple[Tensor, Tensor | None]]
    """[outputs, inputs] and bias: queries with keys and values, their projection, the MLP's two."""
    window: int
    scale: float


@dataclass
class Cache:
    """One sequence's keys and values. Lower `length` to forget the last tokens."""

    memory: Tensor
    capacity: int
    length: int = 0

    def copy(self, length: int) -> "Cache":
        return replace(self, memory=self.memory.clone(), length=length)


class Reading(NamedTuple):
    """More tokens for a sequence. The states of the last `wanted` are returned."""

    cache: Cache
    ids: list[int]
    wanted: int = 1


class Decoder:
    @torch.no_grad()
    def __init__(
        self,
        *,
        tokens: Tensor,
        positions: Tensor,
        blocks: Iterable[BlockWeights],
        final_norm: nn.LayerNorm,
        head: Tensor,
        heads: int,
        form: Format,
    ) -> None:
        self._code = library.load()
        self._packer = packer = Packer(self._code)
        # In NumPy: even a few of PyTorch's small operations would show in a step's time.
        self._tokens, self._positions = (t.detach().float().numpy() for t in (tokens, positions))
        head = torch.from_numpy(self._tokens) if head is tokens else head.detach()
        self._width = width = tokens.shape[1]
        packed = [
            Block(
                packer.norm(block.attention_norm),
                packer.norm(block.mlp_norm),
                *(packer.linear(weight, bias, form) for weight, bias in block.linears),
                block.window,
                block.scale,
            )
            for block in blocks
        ]
        array = (Block * len(packed))(*packed)
        self._trunk = Trunk(array, packer.norm(final_norm), len(packed), heads, width)

        # One line more, or all rows would compete for the same places in the processor's cache.
        widest = max([3 * width, *(block.up.columns for block in packed)])
        step = round_up(widest, 4 * _LINE_FLOATS) + _LINE_FLOATS
        rows = torch.zeros(5, TOKENS_AT_ONCE, step, dtype=torch.float32)
        buffers = [*rows, rows.new_zeros(TOKENS_AT_ONCE)]
        self._work = Work(*map(packer.hold, buffers), step)
        self._hidden, self._normed = (buffer[:, :width].numpy() for buffer in buffers[:2])
        self._head = packer.head(head, self._outliers(), exact=form is not Format.INT8)

    @property
    def packed_bytes(self) -> int:
        """What a step reads, apart from the caches and the few rows that the head scores again."""
        return self._packer.packed_bytes

    def new_cache(self, capacity: int) -> Cache:
        floats = self._code.cache_floats(self._trunk, capacity)
        return Cache(self._packer.huge(floats, torch.float32), capacity)

    def read(self, readings: Sequence[Reading]) -> Tensor:
        """Add tokens to the caches. Returns the wanted states, after the final norm, in order."""
        states: list[Tensor] = []
        waiting: list[Reading] = []
        room = TOKENS_AT_ONCE
        for cache, ids, wanted in readings:
            if cache.length + len(ids) > cache.capacity:
                raise ValueError(f"{len(ids)} more tokens do not fit a cache of {cache.capacity}")
            while ids:
                now, ids = ids[:room], ids[room:]
                waiting.append(Reading(cache, now, min(max(wanted - len(ids), 0), len(now))))
                if not (room := room - len(now)):
                    states.append(self._run(waiting))
                    waiting, room = [], TOKENS_AT_ONCE
        if waiting:
            states.append(self._run(waiting))
        return states[0] if len(states) == 1 else torch.cat(states)

    def logits(self, states: Tensor, keep: int = 0) -> Tensor:
        """Given `keep`, logits that are not among each row's `keep` best may come back as -inf."""
        vocabulary = self._head.coarse.columns
        keep = keep if 0 < keep < vocabulary else 0
        step, threads = round_up(vocabulary, self._packer.panel), torch.get_num_threads()
        inputs, logits = states.numpy(), np.empty((len(states), step), np.float32)
        for first in range(0, len(inputs), TOKENS_AT_ONCE):
            part, out = inputs[first : first + TOKENS_AT_ONCE], logits[first].ctypes.data
            self._normed[: len(part)] = part
            self._code.run_head(self._head, len(part), keep, out, step, self._work, threads)
        return torch.from_numpy(logits[:, :vocabulary])

    def _run(self, readings: list[Reading]) -> Tensor:
        spans = (Span * len(readings))()
        ids: list[int] = []
        places: list[int] = []
        rows: list[int] = []
        for index, (cache, own, wanted) in enumerate(readings):
            address = cache.memory.data_ptr()
            spans[index] = Span(address, cache.capacity, cache.length, len(ids), len(own))
            ids += own
            places += range(cache.length, cache.length + len(own))
            rows += range(len(ids) - wanted, len(ids))
            cache.length += len(own)
        self._hidden[: len(ids)] = self._tokens[ids] + self._positions[places]
        self._code.run_blocks(self._trunk, spans, len(spans), self._work, torch.get_num_threads())
        return torch.from_numpy(self._normed[rows])

    def _outliers(self) -> Tensor:
        """The head's largest inputs. They are the same few for any tokens."""
        count = min(_PROBE_TOKENS, len(self._positions))
        ids = [len(self._tokens) * index // (2 * count) for index in range(count)]
        states = self.read([Reading(self.new_cache(count), ids, count)])
        return states.norm(dim=0).topk(min(_OUTLIERS, self._width)).indices
