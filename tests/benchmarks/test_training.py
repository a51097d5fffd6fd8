import json
import sys
from dataclasses import asdict, replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.training import runner
from benchmarks.training.__main__ import build_parser
from benchmarks.training.cases import Case, Shape, plan
from benchmarks.training.report import render
from hfgpt2.settings.resolve import resolve_settings
from tests.support import tiny

CASE = Case("speed", "stock", Shape(), "fp32", dropout=0.1, batch=2, length=1024, steps=3)


def record(side, hardware="CPU: one", **figures):
    ceilings = {"fp32": {"flops": 1024 * Shape().flops_per_token(1024), "back_end": "any"}}
    machine = {"hardware": hardware, "versions": {}, "ceilings": ceilings}
    usual = {"startup_seconds": 5, "first_step_seconds": 20, "peak_memory_bytes": 2**31}
    return {"case": asdict(replace(CASE, side=side)), "machine": machine, **usual, **figures}


def test_the_flop_count_is_pytorchs_less_half_of_attention():
    model = tiny.gpt2(attn_implementation="eager")
    ids = torch.zeros(1, 64, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    attention = counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    shape = Shape(layers=2, width=32, heads=2, vocabulary=tiny.VOCAB)
    assert 64 * shape.flops_per_token(64) == counter.get_total_flops() - attention // 2


def test_sides_alternate():
    flags = "--parts speed --sides ours stock --dropouts 0 --rounds 2"
    cases = plan(build_parser().parse_args(flags.split()), ["fp32"])
    assert [case.side for case in cases] == ["ours", "stock", "stock", "ours"]


def test_our_side_gets_the_cases_settings(tmp_path):
    (tmp_path / "train.bin").write_bytes(bytes(64))
    words = runner.command(replace(CASE, side="ours", dropout=0.0), tmp_path, tmp_path / "out")
    settings = resolve_settings(words[words.index("--do_train") :])
    assert (settings.zero_stage, settings.precision) == (2, "fp32")
    assert list(settings.model.overrides.values()) == ["0.0"] * 3
    assert (settings.trainer["max_steps"], settings.trainer["do_eval"]) == (4, False)


def test_the_warm_up_step_is_kept_apart(tmp_path):
    steps = [{"train_seconds": seconds, "peak_memory_bytes": 7} for seconds in (10, 12, 15)]
    history = [*steps, {"train_seconds": 15, "train_loss": 1.0}]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    (tmp_path / "all_results.json").write_text('{"startup_seconds": 4}')
    figures = runner.read_figures(tmp_path)
    assert (figures["first_step_seconds"], figures["step_seconds"]) == (10, [2, 3])


def test_the_report_gives_medians_ratios_and_failures():
    text = render(
        [
            record("stock", step_seconds=[16, 16, 32]),
            record("ours", step_seconds=[2, 4, 8]),
            record("trl", failure="out of memory"),
        ]
    )
    assert "| 512 (256 to 1,024) | 4.00 | 50% | 2.00 | 5.0 | 16.0 | 1, 3 |" in text
    assert "fused AdamW): out of memory |" in text
    assert "nothing about a GPU" in text


def test_a_ratio_never_spans_two_machines():
    text = render(
        [record("stock", step_seconds=[16]), record("ours", "GPU: other", step_seconds=[4])]
    )
    assert "| 512 |  | 50% |" in text


def test_a_side_that_is_killed_or_fills_memory_is_a_finding(tmp_path, monkeypatch):
    def run(code):
        return runner.run([sys.executable, "-c", code], tmp_path / "log.txt")

    assert run("import signal; signal.raise_signal(9)") == "killed, probably for memory"
    monkeypatch.setattr(runner, "MEMORY_FLOOR_BYTES", float("inf"))
    assert run("import time; time.sleep(30)") == "out of memory"
