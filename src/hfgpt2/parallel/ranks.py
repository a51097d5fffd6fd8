"""Join the process group, and agree on small values across it."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hfgpt2.compat import error_messages, onednn
from hfgpt2.errors import RunError, UserError
from hfgpt2.parallel import cores
from hfgpt2.parallel.launcher import place
from hfgpt2.parallel.rendezvous import group_environment
from hfgpt2.settings import hardware
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device
    stages: int = 1  # of a pipeline; neighbouring ranks hold the same stage
    slices: int = 1  # of tensor parallelism; neighbouring ranks hold one model
    writers: tuple[int, ...] = ()  # who writes on each rank's disk; by default the first rank

    @property
    def replicas(self) -> int:
        """How many copies of the model there are. Each gets data of its own."""
        return self.world_size // (self.stages * self.slices)

    @property
    def replica(self) -> int:
        return self.rank // self.slices % self.replicas

    @property
    def stage(self) -> int:
        return self.rank * self.stages // self.world_size

    @property
    def writer(self) -> int:
        return self.writers[self.rank] if self.writers else 0

    @property
    def is_writer(self) -> bool:
        return self.rank == self.writer

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work on the first rank; every rank gets its result, or its RunError."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [work()]
            except RunError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], RunError):
            raise outcome[0]
        return outcome[0]

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Do the work on every rank; every rank gets all the results, or the first RunError."""
        if self.world_size == 1:
            return [work()]
        own: Any
        try:
            own = work()
        except RunError as error:
            own = error
        outcomes: list[Any] = [None] * self.world_size
        dist.all_gather_object(outcomes, own)
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, RunError):
                raise type(outcome)(f"rank {rank}: {outcome}") if rank else outcome
        return outcomes

    def on_writers(self, work: Callable[[], T]) -> T:
        """Do the work once on each disk; every rank gets its own disk's result."""
        if not any(self.writers):
            return self.on_first(work)
        outcomes: list[Any] = self.on_each(work if self.is_writer else lambda: None)
        return outcomes[self.writer]

    def _reduce(self, values: tuple[float, ...], op: dist.ReduceOp.RedOpType) -> list[float]:
        if self.world_size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(shared, op)
        return shared.tolist()


@contextmanager
def joined(
    device_type: str,
    *,
    use_deepspeed: bool,
    backend: str | None,
    timeout_seconds: int,
    keep_group: bool = False,
) -> Iterator[Ranks]:
    """A group that stands already is used, and left standing."""
    here, keep_group = place(), keep_group or dist.is_initialized()
    if dist.is_initialized() and dist.get_world_size() != here.world_size:
        raise UserError(
            f"the process group has {counted(dist.get_world_size(), 'rank')}, and WORLD_SIZE says "
            f"{here.world_size}. Start the ranks with a launcher such as torchrun."
        )
    # Libraries import DeepSpeed unasked, and it announces a guessed device on standard output.
    os.environ["DS_ACCELERATOR"] = device_type
    if device_type == "cuda":
        device = torch.device("cuda", hardware.card_index())
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        onednn.limit_caches()
    _share_cores(here.local_size)

    backend = backend or ("nccl" if device_type == "cuda" else "gloo")
    with group_environment(device.index, backend), _explained_failures(here.world_size):
        _start_group(backend, timedelta(seconds=timeout_seconds), use_deepspeed)
        yield Ranks(here.rank, here.world_size, device)
        # Not after a failure: the other ranks may be inside a collective, and this would hang.
        if dist.is_initialized():
            dist.barrier()
            if not keep_group:
                dist.destroy_process_group()


def _start_group(backend: str, timeout: timedelta, use_deepspeed: bool) -> None:
    if use_deepspeed:
        import deepspeed

        if "RANK" not in os.environ:
            # DeepSpeed wants a group even for one process. Port 0 takes any free port.
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, timeout=timeout)
    elif "RANK" in os.environ and not dist.is_initialized():
        dist.init_process_group(backend, timeout=timeout)


@contextmanager
def _explained_failures(world_size: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if error_messages.is_port_in_use(error):
            raise RunError(
                f"port {os.environ['MASTER_PORT']}, where the ranks meet, is in use. Choose "
                "another with the launcher's --master_port, or with MASTER_PORT."
            ) from None
        if error_messages.is_shared_gpu(error):
            raise UserError(
                "two ranks were given the same GPU. Start one rank for each: with srun, add "
                "--gpus-per-task 1, or make --ntasks-per-node equal to --gpus-per-node."
            ) from None
        if world_size == 1 or not (found := error_messages.LOST_PEER.search(str(error))):
            raise
        raise RunError(
            f"another rank has ended, or does not answer ({found[0]}). If it left no message, it "
            "was killed, most often for want of memory. Any checkpoints are intact: run the same "
            "command to go on."
        ) from None


def _share_cores(local_ranks: int) -> None:
    """On GPUs too: an offloaded optimizer steps on these cores, in all the ranks at once."""
    threads = cores.cores_of_a_rank(local_ranks)
    if cores.THREADS not in os.environ:
        threads = min(threads, torch.get_num_threads())
    elif threads > 1 and cores.is_torchruns_default():
        logger.info(
            "Each rank takes %d threads, its share of the cores, in place of torchrun's one. Set "
            "%s for another number.",
            *(threads, cores.THREADS),
        )
    else:
        return
    torch.set_num_threads(threads)
    os.environ[cores.THREADS] = str(threads)
