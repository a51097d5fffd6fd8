"""The GPU's step, on the CPU: read a step late, without an engine, with its own gradient buffer."""

import signal
from functools import partial

import pytest

from tests.support import faults, launch, runs, steps, tiny

SLOW = pytest.mark.slow
IN_ORDER = ("--train_sampling_strategy", "sequential")
REPORT = "hfgpt2.training.engine.step_report"


def split(ranks, accumulation=2):
    size = runs.GLOBAL_BATCH // (ranks or 1) // accumulation
    return "--per_device_train_batch_size", size, "--gradient_accumulation_steps", accumulation


@pytest.mark.parametrize(
    ("engine", "ranks", "before"),
    [
        ("zero2", None, steps.as_on_a_card),
        ("zero2", 2, steps.as_on_a_card),
        ("none", 2, steps.as_on_a_card),
        ("none", None, steps.late),
        pytest.param("zero1", 2, steps.as_on_a_card, marks=SLOW),
        pytest.param("baseline", 2, steps.late, marks=SLOW),
        pytest.param("zero3", 2, steps.late, marks=SLOW),
    ],
)
def test_follows_a_plain_loop_and_reads_nothing_early(
    model_dir, text_file, tmp_path, engine, ranks, before
):
    out, more = tmp_path / "out", ("--deepspeed", engine, *split(ranks), *IN_ORDER)
    words = runs.flags(model_dir, text_file, out, *more)
    launch.run(*words, ranks=ranks, before=partial(before, partial(steps.trace, tmp_path))).ok()
    runs.assert_follows_plain_loop(out, model_dir, text_file)
    assert runs.history(out, "step")[: runs.STEPS] == list(range(1, runs.STEPS + 1))
    rates = [runs.RATE * (1 - step / runs.STEPS) for step in range(runs.STEPS)]
    assert runs.history(out, "learning_rate") == pytest.approx(rates)
    if engine in ("baseline", "zero3"):
        return
    steady = steps.traced_steps(tmp_path)[3:-1]
    assert len(steady) == runs.STEPS - 4
    for events in steady:
        # DeepSpeed reads its own overflow flag, when it runs.
        reads = [(n, by) for n, (what, by) in enumerate(events) if what == "read"]
        ((read_at, by),) = [read for read in reads if not (ranks and "deepspeed" in read[1])]
        kinds = [what for what, _ in events]
        assert by == REPORT and kinds[:read_at].count("forward") == 2
        assert "update" not in kinds[:read_at] and "update" in kinds
        small = [
            by
            for what, by in events
            if what == "collective" and by != "hfgpt2.training.engine.step"
        ]
        assert small == ([REPORT] if ranks else [])


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=SLOW)])
def test_without_the_engine_the_run_is_the_engines(model_dir, text_file, tmp_path, precision):
    more = ("--deepspeed", "zero2", "--precision", precision, *split(None), "--do_eval")

    def run(name, *flags):
        words = runs.flags(model_dir, text_file, tmp_path / name, *more, *flags)
        return launch.run(*words, before=partial(steps.late, steps.skip_engine)).ok().stderr

    assert "without DeepSpeed's engine" in run("plain")
    assert "without DeepSpeed's engine" not in run("engine", "--keep_deepspeed_engine")
    plain, engine = (runs.trajectory(tmp_path / name) for name in ("plain", "engine"))
    assert plain.losses == pytest.approx(engine.losses, abs=2e-3)
    assert plain.norms == pytest.approx(engine.norms, rel=0.02)
    for name, start in runs.weights(model_dir).items():
        change = (engine.weights[name] - start).norm()
        assert (plain.weights[name] - engine.weights[name]).norm() < 0.1 * change, name
    assert (weight := plain.weights["transformer.wte.weight"]).ne(weight.bfloat16()).any()


@pytest.mark.parametrize(
    ("precision", "optim"),
    [
        ("bf16", "adamw_torch_fused"),
        ("fp32", "adamw_torch"),
        pytest.param("fp32", "adamw_torch_fused", marks=SLOW),
        pytest.param("bf16", "sgd", marks=SLOW),
    ],
)
def test_as_on_the_engine_a_non_finite_gradient_skips_its_update(
    model_dir, text_file, tmp_path, precision, optim
):
    more = ("--deepspeed", "zero2", "--precision", precision, "--optim", optim, "--max_steps", 6)
    before = partial(steps.late, steps.skip_engine, partial(steps.overflow_at, 4))
    done = launch.run(*runs.flags(model_dir, text_file, tmp_path, *more), before=before).ok()
    assert "step 4 made no update" in done.stderr
    rates = [runs.RATE * (1 - updates / 6) for updates in (0, 1, 2, 3, 3, 4)]
    assert runs.history(tmp_path, "learning_rate") == pytest.approx(rates)


def test_overflows_that_are_read_late_keep_the_schedule_and_resume_exactly(
    dropout_model, text_file, tmp_path
):
    scaling = {"initial_scale_power": 20, "hysteresis": 1, "loss_scale_window": 1}
    config = {"zero_optimization": {"stage": 2}, "fp16": scaling}
    more = ("--deepspeed", runs.write_json(tmp_path / "ds.json", config), "--precision", "fp16")

    def run(name, *flags, before=steps.as_on_a_card):
        out = tmp_path / name
        words = runs.flags(dropout_model, text_file, out, *more, "--max_steps", 14, *flags)
        launch.run(*words, before=before).ok()
        state = launch.read_json(out / "checkpoint-14" / "run_state.json")
        return runs.history(out, "learning_rate"), state["skipped_steps"], state["loss_scaler"]

    whole = run("whole", "--save_steps", 7)
    assert 3 < whole[1] < 14
    assert whole == run("engine", before=faults.allow_fp16)
    assert whole == run("resumed", "--resume_from_checkpoint", tmp_path / "whole" / "checkpoint-7")
    assert runs.same_weights(tmp_path / "whole", tmp_path / "resumed")


@pytest.fixture(scope="module")
def steep_model(tmp_path_factory, tokenizer):
    """Its gradients overflow at the default loss scale, as pretrained GPT-2's do."""
    folder, model = tmp_path_factory.mktemp("steep"), tiny.gpt2()
    model.transformer.ln_f.weight.data *= 80  # 50 would leave the found scale no margin
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "before",
    [
        steps.as_on_a_card,
        faults.allow_fp16,
        pytest.param(partial(faults.scale_losses_without_deepspeed, 16), marks=SLOW),
    ],
    ids=["no engine", "engine", "accelerate"],
)
def test_the_first_fp16_step_finds_its_scale_and_no_update_is_lost(
    steep_model, text_file, tmp_path, before
):
    engine = "none" if isinstance(before, partial) else "zero2"
    more = ("--deepspeed", engine, "--precision", "fp16", *split(None))
    done = launch.run(*runs.flags(steep_model, text_file, tmp_path, *more), before=before).ok()
    assert "since 65536 overflows" in done.stderr
    assert launch.read_json(tmp_path / "all_results.json")["train_skipped_steps"] == 0


@pytest.mark.parametrize("save_steps", [3, 5])
def test_a_non_finite_step_reaches_no_checkpoint(model_dir, text_file, tmp_path, save_steps):
    """Step 5 is the first bad one: once a save is due with it, and once just after it."""
    poison = partial(faults.poison_weights_after_step, 4)
    words = runs.flags(model_dir, text_file, tmp_path, "--save_steps", save_steps)
    done = launch.run(*words, before=partial(steps.late, poison))
    assert done.code == 1 and "the loss is nan at step 5" in done.stderr
    saved = [path.name for path in tmp_path.glob("checkpoint-*")]
    assert saved == ([] if save_steps == 5 else ["checkpoint-3"])


def test_a_signal_to_one_rank_stops_both_and_the_run_resumes_exactly(
    dropout_model, text_file, tmp_path
):
    def run(name, *changes):
        more = ("--deepspeed", "zero2", *split(2))
        words = runs.flags(dropout_model, text_file, tmp_path / name, *more)
        return launch.run(*words, ranks=2, before=partial(steps.as_on_a_card, *changes))

    stopped = run("stopped", partial(faults.signal_after_step, 4, signal.SIGTERM, 1))
    assert stopped.code == 128 + signal.SIGTERM and "after step 6" in stopped.stderr
    failed = run("stopped", partial(steps.fail_reading_at, 10, 1))
    failed.refused("the data ran dry")
    assert (tmp_path / "stopped" / "checkpoint-9").is_dir()
    run("stopped").ok(), run("whole").ok()
    assert runs.same_weights(tmp_path / "stopped", tmp_path / "whole")
    assert runs.history(tmp_path / "stopped", "loss") == runs.history(tmp_path / "whole", "loss")


@SLOW
def test_after_a_signal_slow_steps_take_no_more_than_they_did(model_dir, text_file, tmp_path):
    signalled = partial(faults.signal_after_step, 4, signal.SIGTERM, 1)
    before = partial(steps.late, partial(steps.read_late, 0), signalled)
    done = launch.run(
        *runs.flags(model_dir, text_file, tmp_path, *split(2)), ranks=2, before=before
    )
    assert "after step 4" in done.stderr


@SLOW
def test_a_time_budget_and_timed_saves_work_late(model_dir, text_file, tmp_path):
    more = ("--max_steps", 10**6, "--time_budget", "25s", "--save_minutes", 0.02, *split(2))
    words = runs.flags(model_dir, text_file, tmp_path, *more)
    done = launch.run(*words, ranks=2, before=steps.late).ok()
    taken = launch.read_json(tmp_path / "all_results.json")["train_steps"]
    assert runs.history(tmp_path, "step")[:taken] == list(range(1, taken + 1))
    assert taken > 10 and done.stderr.count("Saved ") > 1
