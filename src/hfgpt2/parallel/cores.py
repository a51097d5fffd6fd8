"""How many of the host's cores one rank may keep busy."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

THREADS = "OMP_NUM_THREADS"
_FROM_TORCHRUN = "TORCHELASTIC_RUN_ID"
# With these, OpenMP ties the main thread to one core, and its affinity says nothing of the rest.
_PINNING = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}


def is_torchruns_default() -> bool:
    """Whether torchrun gave its ranks one thread each, which nobody had asked it for."""
    if os.environ.get(THREADS) != "1" or _FROM_TORCHRUN not in os.environ:
        return False
    with suppress(psutil.Error):
        parent, handed_on = psutil.Process().parent(), psutil.Process().environ()
        # A process's environment reads as it was at its start. A script may lie in between.
        while parent and handed_on.get(THREADS) == "1":
            handed_on = parent.environ()
            if _FROM_TORCHRUN not in handed_on:
                return THREADS not in handed_on
            parent = parent.parent()
    return False


def cores_of_a_rank(local_ranks: int, root: Path = Path("/")) -> int:
    """An equal share of the launcher's cores, unless the launcher has bound this rank to fewer."""
    own, launchers = _affinities()
    shares = [_physical_cores(own | launchers, root) / local_ranks]
    shares += [quota / local_ranks for quota in _quotas(root)]
    if not _PINNING & os.environ.keys():
        shares.append(_physical_cores(own, root))
    return max(1, int(min(shares)))


def _affinities() -> tuple[set[int], set[int]]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1)), set()
    with suppress(OSError):
        return os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
    return os.sched_getaffinity(0), set()


def _physical_cores(cpus: set[int], root: Path) -> int:
    """The threads of one core share its arithmetic units."""
    folders = (root / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in cpus)
    with suppress(OSError):
        return len({(folder / "thread_siblings_list").read_text() for folder in folders})
    return len(cpus)


def _quotas(root: Path) -> Iterable[float]:
    """The cores' worth of time that a container allows. More threads than that stall each other."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (
                    int(n) for name in names for n in (folder / name).read_text().split()
                )
                if quota > 0:
                    yield quota / period
