import errno
import fcntl
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hfgpt2.data.store.cache import DataCache
from hfgpt2.errors import RunError
from hfgpt2.storage import lease


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "SETTLING_SECONDS", 0.01)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.01)


def no_locks(*_):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [lambda *_: None, no_locks], ids=["node-local", "none"])
def test_nodes_take_turns_whatever_their_locks(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    together = threading.Barrier(3)

    def node(name):
        together.wait()
        with DataCache(tmp_path).entry("tokens") as path:
            for _ in range(3):
                with path.open("a") as file:
                    file.write(name)
                time.sleep(0.01)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(node, "abc"))
    written = (tmp_path / "tokens").read_text()
    assert all(name * 3 in written for name in "abc")
    assert not list(tmp_path.glob("*.lease"))


def test_a_holder_keeps_changing_its_lease(tmp_path):
    with lease.leased(tmp_path / "lease", pytest.fail):
        first, deadline = (tmp_path / "lease").read_bytes(), time.monotonic() + 60
        while (tmp_path / "lease").read_bytes() == first:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize("is_here", [True, False])
def test_a_dead_holders_lease_is_taken_over(tmp_path, monkeypatch, is_here):
    monkeypatch.setattr(lease, "ABANDONED_SECONDS", 0.05)
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        holder = {"machine": lease._machine() if is_here else ["other"], "pid": dead.pid}
    (tmp_path / "lease").write_text(json.dumps(holder | {"key": "long" * 50}) + "\n")
    waits = []
    with lease.leased(tmp_path / "lease", lambda: waits.append(1)):
        assert len(waits) == (not is_here)
    assert not list(tmp_path.iterdir())


def test_a_holder_that_was_taken_over_says_so(tmp_path):
    with pytest.raises(RunError, match="took over"), lease.leased(tmp_path / "lease", pytest.fail):
        (tmp_path / "lease").write_text("another\n")
    assert (tmp_path / "lease").exists()
