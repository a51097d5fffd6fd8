"""The allocator is for a whole process, so each case runs in one of its own."""

import platform
import random
import resource
import shutil

import psutil
import pytest
import torch

from hfgpt2.kernels.native.pages import recycle_pages
from tests.support import launch

MIB = 2**20
pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("g++"), reason="needs Linux and g++"
)


def tensors_of_changing_sizes():
    older = torch.full((8 * MIB,), 7, dtype=torch.uint8)
    recycle_pages()
    chance, alive, most = random.Random(0), {}, 0
    resident = psutil.Process().memory_info().rss
    for mark in range(1, 250):
        alive[mark] = torch.full((chance.randrange(40 * MIB),), mark, dtype=torch.uint8)
        most = max(most, sum(tensor.nbytes + 2 * MIB for tensor in alive.values()))
        if len(alive) > 5:
            oldest = chance.choice(list(alive))
            assert alive.pop(oldest).aminmax() == (oldest, oldest)
    assert psutil.Process().memory_info().rss - resident < most + 20 * MIB
    assert older.resize_(32 * MIB)[: 8 * MIB].aminmax() == (7, 7)


def a_second_step_of_other_shapes():
    recycle_pages()
    first = [torch.ones(4 * MIB) for _ in range(16)]
    del first
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    second = torch.ones(64 * MIB)
    # Even with huge pages, fresh memory would fault 128 times.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 32
    assert second.aminmax() == (1, 1)


def too_much():
    recycle_pages()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(2**60, dtype=torch.uint8)
    assert torch.ones(MIB).sum() == MIB


@pytest.mark.parametrize(
    "case", [tensors_of_changing_sizes, a_second_step_of_other_shapes, too_much]
)
def test_in_a_process(case):
    launch.run("--version", before=case).ok()


def test_without_a_compiler_it_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    recycle_pages()
    assert "needs g++" in caplog.text
