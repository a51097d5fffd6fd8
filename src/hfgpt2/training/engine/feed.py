"""Build each step's batches while the step before it runs."""

import math
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.order.steps import Step
from hfgpt2.kernels.documents import Documents
from hfgpt2.kernels.loss import IGNORED, next_tokens
from hfgpt2.models.fast.forward import BORDERS, LEAST_SKIPPED, TARGETS, target_positions

_STEPS_AHEAD = 2
_LEAST_DOCUMENTS_IN_A_ROW = 4


@dataclass(frozen=True)
class ReadyStep:
    """This rank's part of a step."""

    step: Step  # as the data gave it
    batches: list[MicroBatch]  # as the model takes them
    tokens: int


@dataclass(frozen=True)
class BatchFormat:
    """What the model needs of a micro-batch, beyond what the data gives."""

    shape: tuple[int, int] | None = None  # compiled code and graphs have one for all batches
    with_borders: bool = False  # and with the positions of the targets, where they are few
    pinned: bool = False

    def apply(self, batch: MicroBatch) -> MicroBatch:
        if self.shape and batch["input_ids"].shape != self.shape:
            batch = _padded(batch, *self.shape)
        if self.with_borders and "position_ids" in batch:
            batch = batch | {BORDERS: _borders(batch)}
        if self.with_borders and (scored := _targets(batch, bool(self.shape))) is not None:
            batch = batch | {TARGETS: scored}
        return {name: x.pin_memory() for name, x in batch.items()} if self.pinned else batch


def _padded(batch: MicroBatch, rows: int, length: int) -> MicroBatch:
    """Padding has no targets, and comes after all that could attend to it."""
    own_rows, own_length = batch["input_ids"].shape
    margins = (0, length - own_length, 0, rows - own_rows)
    assert min(margins) == 0, "a negative margin would cut tokens off"
    padded = {
        "input_ids": F.pad(batch["input_ids"], margins),
        "labels": F.pad(batch["labels"], margins, value=IGNORED),
    }
    if "position_ids" in batch:
        padded["position_ids"] = torch.arange(length).repeat(rows, 1)
        padded["position_ids"][:own_rows, :own_length] = batch["position_ids"]
    return padded


def _borders(batch: MicroBatch) -> torch.Tensor:
    """Filled up with empty documents to a power of two, so that a few graphs serve all batches.
    The count moves the dropout masks, so it depends on this batch alone."""
    ids = batch["input_ids"]
    borders = Documents.of(ids, batch["position_ids"]).borders
    count = len(borders) - 1
    room = 1 << (max(count, _LEAST_DOCUMENTS_IN_A_ROW * len(ids)) - 1).bit_length()
    return F.pad(borders, (0, room - count), value=ids.numel())


def _targets(batch: MicroBatch, is_fixed: bool) -> torch.Tensor | None:
    """For a graph they are filled up to one of a few counts, with a position that has no target."""
    positions, total = target_positions(next_tokens(batch["labels"])), batch["labels"].numel()
    if positions is None or not is_fixed:
        return positions
    spare = -len(positions) % math.ceil(LEAST_SKIPPED * total)
    return F.pad(positions, (0, spare), value=total - 1)


class Feed:
    """A failure to read is kept until the step that it belongs to is asked for."""

    def __init__(
        self,
        steps: Iterator[Step],
        form: BatchFormat,
        count_tokens: Callable[[MicroBatch], int],
        device: torch.device,
    ) -> None:
        self._ready: queue.Queue[ReadyStep | Exception] = queue.Queue(_STEPS_AHEAD)
        self._next: ReadyStep | Exception | None = None
        self._is_closed = False

        def build() -> None:
            try:
                if form.pinned:
                    torch.cuda.set_device(device)  # or pinning would open the first card
                for step in steps:
                    tokens = sum(map(count_tokens, step.batches))
                    self._ready.put(ReadyStep(step, [*map(form.apply, step.batches)], tokens))
                    if self._is_closed:
                        return
                raise EOFError("the data has no more steps")
            except BaseException as error:  # a panic in a tokenizer is no Exception
                self._ready.put(
                    error if isinstance(error, Exception) else RuntimeError(repr(error))
                )

        # A daemon, since a stream may be waiting for the network when the run ends.
        self._thread = threading.Thread(target=build, name="hfgpt2-feed", daemon=True)
        self._thread.start()

    def peek(self) -> ReadyStep | None:
        """None if the next step cannot be read."""
        if self._next is None:
            self._next = self._ready.get()
        return self._next if isinstance(self._next, ReadyStep) else None

    def failure(self) -> Exception | None:
        self.peek()
        return self._next if isinstance(self._next, Exception) else None

    def take(self) -> ReadyStep:
        if failure := self.failure():
            raise failure
        ready, self._next = self._next, None
        assert isinstance(ready, ReadyStep)
        return ready

    def close(self) -> None:
        self._is_closed = True
        while not self._ready.empty():
            self._ready.get()
        self._thread.join(1)
