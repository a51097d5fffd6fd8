"""Try an optional speed-up beside the plain path on the user's card, before it is used."""

import logging
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Relative error. A faulty kernel is off by far more; fp32 allows for TF32.
TOLERANCE = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.08}
_TIMING_NOISE = 1.02


class Rejected(Exception):
    """Why a speed-up is not used, as a clause that starts with "it"."""


def objection(trial: Callable[[], object]) -> str | None:
    """What speaks against the speed-up that `trial` runs, if anything does."""
    try:
        trial()
    except Rejected as reason:
        return str(reason)
    except Exception as error:  # no compiler, a card that it was not built for, a changed API
        lines = str(error).strip().splitlines() or [""]
        return f"it fails with {type(error).__name__}: {lines[0][:200].rstrip('.')}"
    return None


def step_aside(speed_up: str, reason: str) -> None:
    logger.warning("going on without %s: %s.", speed_up, reason)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """NaN if either is not finite. Two tensors of zeros agree."""
    actual, expected = actual.float(), expected.float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def require_same(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
) -> None:
    for name, wanted in expected.items():
        if not (error := relative_error(actual[name], wanted)) <= tolerance:
            raise Rejected(f"it differs from the plain path, by {100 * error:.3g}% in {name}")


def require_no_slower(seconds: float, plain_seconds: float) -> None:
    if seconds > _TIMING_NOISE * plain_seconds:
        raise Rejected(
            f"it is slower here ({1e3 * seconds:.3g} ms against {1e3 * plain_seconds:.3g})"
        )


def card_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """Of one call among several in a row, with any time that the card waits for the host."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1e3
