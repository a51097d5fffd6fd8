"""The environment in which the ranks meet, whichever launcher started them."""

import os
import re
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from hfgpt2.errors import UserError
from hfgpt2.parallel.launcher import MPI_VARIABLES, Place, task_place

# Ports below the kernel's ephemeral range, which outgoing connections take at any time.
_PORTS = range(20_000, 30_000)
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")
# Trainer acts on these behind our back. `settings.accelerate_launch` has made flags of them.
_ACCELERATE_SETTINGS = re.compile(r"ACCELERATE_(USE_|DEEPSPEED_|CONFIG_DS|GRADIENT_|MIXED|DYNAMO)")


@contextmanager
def group_environment(card: int | None = None, backend: str = "gloo") -> Iterator[None]:
    """Set the variables that PyTorch and DeepSpeed read. For the block, hide those from which the
    libraries would draw conclusions of their own."""
    if here := task_place():
        os.environ.update(
            MASTER_ADDR=os.environ.get("MASTER_ADDR") or _first_host(here),
            MASTER_PORT=os.environ.get("MASTER_PORT") or str(_job_port()),
            RANK=str(here.rank),
            WORLD_SIZE=str(here.world_size),
            LOCAL_RANK=str(here.local_rank),
            LOCAL_WORLD_SIZE=str(here.local_size),
        )
    hidden = _take_accelerate_settings()
    if backend != "mpi":
        names = os.environ.keys() & chain(*MPI_VARIABLES)
        hidden |= {name: os.environ.pop(name) for name in names}
    if card is not None and "LOCAL_RANK" in os.environ:  # They take it for the GPU's index.
        hidden["LOCAL_RANK"], os.environ["LOCAL_RANK"] = os.environ["LOCAL_RANK"], str(card)
    try:
        yield
    finally:
        _take_accelerate_settings()  # Accelerate sets some itself, which would mislead a later run
        os.environ.update(hidden)


def _take_accelerate_settings() -> dict[str, str]:
    names = list(filter(_ACCELERATE_SETTINGS.match, os.environ))
    return {name: os.environ.pop(name) for name in names}


def _job_port() -> int:
    """The same on all ranks of a job, and seldom that of another job on the node."""
    job = repr([os.environ.get(name) for name in _JOB_NAMES])
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _first_host(here: Place) -> str:
    if here.local_size == here.world_size:
        return "127.0.0.1"
    # mpirun starts its daemons with srun, so its ranks see a step that is not theirs.
    if os.environ.get("SLURM_STEP_NODELIST") and "OMPI_COMM_WORLD_RANK" not in os.environ:
        return first_slurm_host(os.environ["SLURM_STEP_NODELIST"])
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # the latter: it finds no MPI library
        raise UserError(
            f"this is one of {here.world_size} ranks on several nodes, and MASTER_ADDR does not "
            "say where they meet. Set it to the first node's address (with `mpirun -x`, or in "
            ".deepspeed_env), or run `pip install mpi4py`."
        ) from None
    host = MPI.COMM_WORLD.bcast(socket.gethostname())
    MPI.Finalize()  # At exit, it would make a rank that has failed wait for the others.
    return str(host)


def first_slurm_host(hosts: str) -> str:
    """`rack[2-3]-gpu[07-09,12],login` begins with `rack2-gpu07`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]
