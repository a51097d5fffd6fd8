"""Under the real launcher, no rank outlives the death of another or of the launcher."""

import time
from types import SimpleNamespace

import pytest

from hfgpt2.parallel import launcher
from tests.support import launch, runs


@pytest.mark.parametrize("victim", ["launcher", "rank"])
def test_the_others_end(model_dir, text_file, tmp_path, victim):
    words = runs.flags(model_dir, text_file, tmp_path, "--deepspeed", "zero2", "--max_steps", 10**6)
    with launch.Launched(words, ranks=2) as run:
        run.wait_for(lambda: "step 2:" in run.read() or run.has_ended())
        assert not run.has_ended(), run.read()
        # DeepSpeed's outer process does not pass SIGTERM on.
        run.launcher.terminate() if victim == "launcher" else run.ranks()[1].kill()
        run.wait_for(run.has_ended)
    assert len(list(tmp_path.glob("checkpoint-*"))) == (victim == "launcher")


def test_a_rank_that_torchrun_restarted_counts_from_its_own_start(monkeypatch):
    monkeypatch.setattr(launcher, "_launchers", lambda: [SimpleNamespace(create_time=lambda: 1)])
    assert launcher.launch_time() == 1
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert 1 < launcher.launch_time() < time.time()
