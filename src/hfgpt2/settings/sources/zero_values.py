"""Values that older DeepSpeed took and today's rejects, as today's would have them."""

import logging
import sys

from pydantic import BaseModel

logger = logging.getLogger(__name__)

_AT_LEAST_ONE = ("min_loss_scale", "loss_scale_window", "reduce_bucket_size")
_OFFLOADS = ("offload_optimizer", "offload_param")
_NOTHING = (None, False, "none", "None", "")


def update_values(name: str, block: dict[str, object], model: type[BaseModel], path: str) -> None:
    """`block` has only keys of `model`."""
    fields = {f.alias: f for f in model.model_fields.values() if f.alias} | model.model_fields
    for key, old in list(block.items()):
        field, new = fields[key], old
        if key in _OFFLOADS and old in _NOTHING:
            del block[key]
        elif old is None or (key in _AT_LEAST_ONE[1:] and old == 0):
            if (default := field.get_default(call_default_factory=True)) is not None:
                del block[key]
                logger.warning("%s: %s.%s is now the default, %s.", name, path, key, default)
            continue
        elif key == "device":
            new = "none" if old in _NOTHING else str(old).lower()
        elif field.annotation in (int, int | None) and isinstance(old, float | int) and old >= 0:
            new = max(int(min(old, sys.maxsize)), int(key in _AT_LEAST_ONE))
        if new != old:
            block[key] = new
            logger.warning("%s: %s.%s is now %s: DeepSpeed rejects %s.", name, path, key, new, old)
