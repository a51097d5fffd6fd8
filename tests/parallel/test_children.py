import sys

import pytest
import torch

from hfgpt2.parallel.children import Outcome, run_on_every_rank
from hfgpt2.parallel.ranks import Ranks

ALONE = Ranks(0, 1, torch.device("cpu"))


def run(code, ranks=ALONE):
    return run_on_every_rank([sys.executable, "-c", code], ranks, {"GREETING": "hello"})


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("print('out of memory is only mentioned')", Outcome.DONE),
        ("1 / 0", Outcome.FAILED),
        ("raise SystemExit(2)", Outcome.BAD_INPUT),
        ("raise RuntimeError('CUDA out of memory.')", Outcome.OUT_OF_MEMORY),
        ("import signal; signal.raise_signal(signal.SIGKILL)", Outcome.KILLED),
    ],
)
def test_outcomes(code, outcome):
    assert run(code) == outcome


def test_output_goes_to_standard_error(capsys):
    run("import os; print(os.environ['GREETING'])")
    assert tuple(capsys.readouterr()) == ("", "hello\n")


def test_a_child_is_ended_when_another_ranks_child_fails(tmp_path):
    class BesideAFailure(Ranks):
        def max(self, *values):
            return [Outcome.OUT_OF_MEMORY]

    ranks = BesideAFailure(0, 1, torch.device("cpu"))
    late = tmp_path / "late"
    assert (
        run(f"import time; time.sleep(30); open({str(late)!r}, 'w')", ranks)
        == Outcome.OUT_OF_MEMORY
    )
    assert not late.exists()
