import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hfgpt2.commands import compare
from hfgpt2.errors import RunError, UserError
from hfgpt2.parallel.children import Outcome
from hfgpt2.reports.comparison import CHARTS

SECONDS_AN_EPOCH = {"baseline": 50.0, "stock": 40.0, "optimized": 10.0}


def write_run(folder):
    """One and a half epochs of 1,000 tokens."""
    seconds = SECONDS_AN_EPOCH[folder.name]
    figures = {"tokens_per_second": 1000 / seconds, "peak_memory_bytes": seconds * 2**30 / 10}
    history = [{"step": 0, "epoch": 0, "eval_loss": 4.0}]
    for step, epoch in (4, 1.0), (6, 1.5):
        place = {"step": step, "epoch": epoch}
        history += [place | figures | {"loss": 3.0, "train_seconds": seconds * epoch}]
        history += [place | {"eval_loss": 4 - epoch}]
    results = {
        "eval_loss": 2.5,
        "train_steps": 6,
        "train_tokens": 1500,
        "train_tokens_per_second": figures["tokens_per_second"],
        "peak_memory_bytes": figures["peak_memory_bytes"],
    }
    folder.mkdir(exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    (folder / "all_results.json").write_text(json.dumps(results))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Compare, with stand-ins for the training runs. `run.started` names those that began."""

    def run(*flags, **outcomes):
        def train(command, ranks, env):
            folder = Path(next(w for w in command if w.startswith("--output_dir=")).split("=")[1])
            run.started.append(folder.name)
            assert "secret" not in " ".join(command)
            if folder.name not in outcomes:
                write_run(folder)
            return outcomes.get(folder.name, Outcome.DONE)

        monkeypatch.setattr(compare, "run_on_every_rank", train)
        compare.main(["--output_dir", str(tmp_path / "out"), "--token", "secret", *flags])

    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run.started = []
    return run


def test_the_headline_is_against_stock(run, tmp_path, capsys):
    run()
    table = capsys.readouterr().out
    assert table == (tmp_path / "out" / "comparison.md").read_text()
    assert "4.00 times the throughput, 75% less time, 75% less memory" in table
    assert "| Time per epoch (s) | 50.0 | 40.0 | 10.0 | 75% less | 80% less |" in table
    assert "| Validation loss | 2.5000 | 2.5000 | 2.5000 | +0.0000 | +0.0000 |" in table
    stock = json.loads((tmp_path / "out" / "comparison.json").read_text())["setups"]["stock"]
    assert [epoch.get("seconds") for epoch in stock["epochs"]] == [None, 40, 20]


def test_running_out_of_memory_loses_nothing_else(run, capsys):
    run("--json", stock=Outcome.OUT_OF_MEMORY)
    setups = json.loads(capsys.readouterr().out)["setups"]
    assert setups["stock"] == {"failure": "it ran out of memory"}
    assert (setups["baseline"]["epoch_seconds"], setups["optimized"]["epoch_seconds"]) == (50, 10)


def test_another_failure_is_an_error_after_the_report(run, capsys):
    with pytest.raises(RunError, match="the baseline run"):
        run(baseline=Outcome.FAILED)
    assert "| 40.0 | 10.0 | 75% less | - |" in capsys.readouterr().out


def test_bad_input_fails_once_and_leaves_no_folder(run, tmp_path):
    with pytest.raises(SystemExit) as stopped:
        run(optimized=Outcome.BAD_INPUT)
    assert (stopped.value.code, run.started) == (2, ["optimized"])
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_not_overwritten_unasked(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        run()
    assert run.started == []
    run("--overwrite_output_dir")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_two_real_ranks_train_all_three_on_the_same_batches(model_dir, text_file, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2"]
    meeting = [
        "--rdzv_backend",
        "c10d",
        "--rdzv_endpoint",
        "127.0.0.1:0",
        "--local_addr",
        "127.0.0.1",
    ]
    flags = {
        "model_name_or_path": model_dir,
        "train_file": text_file,
        "output_dir": tmp_path / "out",
        "deepspeed": "zero2",
        "precision": "fp32",
        "use_cpu": True,
        "block_size": 32,
        "max_train_samples": 16,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "sample_tokens": 4,
        "json": True,
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    done = subprocess.run(
        [*launcher, *meeting, "-m", "hfgpt2", "compare", *words],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    report = json.loads(done.stdout)
    baseline, *others = report["setups"].values()
    losses = [epoch["eval_loss"] for epoch in baseline["epochs"]]
    assert len(losses) == 3 and losses[2] < losses[0] - 0.3
    for figures in others:
        assert [epoch["eval_loss"] for epoch in figures["epochs"]] == pytest.approx(
            losses, abs=1e-4
        )
        assert (figures["train_steps"], figures["train_tokens"]) == (8, baseline["train_tokens"])
        assert figures["generation_tokens_per_second"] > 0
    assert report["ranks"] == 2
    assert all((tmp_path / "out" / chart).exists() for chart in CHARTS)
