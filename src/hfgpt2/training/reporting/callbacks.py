"""Other people's callbacks only watch a run, so their failures must not lose it."""

import logging
from collections.abc import Callable
from functools import partial

from transformers import Trainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

logger = logging.getLogger(__name__)

# A wrong login, or a wrong setting, should stop a run while that costs nothing.
_AT_THE_START = ("on_init_end", "on_train_begin")


class Guarded(TrainerCallback):
    """Once the run has begun, what the callback raises goes to `on_failure`."""

    def __init__(
        self,
        callback: TrainerCallback,
        on_failure: Callable[[BaseException], None],
        caught: type[BaseException] = Exception,
    ) -> None:
        self._on_failure, self._caught = on_failure, caught
        for event in (name for name in dir(TrainerCallback) if name.startswith("on_")):
            handle = getattr(callback, event)
            setattr(self, event, handle if event in _AT_THE_START else partial(self._try, handle))

    def _try(self, handle: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return handle(*args, **kwargs)
        except self._caught as error:
            self._on_failure(error)
            return None


def shield_from_trackers(trainer: Trainer) -> None:
    """The run goes on through a full disk, an outage, or an error of a --report_to service."""
    kinds = tuple(get_reporting_integration_callbacks(trainer.args.report_to))
    failed: set[str] = set()

    def warn_once(name: str, error: BaseException) -> None:
        if name not in failed:
            logger.warning("%s failed (%s), and may miss steps from here on.", name, error)
        failed.add(name)

    callbacks = trainer.callback_handler.callbacks
    for at, tracker in enumerate(callbacks):
        if isinstance(tracker, kinds):
            name = type(tracker).__name__.removesuffix("Callback")
            callbacks[at] = Guarded(tracker, partial(warn_once, name))
