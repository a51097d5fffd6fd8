"""Make the faster forms of a batch's step, and try each on this card before it is used."""

import gc
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hfgpt2.inference.gpu_step import SlotBatch, SlotStart, run_block

DecodingStep = Callable[[], Tensor]

_LONGEST_PROMPT, _STEPS = 5, 2
POSITIONS_NEEDED = _LONGEST_PROMPT + _STEPS
# Of a state's median error against its median size: GPT-2's few huge channels would hide the rest.
# Rounding gives pretrained GPT-Neo up to 0.11 in bf16, and a stale cache about 1.
_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.06, torch.bfloat16: 0.3}
_TIMED_STEPS = 4


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(batch: SlotBatch, *, compiled: bool) -> DecodingStep:
    """The step as a CUDA graph. All the blocks share one compiled function."""
    block = torch.compile(run_block, fullgraph=True, dynamic=False) if compiled else run_block
    return _as_graph(partial(batch.step, block), batch.device)


def _as_graph(step: DecodingStep, device: torch.device) -> DecodingStep:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32")
            step()  # It compiles, and the libraries set up this stream: neither can be captured.
        stream.synchronize()
        collects = gc.isenabled()
        gc.disable()  # Freeing another graph would spoil the capture.
        try:
            # NCCL's watchdog thread goes on asking the card questions.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                states = step()
            finally:
                graph.capture_end()
        finally:
            if collects:
                gc.enable()

    def replay() -> Tensor:
        graph.replay()
        return states

    return replay


def agrees(batch: SlotBatch, step: DecodingStep) -> bool:
    """With the stock model, on two batches of other tokens, lengths and draws. It needs the slots
    to itself."""
    return all(_agrees_on(batch, step, turn) for turn in range(2))


def _agrees_on(batch: SlotBatch, step: DecodingStep, turn: int) -> bool:
    model, slots, random = batch.model, range(batch.slots), np.random.default_rng(turn)
    sizes = [_LONGEST_PROMPT - (slot + 2 * turn) % _LONGEST_PROMPT for slot in slots]
    prompts = (random.integers(model.config.vocab_size, size=size).tolist() for size in sizes)
    batch.seat(slots, [SlotStart(prompt, random.random(_STEPS), 1) for prompt in prompts])
    first = batch.lengths.clone()
    states = [step().clone() for _ in range(_STEPS)]

    ids = batch.tokens[:, :POSITIONS_NEEDED].clamp(min=0)
    stock = model.transformer(ids, attention_mask=torch.ones_like(ids), use_cache=True)[0]
    checks = []
    for ahead, actual in enumerate(states):
        lengths = first + ahead
        expected = stock.take_along_dim(lengths[:, :, None] - 1, 1)[:, 0].float()
        error, size = (values.abs().quantile(0.5, 1) for values in (actual - expected, expected))
        checks.append((error <= _TOLERANCES[model.dtype] * size).all())
        checks.append((batch.tokens.gather(1, lengths) == batch.pick(actual, lengths)).all())
    return bool(torch.stack(checks).all())


def seconds(step: DecodingStep, device: torch.device) -> float:
    """The least of a few."""
    times = []
    for _ in range(_TIMED_STEPS):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        step()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
