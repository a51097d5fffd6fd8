"""Stop a run that has stopped learning, before it can save anything."""

import logging
import math

from hfgpt2.errors import RunError
from hfgpt2.training.resume.run_state import RunState

logger = logging.getLogger(__name__)

# Enough to bring the largest loss scale in use, 2**32, down to 1.
_MOST_SKIPS_IN_A_ROW = 40
_INTACT = "No model was saved from here on, and earlier checkpoints are intact."


def check_step(run: RunState, loss: float, skipped: bool, precision: str) -> None:
    """Count a skipped update, and raise if the run has diverged."""
    step = run.step + 1
    if not math.isfinite(loss):
        raise RunError(f"the loss is {loss} at step {step}. {_INTACT} {_fix(precision)}")
    run.skipped_in_a_row = run.skipped_in_a_row + 1 if skipped else 0
    if not skipped:
        return
    run.skipped_steps += 1
    logger.warning(
        "step %d made no update: its %s gradients overflowed (%d skipped so far).",
        *(step, precision, run.skipped_steps),
    )
    if run.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
        raise RunError(
            f"{precision} overflow has skipped {run.skipped_in_a_row} updates in a row. "
            f"{_INTACT} {_fix(precision)}"
        )


def check_run(run: RunState, precision: str) -> None:
    if not run.updates:
        raise RunError(
            f"{precision} overflow skipped all {run.step} updates, so the model learned nothing "
            f"and was not saved. {_fix(precision)}"
        )


def _fix(precision: str) -> str:
    if precision != "fp16":
        return "Lower --learning_rate, or add --warmup_steps."
    return "Use --precision bf16 or fp32, a lower initial_scale_power, or a lower --learning_rate."
