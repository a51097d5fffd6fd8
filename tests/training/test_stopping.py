"""Whatever stops a run whose state is sound, it saves first; and a lost log stops nothing."""

import shutil
import signal
import sys
from functools import partial

import pytest
import torch
from transformers import TrainerCallback

from hfgpt2.errors import UserError
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.training.stopping import Interrupted, StopRequest
from tests.support import faults, launch, runs
from tests.support.hub import LoopbackHub

ALONE = Ranks(0, 1, torch.device("cpu"))


def checkpoints(out):
    return sorted(path.name for path in out.glob("checkpoint-*"))


@pytest.fixture
def words(model_dir, text_file, tmp_path):
    return runs.flags(model_dir, text_file, tmp_path, "--train_sampling_strategy", "sequential")


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
@pytest.mark.parametrize("is_ignored", [False, True], ids=["default", "as under nohup"])
def test_other_fatal_signals_ask_for_a_stop(number, is_ignored):
    earlier = signal.signal(number, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
    stop = StopRequest(ALONE)
    try:
        with stop.listening():
            assert signal.getsignal(number) != signal.SIG_DFL
            signal.raise_signal(number)
    finally:
        signal.signal(number, earlier)
    if is_ignored:
        stop.check()
    else:
        with pytest.raises(Interrupted, match=number.name):
            stop.check()


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(1, marks=pytest.mark.slow)])
def test_a_signal_that_also_ends_the_logs_reader(words, tmp_path, number):
    done = launch.run(*words, before=partial(faults.lose_log_after_step, 3, "pipe", number))
    assert (done.code, checkpoints(tmp_path)) == (128 + number, ["checkpoint-3"])


def fill_unbuffered_log(join):
    join()
    sys.stdout.reconfigure(line_buffering=True)
    faults.lose_log_after_step(3, "full")


def test_a_full_disk_under_the_log_costs_only_the_log(
    words, model_dir, text_file, tmp_path, tmp_path_factory
):
    with LoopbackHub() as hub:
        fill = partial(fill_unbuffered_log, hub.joining(tmp_path_factory.mktemp("home")))
        done = launch.run(*words, "--push_to_hub", "--hub_model_id", "mine", before=fill)
    assert "model.safetensors" in hub.files("tester/mine")
    assert done.code == 1  # The results could not be printed.
    assert launch.read_json(tmp_path / "run.json")["status"] == "finished"
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)


@pytest.mark.parametrize(
    "more", [(), pytest.param(("--eval_steps", 3, "--deepspeed", "zero3"), marks=pytest.mark.slow)]
)
def test_a_data_error_on_one_rank_saves_on_all(words, model_dir, text_file, tmp_path, more):
    words += ["--per_device_train_batch_size", 2, "--validation_file", text_file, *more]
    words += ["--max_eval_samples", 8]
    done = launch.run(*words, ranks=2, before=partial(faults.cut_tokens_after_step, 3, rank=1))
    assert done.code == 1 and "Traceback" not in done.stderr, done.stderr
    (saved,) = checkpoints(tmp_path)
    step = saved.removeprefix("checkpoint-")
    assert "rank 1: " in done.stderr and f"The run is saved at step {step}." in done.stderr
    assert f"step {step}:" in done.stderr and int(step) >= 3
    launch.run(*words, ranks=2).ok()
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)


def test_bad_data_keeps_its_exit_code():
    def batches():
        yield 1
        raise UserError("bad row.")

    stop = StopRequest(ALONE)
    assert list(stop.until_failure(batches())) == [1]
    with pytest.raises(Interrupted) as caught:
        stop.check()
    error = stop.explained(caught.value, 7)
    assert isinstance(error, UserError) and error.exit_code == 2
    assert str(error) == "bad row. The run is saved at step 7."


class FailingCallback(TrainerCallback):
    def on_train_begin(self, args, *_, **__):
        print(f"private: {args.hub_private_repo}")

    def on_log(self, *_, **__):
        raise OSError(28, "No space left on device")

    on_train_end = on_log


def install_tracker():
    from transformers import integrations
    from transformers.integrations import integration_utils

    integration_utils.INTEGRATION_TO_CALLBACK["trackio"] = FailingCallback
    integrations.get_available_reporting_integrations = lambda: ["trackio"]


def test_a_tracker_is_told_to_be_private_and_may_fail(words):
    done = launch.run(*words, "--max_steps", 2, "--report_to", "trackio", before=install_tracker)
    assert done.ok().stderr.count("Failing failed") == 1
    assert "private: True" in done.stderr


def test_a_run_on_a_bucket_saves_prunes_and_resumes(words, model_dir, text_file, tmp_path):
    words += ["--save_steps", 2, "--save_total_limit", 1]
    done = launch.run(*words, before=stop_on_a_bucket)
    assert "cannot rename folders" in done.stderr and checkpoints(tmp_path) == ["checkpoint-5"]
    shutil.copytree(model_dir, tmp_path / "checkpoint-8")
    launch.run(*words, before=faults.mount_bucket).ok()
    assert checkpoints(tmp_path) == ["checkpoint-10", "checkpoint-8.kept"]
    assert not list(tmp_path.glob(".*hfgpt2*"))
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)


def stop_on_a_bucket():
    faults.mount_bucket()
    faults.signal_after_step(5, signal.SIGTERM)


def test_a_command_that_would_start_over_is_not_recommended(words):
    stop = partial(faults.signal_after_step, 1, signal.SIGTERM)
    done = launch.run(*words, "--resume_from_checkpoint", "false", before=stop)
    assert "the same command, but without --resume_from_checkpoint, to go on" in done.stderr
