"""Other people's callbacks only watch a run, so their failures must not lose it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from transformers import Trainer, TrainerCallback, TrainerState
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import ExportableState

from hfgpt2.errors import RunError
from hfgpt2.training.stopping import StopRequest

logger = logging.getLogger(__name__)

# A wrong login, or a wrong setting, should stop a run while that costs nothing.
_AT_THE_START = ("on_init_end", "on_train_begin")
_OnFailure = Callable[[str, Exception], None]


class CallbackFailed(RunError):
    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(f"{name} raised {type(error).__name__}.")
        self.error = error


class _Guarded(TrainerCallback):
    """Once the run has begun, what the callback raises goes to `on_failure`, with its name."""

    def __init__(self, callback: TrainerCallback, on_failure: _OnFailure) -> None:
        self._on_failure = partial(on_failure, type(callback).__name__)
        for event in (name for name in dir(TrainerCallback) if name.startswith("on_")):
            handle = getattr(callback, event)
            setattr(self, event, handle if event in _AT_THE_START else partial(self._try, handle))

    def _try(self, handle: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return handle(*args, **kwargs)
        except Exception as error:
            self._on_failure(error)
            return None


def stop_when_they_fail(
    trainer: Trainer, callbacks: Sequence[TrainerCallback], stop: StopRequest
) -> None:
    """The run first finishes its step, and saves."""
    _guard(trainer, callbacks, lambda name, error: stop.fail(CallbackFailed(name, error)))


def shield_from_trackers(trainer: Trainer) -> None:
    """The run goes on through a full disk, an outage, or an error of a --report_to service."""
    kinds = tuple(get_reporting_integration_callbacks(trainer.args.report_to))
    failed: set[str] = set()

    def warn_once(name: str, error: Exception) -> None:
        name = name.removesuffix("Callback")
        if name not in failed:
            logger.warning("%s failed (%s), and may miss steps from here on.", name, error)
        failed.add(name)

    trackers = [each for each in trainer.callback_handler.callbacks if isinstance(each, kinds)]
    _guard(trainer, trackers, warn_once)


def _guard(trainer: Trainer, chosen: Sequence[TrainerCallback], on_failure: _OnFailure) -> None:
    handler = trainer.callback_handler
    handler.callbacks = [
        _Guarded(each, on_failure) if each in chosen else each for each in handler.callbacks
    ]


def callback_states(callbacks: Sequence[TrainerCallback]) -> dict[str, object]:
    """As trainer_state.json holds them: EarlyStoppingCallback's count, for one."""
    stateful = [each for each in callbacks if isinstance(each, ExportableState)]
    return TrainerState(stateful_callbacks=stateful).stateful_callbacks


def restore_callbacks(callbacks: Sequence[TrainerCallback], earlier: TrainerState) -> None:
    """Each keeps the arguments that it was given this time."""
    for name, stored in earlier.stateful_callbacks.items():
        namesakes = [each for each in callbacks if type(each).__name__ == name]
        states = stored if isinstance(stored, list) else [stored]
        for callback, state in zip(namesakes, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
