"""What the launcher tells a process, and what happens when the launcher dies."""

import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_DEEPSPEED_NODE_LAUNCHER = "deepspeed.launcher.launch"
_TORCH_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
}
_MPI_LAUNCHERS = {"mpirun", "mpiexec", "orterun", "orted", "prterun", "prted"}
# The fields of a `Place` under OpenMPI, MVAPICH, MPICH or Intel MPI, and Cray's mpiexec.
MPI_VARIABLES = (
    *(
        [f"{mpi}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
        for mpi in ("OMPI", "MV2")
    ),
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"],
)
# The time that DeepSpeed's and PyTorch's own launchers allow between SIGTERM and SIGKILL.
_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Place:
    """This process among the run's processes."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int


def place() -> Place:
    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    return task_place() or Place(
        rank=number("RANK", 0),
        world_size=number("WORLD_SIZE", 1),
        local_rank=max(number("LOCAL_RANK", 0), 0),
        local_size=number("LOCAL_WORLD_SIZE", number("LOCAL_SIZE", 1)),
    )


def task_place() -> Place | None:
    """The place that mpirun or srun gave, unless PyTorch's own variables say otherwise."""
    if "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1":
        return None
    found = _mpi_place() or _slurm_place()
    return found if found and found.world_size > 1 else None


def is_srun_task() -> bool:
    """Whether each rank is a task of its own, to which Slurm may have bound a GPU."""
    task, here = _slurm_place(), place()
    return task is not None and (task.rank, task.world_size) == (here.rank, here.world_size)


def _mpi_place() -> Place | None:
    for names in MPI_VARIABLES:
        if all(name in os.environ for name in names):
            return Place(*(int(os.environ[name]) for name in names))
    return None


def _slurm_place() -> Place | None:
    """Only srun makes a step. A batch script, or a shell under `srun --pty`, has a task count
    too, but what it starts has no peers."""
    variables = os.environ
    if "SLURM_STEP_NUM_TASKS" not in variables or "SLURM_PTY_PORT" in variables:
        return None
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]  # 8(x2),4
    return Place(
        rank=int(variables["SLURM_PROCID"]),
        world_size=int(variables["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(variables["SLURM_LOCALID"]),
        local_size=by_node[int(variables.get("SLURM_NODEID", 0))] if by_node else 1,
    )


def launch_time() -> float:
    """When the user's command began, counting the launcher's own start-up."""
    # When torchrun restarts its ranks, the time until then has been counted already.
    is_restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    return min(p.create_time() for p in [psutil.Process(), *([] if is_restart else _launchers())])


@contextmanager
def watched() -> Iterator[None]:
    """End this rank if its launcher dies. Left alone, it would hold its device for ever."""
    done = threading.Event()
    if launchers := _launchers():
        threading.Thread(target=_watch, args=(launchers, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _launchers() -> list[psutil.Process]:
    """Only launchers count: a shell may exit while its `nohup` job goes on."""
    found = []
    with suppress(psutil.Error):
        parent = psutil.Process().parent()
        if parent and (
            _runs(parent, {_DEEPSPEED_NODE_LAUNCHER, *_TORCH_LAUNCHERS})
            or parent.name() in _MPI_LAUNCHERS
        ):
            found.append(parent)
            outer = parent.parent()
            if outer and _runs(outer, {"deepspeed", "ds", "deepspeed.launcher.runner"}):
                found.append(outer)
    return found


def _runs(process: psutil.Process, programs: set[str]) -> bool:
    return any(Path(word).name in programs for word in process.cmdline()[1:4])


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _watch(launchers: list[psutil.Process], done: threading.Event) -> None:
    while all(map(_is_alive, launchers)):
        if done.wait(0.5):
            return
    os.kill(os.getpid(), signal.SIGTERM)
    if not done.wait(_GRACE_SECONDS):
        os.kill(os.getpid(), signal.SIGKILL)
