import os
import subprocess
import sys

import pytest
import torch

from hfgpt2.parallel import cores, ranks

ALL = set(range(32))  # 16 cores of two threads each


@pytest.fixture
def host(tmp_path, monkeypatch):
    def share(local_ranks, own=ALL, launchers=ALL, files=None):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        siblings = {topology.format(cpu): f"{cpu % 16},{cpu % 16 + 16}" for cpu in ALL}
        for name, text in (siblings | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: launchers if pid else own)
        return cores.cores_of_a_rank(local_ranks, tmp_path)

    for name in cores._PINNING:
        monkeypatch.delenv(name, raising=False)
    return share


def test_ranks_share_the_cores_that_they_may_use(host, monkeypatch):
    assert [host(count) for count in (1, 3, 8, 32)] == [16, 5, 2, 1]
    job, socket, pair = set(range(4)), set(range(8)), {0, 1, 16, 17}
    assert host(2, job, job) == 2
    assert host(4, socket) == 4  # with one other rank
    assert host(2, pair) == 2  # its own already
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    assert host(1, {0}) == 16


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/pod/box", {"pod/cpu.max": "650000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/x", {"cpu.cfs_quota_us": 400000, "cpu.cfs_period_us": 100000}, 2),
        ("4:cpu,cpuacct:/", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_a_containers_quota_is_shared_too(host, line, files, expected):
    folder = f"sys/fs/cgroup/{line.split(':')[1]}"
    named = {f"{folder}/{name}": text for name, text in files.items()}
    assert host(2, files=named | {"proc/self/cgroup": line}) == expected


def torchrun_is_found(asked, script):
    """A stand-in sets the two variables as torchrun does, and starts the rank through a script."""
    rank = "from hfgpt2.parallel import cores; print(cores.is_torchruns_default())"
    launcher = (
        "import os, subprocess, sys; os.environ.setdefault('OMP_NUM_THREADS', '1'); "
        "subprocess.run(sys.argv[1:], env=os.environ | {'TORCHELASTIC_RUN_ID': 'none'})"
    )
    command = [sys.executable, "-c", launcher, "sh", "-c", script, sys.executable, rank]
    environment = {name: value for name, value in os.environ.items() if name != cores.THREADS}
    return subprocess.check_output(command, env=environment | asked, text=True) == "True\n"


@pytest.mark.parametrize("script", ['exec "$0" -c "$1"', '"$0" -c "$1"; true'])
def test_torchruns_one_thread_is_told_from_the_users(script):
    assert torchrun_is_found({}, script)
    assert not torchrun_is_found({cores.THREADS: "1"}, script)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("given", "is_torchruns", "expected"), [(None, False, [6]), ("1", True, [6]), ("1", False, [])]
)
def test_joining_sets_the_threads_unless_the_user_has(
    monkeypatch, device, given, is_torchruns, expected
):
    threads = []
    monkeypatch.setattr(os, "environ", {cores.THREADS: given} if given else {})
    monkeypatch.setattr(cores, "cores_of_a_rank", lambda _: 6)
    monkeypatch.setattr(cores, "is_torchruns_default", lambda: is_torchruns)
    monkeypatch.setattr(torch, "get_num_threads", lambda: int(given or 48))
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    with ranks.joined(device, use_deepspeed=False, backend=None, timeout_seconds=1):
        assert threads == expected
