"""Train in somebody else's process, and leave it as it was found."""

import gc
import os
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist
from transformers.utils import logging as library_logging

from hfgpt2.compat.global_state import forget_process_group, own_trainer_state
from hfgpt2.errors import RunError
from hfgpt2.parallel.launcher import place

# Runs would share the random generators and the environment, and neither could be repeated.
_ONE_RUN_AT_A_TIME = threading.Lock()


@contextmanager
def borrowed_process() -> Iterator[None]:
    if not _ONE_RUN_AT_A_TIME.acquire(blocking=False):
        raise RunError(
            "another run is training in this process. Wait for it, or start a second process."
        )
    with ExitStack() as undo:
        undo.callback(_ONE_RUN_AT_A_TIME.release)
        undo.callback(_free_memory)
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(library_logging.set_verbosity, library_logging.get_verbosity())
        undo.enter_context(_pytorch_switches_kept())
        undo.enter_context(_random_state_kept())
        undo.enter_context(own_trainer_state())
        if place().world_size == 1 and not dist.is_initialized():
            undo.callback(_end_lone_group)
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()  # or the run would report an earlier one's peak
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


@contextmanager
def _pytorch_switches_kept() -> Iterator[None]:
    """Those that --tf32, --full_determinism and the share of the cores set."""
    backends, threads = torch.backends, torch.get_num_threads()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    switches = [
        (backends, "fp32_precision"),
        (backends.cudnn, "deterministic"),
        (backends.cudnn, "benchmark"),
    ]
    values = [getattr(owner, name) for owner, name in switches]
    try:
        with torch.enable_grad():  # a notebook may have turned gradients off for good
            yield
    finally:
        torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != is_deterministic:
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
        for (owner, name), value in zip(switches, values, strict=True):
            if getattr(owner, name) != value:
                setattr(owner, name, value)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Each step seeds them all, so a search would otherwise draw the same values after each run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(cards):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _end_lone_group() -> None:
    """DeepSpeed needs a group even for one process, and a run that fails leaves it standing."""
    if dist.is_initialized():
        dist.destroy_process_group()
    forget_process_group()


def _free_memory() -> None:
    gc.collect()  # Trainer, its callbacks and the model refer to each other
    torch.cuda.empty_cache()
