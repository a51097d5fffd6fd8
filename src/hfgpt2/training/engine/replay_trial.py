"""Decide on this card whether micro-batches are replayed as CUDA graphs."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.kernels import trial
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.engine.feed import BatchFormat
from hfgpt2.training.engine.replay import SPEED_UP, Accumulator, Loss, Replay

logger = logging.getLogger(__name__)

# The forward pass of a graph runs the plain path's very kernels, so only gradients can differ, by
# the order of attention's atomic sums.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 0.08
_SAMPLES = 2**14  # of each gradient, since a second copy of them all may not fit
# The trial and the captures take about as long as this many micro-batches.
_COST_IN_MICRO_BATCHES = 12
# Below this share of the card's time, launching leaves no gaps that a graph could close.
_LEAST_HOST_SHARE = 0.1
# Still to come beside a graph's pool: AdamW's state, and ZeRO's copies of the gradient.
_BYTES_TO_COME_FOR_A_WEIGHT = 18
_DEEPSPEED_BUCKET = 500_000_000
_PROBE_ELEMENTS = 2**23
_PROMPT_SHARE = 0.3


def obstacle(settings: Settings, kernels: KernelChoice) -> str | None:
    """Why this run cannot replay graphs on any card."""
    offload = settings.sharding and settings.sharding.offload_optimizer
    optim = settings.trainer.optim
    reasons = {
        "it needs a GPU": settings.device_type != "cuda",
        "it needs the whole fast path": kernels.stock or bool(kernels.stock_parts),
        "ZeRO-3 moves the weights": settings.zero_stage == 3,
        "offload leaves no room for it": bool(offload),
        "a pipeline has a schedule of its own": settings.run.pipeline_stages > 1,
        "full checkpointing rewinds the random generator": kernels.checkpointing == "full",
        f"{optim} updates during the backward pass": "lomo" in optim or "layerwise" in optim,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@dataclass(frozen=True)
class ReplayTrial:
    settings: Settings
    kernels: KernelChoice
    ranks: Ranks
    form: BatchFormat
    vocabulary: int
    accumulation: int
    micro_batches: float  # that this rank has left

    def run(self, model: nn.Module, loss: Loss) -> Accumulator | None:
        """A collective: all ranks replay, or none does."""
        asked, earlier = self.settings.kernels.cuda_graphs, self.kernels.graphed
        if asked is False or not (asked or self.kernels.fused_kernels):
            return None
        if reason := obstacle(self.settings, self.kernels):
            if asked:
                trial.step_aside(SPEED_UP, reason)
            return None
        if earlier is False:
            trial.step_aside(SPEED_UP, "the run began without one")
            return None
        must_pay = not (asked or earlier)
        penalty = self._lost_overlap_seconds(model) if must_pay else 0.0
        proven: list[Replay] = []

        def try_here() -> None:
            replay = Replay(model.train(), loss)
            try:
                self._prove(replay, _has_dropout(model), must_pay, penalty)
            finally:
                replay.stream.synchronize()  # before a failure frees what its kernels write to
            proven.append(replay)

        reasons = self.ranks.on_each(lambda: trial.objection(try_here))
        if reason := next(filter(None, reasons), None):
            trial.step_aside(SPEED_UP, reason)
            proven.clear()
        for replay in proven:
            replay.release()  # the first step has the optimizer's state to make room for
        torch.cuda.empty_cache()
        return proven[0] if proven else None

    def _prove(self, replay: Replay, has_dropout: bool, must_pay: bool, penalty: float) -> None:
        batches = [self._batch(seed) for seed in range(2)]

        def plain(batch: MicroBatch) -> None:
            Accumulator.add(replay, batch)

        # On the capture's stream, which needs its own warm-up.
        torch.cuda.synchronize()
        with torch.cuda.stream(replay.stream):
            expected = [_outcome(replay, plain, batches[0], 0)]
            with _refusing_waits():
                began = time.perf_counter()
                expected.append(_outcome(replay, plain, batches[1], 1))
                host_seconds = time.perf_counter() - began
            plain_seconds = trial.card_seconds(lambda: plain(batches[0]), 2)
        if must_pay:
            self._require_gain(min(host_seconds, plain_seconds), plain_seconds)

        replay.capture(batches[0])
        self._require_room(replay)
        for seed, (batch, wanted) in enumerate(zip(batches, expected, strict=True)):
            replay.capture(batch)
            actual = _outcome(replay, replay.replay, batch, seed)
            trial.require_same(actual, {"the loss": wanted["the loss"]}, _LOSS_TOLERANCE)
            trial.require_same(actual, wanted, _GRADIENT_TOLERANCE)
        again = _outcome(replay, replay.replay, batches[1], 1, reseed=False)
        if has_dropout and bool(again["the loss"] == actual["the loss"]):
            raise trial.Rejected("it repeats its dropout masks")

        seconds = trial.card_seconds(lambda: replay.replay(batches[0]), 2)
        if must_pay:
            trial.require_no_slower(seconds + penalty / self.accumulation, plain_seconds)
        logger.info(
            "Replaying micro-batches as a CUDA graph: %.3g ms each, against %.3g ms without.",
            *(1e3 * seconds, 1e3 * plain_seconds),
        )

    def _require_gain(self, host_seconds: float, plain_seconds: float) -> None:
        """A graph can save the host's time at most."""
        if host_seconds < _LEAST_HOST_SHARE * plain_seconds:
            raise trial.Rejected("the card is never kept waiting, so it would save nothing")
        if host_seconds * self.micro_batches < _COST_IN_MICRO_BATCHES * plain_seconds:
            raise trial.Rejected("this run is too short to repay capturing it")

    def _require_room(self, replay: Replay) -> None:
        free, _ = torch.cuda.mem_get_info()
        to_come = _BYTES_TO_COME_FOR_A_WEIGHT * replay.flat.numel()
        if self.settings.sharding and self.settings.engine_stage:
            elements = self.settings.sharding.reduce_bucket_size or _DEEPSPEED_BUCKET
            to_come += 2 * elements * replay.flat.element_size()
        if free < to_come:
            raise trial.Rejected("it would leave the optimizer too little memory")

    def _lost_overlap_seconds(self, model: nn.Module) -> float:
        """A step's gradients are exchanged after its last graph, not during the backward pass.
        Stage 2 gains more than that, as it no longer exchanges every micro-batch's."""
        if self.ranks.world_size == 1 or (self.settings.zero_stage == 2 and self.accumulation > 1):
            return 0.0
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        elements = sum(weight.numel() for weight in weights)
        probe = weights[0].new_zeros(min(elements, _PROBE_ELEMENTS))
        return trial.card_seconds(lambda: dist.all_reduce(probe)) * elements / len(probe)

    def _batch(self, seed: int) -> MicroBatch:
        """Each seed gives other tokens, other targets and other documents."""
        assert self.form.shape is not None
        rows, length = self.form.shape
        random = torch.Generator().manual_seed(seed)
        ids = torch.randint(self.vocabulary, (rows, length), generator=random)
        batch = {"input_ids": ids, "labels": ids.clone()}
        if self.kernels.isolated:
            document = math.ceil(length / (2 + seed))
            batch["position_ids"] = (torch.arange(length) % document).repeat(rows, 1)
            # As with prompts, so that a head that skips positions is tried too.
            batch["labels"][batch["position_ids"] < _PROMPT_SHARE * document] = IGNORED
        return self.form.apply(batch)


def _outcome(
    replay: Replay,
    add: Callable[[MicroBatch], None],
    batch: MicroBatch,
    seed: int,
    reseed: bool = True,
) -> dict[str, Tensor]:
    if reseed:
        torch.cuda.manual_seed(seed)
    targets = torch.full((), batch["labels"].numel() * (1 + seed), device=replay.device)
    replay.zero(targets, 32.0 * (1 + 3 * seed))  # enough to keep fp16 from underflowing
    add(batch)
    return {"the loss": replay.loss.clone()} | {
        f"the gradient of {name}": whole.flatten()[:: whole.numel() // _SAMPLES | 1].clone()
        for name, whole in zip(replay.names, replay.gradients, strict=True)
    }


def _has_dropout(model: nn.Module) -> bool:
    rates = (
        layer.p if isinstance(layer, nn.Dropout) else getattr(layer, "attention_dropout", 0.0)
        for layer in model.modules()
    )
    return any(isinstance(rate, float) and 0 < rate < 1 for rate in rates)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait is a plain error here. During a capture it would be the driver's."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # it calls itself a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
