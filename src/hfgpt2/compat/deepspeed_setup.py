"""Make DeepSpeed start quickly, with no compiler, and keep off standard output."""

import logging
import os
import sys
import warnings
from collections.abc import Collection
from contextlib import redirect_stdout, suppress

from hfgpt2.compat.swapping import variable_set

# DeepSpeed sets it so that its import starts no CUDA context, and would leave it set.
_SET_AT_IMPORT = "PYTORCH_NVML_BASED_CUDA_CHECK"
_FALSE_ALARMS = (
    "before it has started",  # DeepSpeed's schedulers, of a call that their own constructor makes
    "accumulation steps mismatch",  # Accelerate, since Trainer leaves the counting to DeepSpeed
)


def prepare_deepspeed(device_type: str) -> None:
    """Call before any other use of DeepSpeed: it picks its accelerator once, at import."""
    with (
        variable_set("DS_ACCELERATOR", device_type),
        variable_set(_SET_AT_IMPORT, os.environ.get(_SET_AT_IMPORT, "1")),
        redirect_stdout(sys.stderr),
    ):
        import deepspeed

    for handler in deepspeed.utils.logger.handlers:
        if getattr(handler, "stream", None) is sys.stdout:
            handler.stream = sys.stderr
    for logger in (deepspeed.utils.logger, logging.getLogger("accelerate.accelerator")):
        logger.addFilter(_is_news)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # On CPU this op is compiled at first use, for well over a minute, and leaks shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # Every engine imports Muon, which we never use, and whose decorators load the whole compiler.
    with variable_set("TORCHDYNAMO_DISABLE", "1"), suppress(ImportError):
        import deepspeed.runtime.zero.muon.muon_optimizer


def loaded_accelerator() -> str:
    from deepspeed import get_accelerator

    return get_accelerator().device_name()


def _is_news(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _FALSE_ALARMS)


def removed_top_level_keys() -> Collection[str]:
    from deepspeed.runtime.config import _REMOVED_TOP_LEVEL_CONFIG_KEYS

    return _REMOVED_TOP_LEVEL_CONFIG_KEYS
