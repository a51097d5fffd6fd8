"""Plans made in the test's own process, which is all that `hfgpt2 plan` needs."""

from contextlib import contextmanager
from unittest import mock

from hfgpt2.commands.plan import make_report
from hfgpt2.planning import cluster
from hfgpt2.planning.cards import GIB
from hfgpt2.settings import hardware


@contextmanager
def fixed_host():
    """Two cores without bf16, and 32 GiB: the planner reads all three from its host."""
    has_bf16 = hardware.has_bf16
    with (
        mock.patch.object(hardware, "has_bf16", lambda kind: kind != "cpu" and has_bf16(kind)),
        mock.patch.object(cluster.psutil, "cpu_count", return_value=2),
        mock.patch.object(cluster, "host_memory_bytes", return_value=32 * GIB),
    ):
        yield


def report(*words):
    """Strings are split into words; anything else is one word."""
    argv = [part for word in words for part in (word.split() if type(word) is str else [str(word)])]
    with fixed_host():
        return make_report(argv)[0]


def setup(*words):
    return report(*words).given.setup
