"""Run GPT-2 or GPT-Neo on a GPU, which picks its own tokens while the host reads earlier ones."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from hfgpt2.inference import gpu_trial, native_engine
from hfgpt2.inference.continuation import Continuation
from hfgpt2.inference.gpu_step import SlotBatch, SlotStart
from hfgpt2.inference.gpu_trial import DecodingStep
from hfgpt2.inference.sampling import Sampler, require_token
from hfgpt2.inference.stock_engine import StockEngine

log = logging.getLogger(__name__)

_STEPS_AT_ONCE = 8
_SMALLEST_CAPACITY = 128
# Capturing and checking a graph take the host as long as about half this many plain steps.
_GRAPH_PAYS_FROM_STEPS = 32
_COMPILING_SECONDS, _COMPILING_SAVES_SECONDS_A_BLOCK = 20, 10e-6
_CLEARLY_SLOWER = 1.05
_GRAPH, _COMPILED = "a CUDA graph", "a compiled CUDA graph"
_DIFFERS = "its results differ from the stock model's on this card"
# cuDNN would make a new plan for each length of prompt.
_ATTENTION = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def obstacle(model: Any) -> str | None:
    """Why the GPU decoder cannot run this model, or None if it can."""
    if reason := native_engine.layers_obstacle(model):
        return reason
    if model.config.max_position_embeddings < gpu_trial.POSITIONS_NEEDED:
        return "this model has too few positions to check it on"
    return None


@dataclass
class _Seat:
    """A text in a slot, until it ends or its window slides. The numbers are the slot's columns."""

    row: Continuation
    read: int
    queued: int
    end: int

    @property
    def is_over(self) -> bool:
        return bool(self.row.finish) or self.read == self.end


class GpuEngine:
    def __init__(self, model: Any, *, batch_size: int, compiles: bool | None = None) -> None:
        """By default it compiles only if the `texts_ahead` will repay that."""
        self.texts_ahead = 0
        self._model, self._batch_size, self._compiles = model, batch_size, compiles
        self._stock = StockEngine(model, batch_size=batch_size)
        self._batch: SlotBatch | None = None
        self._graphs: dict[str, DecodingStep] = {}  # of that batch; the last one is used
        self._set_aside: set[str] = set()
        self._is_sound = True
        self._texts = self._tokens = 0

    @property
    def name(self) -> str:
        if not self._is_sound:
            return self._stock.name
        return f"the GPU decoder, as {[*self._graphs][-1]}" if self._graphs else "the GPU decoder"

    def loss(self, inputs: list[int], targets: list[int]) -> float:
        return self._stock.loss(inputs, targets)

    def search(
        self, rows: Sequence[Continuation], sampler: Sampler, on_step: Callable[[], None]
    ) -> None:
        self._stock.search(rows, sampler, on_step)

    def run(
        self, rows: Sequence[Continuation], sampler: Sampler, on_step: Callable[[], None]
    ) -> None:
        """Write each row to its end. One that ends gives its place in the batch to the next."""
        if not rows:
            return
        for row in rows[: self._batch_size]:
            row.begin()
        with sdpa_kernel(_ATTENTION):
            if batch := self._batch_for(rows, sampler):
                _write(rows, batch, self._fastest_step(batch, rows), on_step)
        if not batch:
            self._stock.run(rows, sampler, on_step)
        self._texts += len(rows)
        self._tokens += sum(len(row.ids) for row in rows)
        self.texts_ahead -= len(rows)

    def _batch_for(self, rows: Sequence[Continuation], sampler: Sampler) -> SlotBatch | None:
        """The last one, with its graphs, unless it is too small."""
        slots = min(len(rows), self._batch_size)
        needed = max(len(row.window) + _tokens_before_a_slide(row) - 1 for row in rows)
        if old := self._batch:
            if old.sampler is sampler and old.slots >= slots and old.capacity >= needed:
                return old
            slots, needed = max(slots, old.slots), max(needed, old.capacity)
        old = self._batch = None  # The card may have no room for both.
        self._graphs.clear()
        if not self._is_sound:
            return None
        # Few sizes, so that longer prompts seldom need a new batch.
        capacity = max(_SMALLEST_CAPACITY, 1 << (needed - 1).bit_length())
        capacity = min(capacity, self._model.config.max_position_embeddings)
        try:
            batch = SlotBatch(self._model, sampler, rows[0].rules.ends, slots, capacity)
            fault = None if gpu_trial.agrees(batch, batch.step) else _DIFFERS
        except Exception as error:
            fault = _failure(error)
        if fault:
            log.warning("not using the GPU decoder: %s. Going on with %s.", fault, self._stock.name)
            self._is_sound = False
        else:
            self._batch = batch
        return self._batch

    def _fastest_step(self, batch: SlotBatch, rows: Sequence[Continuation]) -> DecodingStep:
        step = [batch.step, *self._graphs.values()][-1]
        for form in self._repaid_forms(batch, rows):
            if form in self._set_aside or {form, _COMPILED} & self._graphs.keys():
                continue
            if form == _COMPILED:
                log.info("Compiling the step, which takes some tens of seconds.")
            try:
                graph = gpu_trial.captured(batch, compiled=form == _COMPILED)
                fault = _fault_of(graph, step, batch)
            except Exception as error:  # Compilers and drivers raise all kinds.
                fault = _failure(error)
            if fault:
                log.warning("not using %s: %s. Going on with %s.", form, fault, self.name)
                self._set_aside.add(form)
                batch.clear()
            else:
                step = self._graphs[form] = graph
        return step

    def _repaid_forms(self, batch: SlotBatch, rows: Sequence[Continuation]) -> list[str]:
        if not gpu_trial.can_capture(batch.device):
            return []
        texts = max(self.texts_ahead, len(rows))
        # A graph costs so little that the most that the texts may need decides, with the past.
        most_steps = (self._tokens + texts * rows[0].remaining) / batch.slots
        usual_tokens = self._tokens / self._texts if self._texts else batch.sampler.min_new_tokens
        block_runs = texts * usual_tokens / batch.slots * len(batch.caches)
        repays_compiling = block_runs * _COMPILING_SAVES_SECONDS_A_BLOCK > _COMPILING_SECONDS
        if repays_compiling if self._compiles is None else self._compiles:
            return [_GRAPH, _COMPILED]
        return [_GRAPH] if most_steps >= _GRAPH_PAYS_FROM_STEPS else []


def _fault_of(step: DecodingStep, rival: DecodingStep, batch: SlotBatch) -> str | None:
    if not gpu_trial.agrees(batch, step):
        return _DIFFERS
    own, other = (gpu_trial.seconds(each, batch.device) for each in (step, rival))
    if own > _CLEARLY_SLOWER * other:
        return f"it is slower on this card, {own * 1e3:.2f} ms a step against {other * 1e3:.2f}"
    return None


def _failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"it failed with {type(error).__name__} ({first_line})"


def _tokens_before_a_slide(row: Continuation) -> int:
    assert row.rules.positions
    return min(row.remaining, row.rules.positions - len(row.window) + 1)


def _write(
    rows: Sequence[Continuation], batch: SlotBatch, step: DecodingStep, on_step: Callable[[], None]
) -> None:
    """The card is given its next steps before the host waits for the last ones."""
    waiting = deque(rows)
    seats: dict[int, _Seat] = {}
    earlier = None
    while True:
        _fill_slots(seats, waiting, batch)
        if not seats:
            return
        latest = _queue_steps(seats, batch, step)
        if earlier:
            earlier()
            on_step()
        earlier = latest


def _fill_slots(seats: dict[int, _Seat], waiting: deque[Continuation], batch: SlotBatch) -> None:
    starts = {}
    for slot in range(batch.slots):
        if slot in seats and not seats[slot].is_over:
            continue
        row = seats.pop(slot).row if slot in seats else None
        if row is None or row.finish:
            if not waiting:
                continue
            row = waiting.popleft()
        row.begin()
        size, count = len(row.window), _tokens_before_a_slide(row)
        seats[slot] = _Seat(row, read=size, queued=size, end=size + count)
        may_end_after = batch.sampler.min_new_tokens - len(row.ids)
        starts[slot] = SlotStart(row.window, row.random.random(count), may_end_after)
    if starts:
        batch.seat(list(starts), list(starts.values()))


def _queue_steps(
    seats: dict[int, _Seat], batch: SlotBatch, step: DecodingStep
) -> Callable[[], None] | None:
    """Returns what waits for these steps' tokens and adds them to their texts."""
    # The first token of all is not kept waiting for company.
    is_first = all(seat.queued == seat.read and not seat.row.ids for seat in seats.values())
    most = max(seat.end - seat.queued for seat in seats.values())
    if not (count := min(most, 1 if is_first else _STEPS_AT_ONCE)):
        return None
    for _ in range(count):
        step()
    arrived = batch.download()
    for seat in seats.values():
        seat.queued = min(seat.queued + count, seat.end)
    shares = [(slot, seat, seat.queued) for slot, seat in seats.items()]

    def add_tokens() -> None:
        tokens = arrived()
        for slot, seat, until in shares:
            for token in tokens[slot, seat.read : until].tolist():
                if not seat.row.finish:
                    seat.row.add(require_token(token))
            seat.read = until

    return add_tokens
