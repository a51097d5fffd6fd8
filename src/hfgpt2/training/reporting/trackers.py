"""The services of --report_to only watch a run, so their failures must not end it."""

import logging
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

logger = logging.getLogger(__name__)

# Not the start: a wrong login should stop a run while that costs nothing.
_EVENTS = ("on_log", "on_evaluate", "on_save", "on_step_end", "on_epoch_end", "on_train_end")


def shield_from_trackers(trainer: Trainer) -> None:
    kinds = tuple(get_reporting_integration_callbacks(trainer.args.report_to))
    for tracker in trainer.callback_handler.callbacks:
        if isinstance(tracker, kinds):
            _shield(tracker)


def _shield(tracker: TrainerCallback) -> None:
    has_failed = False

    def shielded(handle: Callable[..., Any]) -> Callable[..., Any]:
        def try_to_handle(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_failed
            try:
                return handle(*args, **kwargs)
            except Exception as error:  # a full disk, an outage, or the service's own errors
                if not has_failed:
                    name = type(tracker).__name__.removesuffix("Callback")
                    logger.warning("%s failed (%s), and may miss steps from here on.", name, error)
                has_failed = True

        return try_to_handle

    for event in _EVENTS:
        setattr(tracker, event, shielded(getattr(tracker, event)))
