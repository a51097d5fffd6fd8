"""Several sources, drawn from in fixed proportions.

A source with the share s gives its examples at the times 0.5 / s, 1.5 / s and so on, and a run
takes all of them in the order of their times. So the proportions hold over any stretch of the run,
and depend on neither the ranks nor the seed. Each source shuffles and repeats on its own.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from hfgpt2.data.order.blocks import E, Examples, MicroBatch
from hfgpt2.data.order.steps import BatchPlan, Draw, DrawnData, Pick, Step, TrainData, split

_ONE_BY_ONE = BatchPlan(seed=0, micro_batch=1, accumulation=1, rank=0, world_size=1)


class Mixture(DrawnData[E]):
    """Its position holds each source's own, under keys such as "0.epoch"."""

    def __init__(self, sources: Sequence[DrawnData[E]], shares: Sequence[float]) -> None:
        self._sources, self._shares = sources, shares
        self._drawn_from = [number for number, share in enumerate(shares) if share]

    def steps_per_epoch(self, plan: BatchPlan) -> int | None:
        """An epoch is as long as the sources together."""
        sizes = [size_of(self._sources[number]) for number in self._drawn_from]
        return None if None in sizes else -(-sum(filter(None, sizes)) // plan.global_batch)

    def largest_batch(self, micro_batch: int, block_size: int) -> tuple[int, int]:
        shapes = [source.largest_batch(micro_batch, block_size) for source in self._sources]
        return micro_batch, max(length for _, length in shapes)

    def draws(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Draw[E]]:
        skipped = 0 if position else start_step * plan.global_batch
        picks = islice(self.picks(plan, position), skipped, None)
        while batch := list(islice(picks, plan.global_batch)):
            shares = [[pick.read() for pick in share] for share in split(batch, plan)]
            yield Draw(shares, batch[-1].position)

    def picks(self, plan: BatchPlan, position: dict[str, int] | None) -> Iterator[Pick[E]]:
        position = position or {}
        timed = [self._timed(number, plan, position) for number in self._drawn_from]
        for _, _, pick in heapq.merge(*timed):
            position = position | pick.position
            yield Pick(pick.read, position)

    def _timed(
        self, number: int, plan: BatchPlan, position: dict[str, int]
    ) -> Iterator[tuple[float, int, Pick[E]]]:
        prefix = f"{number}."
        own = {key.removeprefix(prefix): n for key, n in position.items() if key.startswith(prefix)}
        first = own.pop("drawn", 0)
        # With one seed, sources of one length would be shuffled alike.
        alone = replace(_ONE_BY_ONE, seed=plan.seed + (number << 32), shuffle=plan.shuffle)
        for drawn, pick in enumerate(self._sources[number].picks(alone, own or None), first):
            after = {prefix + key: n for key, n in (pick.position | {"drawn": drawn + 1}).items()}
            yield (drawn + 0.5) / self._shares[number], number, Pick(pick.read, after)

    def _step(self, draw: Draw[E]) -> Step:
        return self._sources[0]._step(draw)  # one task's sources all make their batches alike


def size_of(source: TrainData) -> int | None:
    """In examples; None for a stream."""
    return source.steps_per_epoch(_ONE_BY_ONE)


class ValidationPart(NamedTuple):
    name: str
    share: float
    examples: Examples


class ValidationParts(Examples[E]):
    """The validation data of each source, end to end. A run scores the parts one by one."""

    def __init__(self, parts: Sequence[ValidationPart]) -> None:
        self.parts, self.count = parts, sum(len(part.examples) for part in parts)

    def _read(self, index: int) -> E:
        for part in self.parts:
            if index < len(part.examples):
                break
            index -= len(part.examples)
        return part.examples[index]

    def collate(self, examples: Sequence[E]) -> MicroBatch:
        return self.parts[0].examples.collate(examples)
