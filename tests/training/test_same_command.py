"""The same command goes on, from the newest checkpoint, and never trains twice."""

import os
import shlex
import shutil
import signal
from functools import partial

import pytest

from hfgpt2.errors import UserError
from hfgpt2.reports import comparison
from hfgpt2.storage.run_files import splits_without_run_files, without_run_files
from hfgpt2.training.reporting.results import write_results
from hfgpt2.training.resume import identity, in_place, output_folder
from tests.support import faults, launch, runs, saved, tiny
from tests.support.hub import CHECKPOINTS, LoopbackHub

SHORT = ("--max_steps", 2)


def test_a_trackers_files_do_not_make_the_folder_someone_elses(tmp_path):
    (tmp_path / "runs" / "Dec26").mkdir(parents=True)
    (tmp_path / "runs" / "Dec26" / "events.out.tfevents.1.node").touch()
    with output_folder.claimed(tmp_path, overwrite=False):
        (tmp_path / "runs" / "notes.txt").touch()
    with pytest.raises(UserError, match="not empty"):
        output_folder.claimed(tmp_path, overwrite=False).__enter__()


def test_what_a_run_wrote_is_not_data(tmp_path):
    from datasets import load_dataset_builder

    def splits(folder):
        found = load_dataset_builder(folder).config.data_files
        return {str(name): list(files) for name, files in found.items()}

    out = saved.model_folder(tmp_path / "out")
    saved.checkpoint(out, 3)
    runs.write_json(out / "run.json", saved.record(identity={}, files=["README.md"]))
    (tmp_path / "other").mkdir()
    data = [tmp_path / "a.txt", out / "kept.txt"]
    theirs = [tmp_path / "other" / "run.json", tmp_path / "other" / "config.json"]
    for file in (*data, *theirs, out / "README.md", out / "train_results.json"):
        file.write_text("[1]")
    assert sorted(without_run_files(list(filter(os.path.isfile, tmp_path.rglob("*"))))) == sorted(
        data + theirs
    )
    assert splits_without_run_files(tmp_path, data, splits) == {"train": list(map(str, data))}


def test_reports_are_not_data(tmp_path):
    for name in ("compared", "evaluated", "theirs"):
        (tmp_path / name).mkdir()
    failed = {name: {"failure": "it failed"} for name in comparison.LABELS}
    conditions = {"hardware": "a CPU", "ranks": 1, "precision": "fp32"}
    comparison.write_report(tmp_path / "compared", failed, conditions)
    write_results(tmp_path / "evaluated", {"eval_loss": 1.0, "peak_memory_bytes": 1})
    data = [tmp_path / name for name in ("compared/notes.md", "theirs/comparison.json")]
    for file in data:
        file.write_text('["setups"]')
    assert sorted(without_run_files(list(tmp_path.glob("*/*")))) == data


@pytest.mark.parametrize(
    "flag", ["--train_file", pytest.param("--dataset_name", marks=pytest.mark.slow)]
)
def test_the_output_folder_may_lie_in_the_data_folder(model_dir, text_file, tmp_path, flag):
    shutil.copy(text_file, tmp_path / "book.txt")
    words = runs.flags(model_dir, tmp_path, tmp_path / "out", "--max_steps", 3)
    words[words.index("--train_file")] = flag
    launch.run(*words, before=partial(faults.signal_after_step, 1, signal.SIGTERM))
    assert "Resuming from" in launch.run(*words).ok().stderr
    assert "already finished" in launch.run(*words).ok().stderr


def test_models_that_differ_only_in_the_middle(tmp_path):
    weights, ends = tmp_path / "model.safetensors", bytes(2**20)
    seen = []
    for middle in (b"a", b"b"):
        weights.unlink(missing_ok=True)
        weights.write_bytes(ends + middle + ends)
        seen.append((identity._content(str(tmp_path)), identity.model_digest(tmp_path)))
    assert seen[0][0] == seen[1][0] and seen[0][1] != seen[1][1]


@pytest.fixture(scope="module")
def finished(model_dir, text_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    launch.run(*runs.flags(model_dir, text_file, out, *SHORT)).ok()
    return out


def test_other_starting_weights_are_refused(model_dir, text_file, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    record = launch.read_json(out / "run.json")
    assert record["identity"]["the starting weights"] == identity.model_digest(model_dir)
    record["identity"]["the starting weights"] = "another"
    runs.write_json(out / "run.json", record)
    launch.run(*runs.flags(model_dir, text_file, out, *SHORT)).refused("starting model differs")

    del record["identity"]["the starting weights"]  # as the first release wrote it
    runs.write_json(out / "run.json", record)
    assert "already finished" in launch.run(*runs.flags(model_dir, text_file, out, *SHORT)).stderr


@pytest.mark.parametrize(
    "lost",
    [
        "model.safetensors",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("tokenizer.json", "cut", "all")),
    ],
)
def test_a_lost_final_model_is_made_again(model_dir, text_file, finished, tmp_path, lost):
    out = shutil.copytree(finished, tmp_path / "out")
    if lost in ("cut", "all"):
        os.truncate(out / "model.safetensors", 1000)
    else:
        (out / lost).unlink()
    if lost == "all":
        shutil.rmtree(out / "checkpoint-2")
    done = launch.run(*runs.flags(model_dir, text_file, out, *SHORT)).ok()
    assert "the run had finished, but" in done.stderr
    assert ("step 1:" in done.stderr) == (lost == "all")
    assert runs.same_weights(out, finished) and (out / "tokenizer.json").exists()


def kill_before_the_results():
    from hfgpt2.training.run import Run

    Run._write_reports = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_fine_tuning_in_place_trains_once(model_dir, text_file, finished, tmp_path):
    out = shutil.copytree(model_dir, tmp_path / "out")
    words = runs.flags(out, text_file, out, *SHORT, "--overwrite_output_dir")
    assert launch.run(*words, before=kill_before_the_results).code == -signal.SIGKILL
    assert "step 1:" not in launch.run(*words).ok().stderr
    assert "already finished" in launch.run(*words).ok().stderr
    assert runs.same_weights(out, finished)


def kill_while_the_model_moves_in(out):
    replace = os.replace

    def until_the_weights(source, target):
        replace(source, target)
        if target == out / "model.safetensors":
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = until_the_weights


@pytest.mark.slow
def test_a_kill_in_the_last_save_of_a_run_in_place(model_dir, text_file, finished, tmp_path):
    out = shutil.copytree(model_dir, tmp_path / "out")
    words = runs.flags(out, text_file, out, *SHORT, "--overwrite_output_dir")
    launch.run(*words, before=partial(kill_while_the_model_moves_in, out))
    assert not (out / "config.json").exists()
    assert "step 1:" not in launch.run(*words).ok().stderr
    assert runs.same_weights(out, finished)


@pytest.mark.slow
def test_other_turns_of_a_run_in_place(model_dir, text_file, finished, tmp_path):
    out = shutil.copytree(model_dir, tmp_path / "out")
    words = runs.flags(out, text_file, out, *SHORT, "--overwrite_output_dir")
    launch.run(*words, "--save_strategy", "no", before=kill_before_the_results)
    launch.run(*words).refused("already holds this run's trained model")
    assert runs.same_weights(out, finished)

    assert "step 1:" in launch.run(*words, "--resume_from_checkpoint", "false").ok().stderr
    longer = [*words, "--max_steps", 4]
    launch.run(*longer, before=partial(faults.signal_after_step, 3, signal.SIGKILL))
    assert "checkpoint-2" in launch.run(*longer).ok().stderr

    shutil.copy(model_dir / "model.safetensors", out)
    assert "starting model differs" in launch.run(*longer).ok().stderr
    (out / in_place.NAME).unlink()  # as the first release left it
    assert "already finished" in launch.run(*longer).ok().stderr


@pytest.mark.slow
def test_from_scratch_with_the_config_in_the_output_folder(model_dir, text_file, tmp_path):
    out = shutil.copytree(model_dir, tmp_path / "out", ignore=shutil.ignore_patterns("model*"))
    words = ["train", "--config_name", out, "--train_file", text_file, "--output_dir", out, *SHORT]
    launch.run(*words, "--overwrite_output_dir").ok()
    assert "already finished" in launch.run(*words).ok().stderr


def join_and_stop(join, step):
    join()
    faults.signal_after_step(step, signal.SIGTERM)


@pytest.fixture
def machine(model_dir, text_file, tmp_path):
    """Runs the command in one machine's folder. All share a Hub."""
    with LoopbackHub() as hub:

        def run(name, *more, stop_after=None):
            flags = ("--push_to_hub", "--hub_strategy", "checkpoint", *more)
            words = runs.flags(model_dir, text_file, tmp_path / name / "out", *flags)
            join = hub.joining(tmp_path / name)
            return launch.run(*words, before=partial(join_and_stop, join, stop_after))

        run.latest = lambda: hub.files("tester/out", CHECKPOINTS)["latest-checkpoint.txt"]
        yield run


def test_the_hubs_newer_checkpoint_beats_an_older_local_one(machine):
    machine("a", stop_after=2)
    machine("b", stop_after=6)
    done = machine("a", stop_after=7)
    assert "step 7:" in done.stderr and "step 3:" not in done.stderr
    assert machine.latest() == b"checkpoint-7"


@pytest.mark.slow
def test_the_hub_against_a_newer_or_another_local_run(machine):
    alone = ("--push_to_hub", "false", "--hub_strategy", "end")
    machine("a", stop_after=2)
    machine("a", *alone, stop_after=4)
    done = machine("a", stop_after=5)
    assert "Fetching" not in done.stderr and "step 4:" not in done.stderr

    machine("b", *alone, "--seed", 1, stop_after=1)
    machine("b", "--seed", 1).refused("the Hub holds a checkpoint", "--seed was 42")
    assert machine.latest() == b"checkpoint-5"
    done = machine("b", "--overwrite_output_dir", stop_after=6)
    assert "step 6:" in done.stderr and "step 5:" not in done.stderr


def test_more_data_for_a_finished_run_leads_to_a_new_run_from_its_model(text_file, tmp_path):
    (tmp_path / "more text.txt").write_text(tiny.prose(5_000))
    recipe = {"model_type": "gpt2", "config_overrides": "n_layer=1,n_embd=16,n_head=2"}
    recipe |= {"train_tokenizer": 300, "block_size": 32, "max_steps": 1, "sample_tokens": 0}
    words = ["train", "--recipe", runs.write_json(tmp_path / "r.json", recipe), "--do_train"]
    words += ["--output_dir", "out", "--token", "hf_secret", "--train_file"]
    launch.run(*words, text_file, cwd=tmp_path).ok()

    refused = launch.run(*words, "more text.txt", cwd=tmp_path).refused("start a new run from it")
    before, command, after = refused.stderr.partition("hfgpt2: ")[2].split("\n\n")
    assert "--overwrite_output_dir" in after and "--overwrite" not in before + command
    assert "hf_secret" not in command
    launch.run(*shlex.split(command)[1:], cwd=tmp_path).ok()
    record = launch.read_json(tmp_path / "out-2" / "run.json")
    assert record["base_model"] == str(tmp_path / "out")
    assert (record["settings"]["train_file"], record["steps"]) == (["more text.txt"], 1)
