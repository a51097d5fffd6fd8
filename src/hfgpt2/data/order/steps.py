"""Which examples each step and rank gets. A global batch depends on the seed, the step and its own
size alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, NamedTuple

import xxhash

from hfgpt2.data.order.blocks import Block, E, Examples, MicroBatch, collate, count_next_tokens
from hfgpt2.errors import UserError
from hfgpt2.wording import counted


@dataclass(frozen=True)
class BatchPlan:
    seed: int
    micro_batch: int
    accumulation: int
    rank: int
    world_size: int
    shuffle: bool = True
    drop_last: bool = False

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.world_size


@dataclass(frozen=True)
class Step:
    batches: list[MicroBatch]
    targets: int  # on this rank
    position: dict[str, int] | None = None  # where a stream or a mixture goes on after this step


def is_past_first_epoch(position: dict[str, int] | None) -> bool:
    return any(epoch for key, epoch in (position or {}).items() if key.endswith("epoch"))


class TrainData(ABC):
    @abstractmethod
    def steps_per_epoch(self, plan: BatchPlan) -> int | None:
        """None for a stream."""

    @abstractmethod
    def steps(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Step]:
        """This rank's part of each step after the first `start_step`, without end."""

    def largest_batch(self, micro_batch: int, block_size: int) -> tuple[int, int]:
        """No micro-batch has more rows, or longer ones."""
        return micro_batch, block_size


class Draw(NamedTuple, Generic[E]):
    shares: list[list[E]]  # this rank's examples, for each micro-batch
    position: dict[str, int] | None = None


class Pick(NamedTuple, Generic[E]):
    """One example of a source in a mixture. Only the rank that gets it reads it."""

    read: Callable[[], E]
    position: dict[str, int]  # where its source goes on after it


class DrawnData(TrainData, Generic[E]):
    """The order is kept apart from the batches, so that a task can make its own of the same."""

    @abstractmethod
    def draws(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Draw[E]]: ...

    @abstractmethod
    def picks(self, plan: BatchPlan, position: dict[str, int] | None) -> Iterator[Pick[E]]:
        """One example after another, without end. The plan's global batch is 1."""

    @abstractmethod
    def _step(self, draw: Draw[E]) -> Step: ...

    def steps(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Step]:
        # A generator, so that closing it ends a stream's threads.
        return (self._step(draw) for draw in self.draws(plan, start_step, position))


class IndexedData(DrawnData[E]):
    def __init__(self, blocks: Examples[E]) -> None:
        self.blocks = blocks

    def largest_batch(self, micro_batch: int, block_size: int) -> tuple[int, int]:
        return min(micro_batch, len(self.blocks)), min(
            block_size, self.blocks.longest or block_size
        )

    def steps_per_epoch(self, plan: BatchPlan) -> int:
        full, rest = divmod(len(self.blocks), plan.global_batch)
        if plan.drop_last and not full:
            raise too_few_blocks(rest, plan)
        return full + bool(rest and not plan.drop_last)

    def draws(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Draw[E]]:
        per_epoch = self.steps_per_epoch(plan)
        for step in count(start_step):
            epoch, first = step // per_epoch, step % per_epoch * plan.global_batch
            places = range(len(self.blocks))[first : first + plan.global_batch]
            order = permutation(len(self.blocks), plan, epoch)
            yield Draw([[self.blocks[order(at)] for at in share] for share in split(places, plan)])

    def picks(self, plan: BatchPlan, position: dict[str, int] | None) -> Iterator[Pick[E]]:
        first_epoch, first = (position["epoch"], position["seen"]) if position else (0, 0)
        for epoch in count(first_epoch):
            order = permutation(len(self.blocks), plan, epoch)
            for place in range(first if epoch == first_epoch else 0, len(self.blocks)):
                read = partial(shuffled, self.blocks, order, place)
                yield Pick(read, {"epoch": epoch, "seen": place + 1})

    def _step(self, draw: Draw[E]) -> Step:
        batches = list(map(self.blocks.collate, draw.shares))
        return Step(batches, sum(map(self.blocks.count_targets, batches)), draw.position)


def shuffled(blocks: Examples[E], order: Callable[[int], int], place: int) -> E:
    return blocks[order(place)]


def too_few_blocks(blocks: int, plan: BatchPlan) -> UserError:
    return UserError(
        f"--dataloader_drop_last: the data's {counted(blocks, 'block does', 'blocks do')} not fill "
        f"one batch of {plan.global_batch}. Drop that flag, or use a smaller batch."
    )


def permutation(size: int, plan: BatchPlan, *labels: object) -> Callable[[int], int]:
    """A shuffle of range(size) that is computed place by place: a Feistel network, applied until
    the value is in range. It needs no memory, and no library's version can change it."""
    if not plan.shuffle:
        return lambda place: place
    half = max((size.bit_length() + 1) // 2, 3)
    mask = (1 << half) - 1
    keys = [xxhash.xxh64_intdigest(repr((plan.seed, labels, turn)).encode()) for turn in range(6)]

    def order(place: int) -> int:
        while True:
            left, right = place >> half, place & mask
            for key in keys:
                mixed = xxhash.xxh64_intdigest(right.to_bytes(8, "little"), key)
                left, right = right, left ^ (mixed & mask)
            place = left << half | right
            if place < size:
                return place

    return order


def split(global_batch: Sequence[Any], plan: BatchPlan) -> list[Sequence[Any]]:
    """This rank's micro-batches."""
    starts = range(
        plan.rank * plan.micro_batch, plan.global_batch, plan.world_size * plan.micro_batch
    )
    return [global_batch[start : start + plan.micro_batch] for start in starts]


def make_step(
    shares: Sequence[Sequence[Block]], isolated: bool, position: dict[str, int] | None = None
) -> Step:
    batches = [collate(share, isolated) for share in shares]
    return Step(batches, sum(map(count_next_tokens, batches)), position)


@dataclass(frozen=True)
class EvaluationBatches:
    blocks: Examples
    plan: BatchPlan

    def __len__(self) -> int:
        return -(-len(self.blocks) // self.plan.global_batch)

    def __iter__(self) -> Iterator[MicroBatch]:
        return map(self.blocks.batch, self.shares())

    def shares(self) -> Iterator[Sequence[int]]:
        """Which examples are in each of this rank's batches."""
        places = range(len(self.blocks))
        for first in places[:: self.plan.global_batch]:
            yield from split(places[first:], self.plan)


def evaluation_batches(
    blocks: Examples, batch_size: int, rank: int, world_size: int
) -> EvaluationBatches:
    """Each example once over all ranks, and equally many batches on each."""
    return EvaluationBatches(blocks, BatchPlan(0, batch_size, 1, rank, world_size))
