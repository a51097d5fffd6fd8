"""The checkpoint before a flat schedule's decay, from which the run can be made longer."""

import logging
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hfgpt2.settings.run import SaveSettings
from hfgpt2.storage import atomic, manifest
from hfgpt2.training.clock import noted_seconds
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.run_state import RunState
from hfgpt2.training.schedule import flat_steps

logger = logging.getLogger(__name__)


class SaveBeforeDecay(TrainerCallback):
    """It comes after the callback that says whether a step is the last."""

    def __init__(self, run: RunState, saves: bool) -> None:
        self._run, self._saves = run, saves

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> None:
        flat = flat_steps(args.lr_scheduler_type, args.lr_scheduler_kwargs, state.max_steps)
        if flat is None or state.global_step < flat:  # perhaps again, since the plan has grown
            self._run.last_flat_step = None
        elif self._run.last_flat_step is None:
            self._run.last_flat_step = state.global_step
            control.should_save |= self._saves and not control.should_training_stop


def before_decay(checkpoint: Path, budget_seconds: float | None) -> Path | None:
    """For a run that is now longer: the checkpoint to go back to, if this one has decayed."""
    state, folder = RunState.read(checkpoint), checkpoint.parent
    if state.last_flat_step in (None, state.step):
        return None
    assert state.last_flat_step is not None
    earlier = output_folder.checkpoint_path(folder, state.last_flat_step)
    if not earlier.is_dir() or manifest.damage(earlier):
        why = f"{earlier.name}, from before the learning rate's decay, is gone or damaged"
    elif budget_seconds and not _has_time_to_decay(state, earlier, budget_seconds):
        why = "the added time is too short to make the learning rate's decay again"
    else:
        logger.info("The longer run goes back to step %d, before the decay.", state.last_flat_step)
        return earlier
    logger.warning("%s, so the longer run goes on from step %d.", why, state.step)
    return None


def _has_time_to_decay(state: RunState, earlier: Path, budget_seconds: float) -> bool:
    left = budget_seconds - max(state.seconds_used, noted_seconds(earlier.parent))
    return left > state.seconds_used - RunState.read(earlier).seconds_used


def set_aside_decay(folder: Path, step: int, save: SaveSettings) -> None:
    """The shorter run's later checkpoints would pass for the newest. Under a limit they would soon
    have gone anyway."""
    for later, checkpoint in output_folder.own_checkpoints(folder).items():
        if later > step and save.keep:
            atomic.remove_folder(checkpoint)
        elif later > step:
            output_folder.move_aside(checkpoint, "is from the shorter run's decay")
