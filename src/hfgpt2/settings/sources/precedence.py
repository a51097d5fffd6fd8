"""Stack the sources of settings, and remember which one gave each value."""

import logging
from typing import Any

logger = logging.getLogger(__name__)

# Two ways to say one thing: a stronger source that takes one silences the other.
_RIVALS = [
    ({"max_steps"}, {"num_train_epochs"}),
    ({"train_file"}, {"dataset_name", "dataset_config_name", "dataset_revision"}),
    ({"model_name_or_path"}, {"model_type", "config_name"}),
]
SECRETS = {"token", "hub_token"}


class Layers:
    """Add the strongest source first; each later one fills in what is still unset."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def fill(self, origin: str, values: dict[str, Any], *, announce: bool = True) -> None:
        stronger = dict(self.origins)
        for name, value in values.items():
            winners = [other for other in (name, *_rivals(name)) if other in stronger]
            if not winners:
                self.values[name], self.origins[name] = value, origin
            elif announce and name not in SECRETS and self.values.get(name) != value:
                winner = winners[0]
                logger.warning(
                    "%s %s (%s) wins over %s %s (%s).",
                    *(winner, show(self.values[winner]), stronger[winner]),
                    *(name, show(value), origin),
                )


def show(value: Any) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _rivals(name: str) -> list[str]:
    return sorted(
        rival
        for one, other in _RIVALS
        for rival in (other if name in one else one if name in other else ())
    )
