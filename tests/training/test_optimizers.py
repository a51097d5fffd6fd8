"""The memory-saving optimizers in real runs."""

import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from transformers.training_args import OptimizerNames

from hfgpt2.errors import UserError
from hfgpt2.settings.optimizers import BITSANDBYTES, check_installed, check_optimizer, state_bytes
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.storage.shards import ShardReader
from hfgpt2.training.engine import optimizers
from tests.support import launch, runs


@pytest.fixture(scope="module")
def trained(model_dir, text_file, tmp_path_factory):
    """Run with these flags, or return the folder and words of the run that had them."""
    done = {}

    def train(*more, ranks=None):
        def words(out):
            return runs.flags(model_dir, text_file, out, "--save_steps", 6, *more)

        if more not in done:
            done[more] = tmp_path_factory.mktemp("run")
            launch.run(*words(done[more]), ranks=ranks).ok()
        return done[more], words

    return train


def use_stock_adafactor():
    del optimizers._CLASSES["adafactor"]


@pytest.mark.parametrize("optim", ["sm3", "adamw_8bit"])
def test_resumes_bit_for_bit(trained, tmp_path, optim):
    if optim == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    whole, words = trained("--optim", optim)
    shutil.copytree(whole / "checkpoint-6", tmp_path / "checkpoint-6")
    shutil.copy(whole / "checkpoint-6" / "run.json", tmp_path)
    assert "checkpoint-6" in launch.run(*words(tmp_path)).ok().stderr
    assert runs.same_weights(whole, tmp_path)
    losses = runs.history(whole, "loss")
    assert losses[-1] < losses[0]


def is_accepted(optim):
    try:
        check_optimizer(optim, None)
    except UserError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        *((name.value,) for name in OptimizerNames if is_accepted(name.value)),
        ("sgd", "--optim_args", "momentum=0.9"),
        ("sgd", "--deepspeed", "zero2"),
        ("sgd", "--optim_args", "momentum=0.9", "--deepspeed", "zero2"),
        ("rmsprop", "--optim_args", "momentum=0.9,centered=true", "--deepspeed", "zero3"),
    ],
    ids=" ".join,
)
def test_every_accepted_optimizer_resumes_bit_for_bit(trained, tmp_path, more):
    if more[0] in BITSANDBYTES:
        pytest.importorskip("bitsandbytes")
    if more[0] == "lomo":
        pytest.importorskip("lomo_optim")
    whole, words = trained("--optim", *more)
    done = launch.run(*words(tmp_path), "--resume_from_checkpoint", whole / "checkpoint-6").ok()
    assert runs.same_weights(whole, tmp_path) and "afresh" not in done.stderr


@pytest.mark.parametrize("optim", ["schedule_free_adamw", "galore_adamw", "adalomo", "grokadamw"])
def test_the_others_are_refused_at_the_start(optim):
    with pytest.raises(UserError, match=f"{optim}: a checkpoint is not known to hold"):
        resolve_settings(["--use_cpu", "--optim", optim])
    assert resolve_settings(
        ["--use_cpu", "--optim", optim, "--save_only_model"]
    ).save.save_only_model


def test_adafactor_takes_up_a_checkpoint_of_transformers_own(trained, tmp_path):
    ours, words = trained("--optim", "adafactor")
    stock, resumed = tmp_path / "stock", tmp_path / "resumed"
    launch.run(*words(stock), before=use_stock_adafactor).ok()
    checkpoint = ("--resume_from_checkpoint", stock / "checkpoint-6")
    done = launch.run(*words(resumed), *checkpoint).ok()
    assert "--adam_epsilon has no effect" in done.stderr

    states = [ShardReader(out / "checkpoint-6", "optimizer") for out in (ours, stock)]
    assert states[0].keys() == states[1].keys()
    # Only a matrix that is cut into pieces is rounded otherwise.
    assert runs.same_weights(ours, stock) and runs.same_weights(resumed, stock)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["", "baseline"])
def test_two_ranks_train_as_one_does(trained, engine):
    one, _ = trained("--optim", "sm3")
    halves = ("--per_device_train_batch_size", runs.GLOBAL_BATCH // 2, "--deepspeed", engine)
    two, _ = trained("--optim", "sm3", *halves, ranks=2)
    assert runs.history(two, "loss") == pytest.approx(runs.history(one, "loss"), abs=1e-4)


@pytest.mark.parametrize("optim", ["adafactor", "sm3", "adamw_8bit"])
def test_checkpoints_hold_the_expected_state(trained, optim):
    if optim == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    out, _ = trained("--optim", optim)
    held = Counter()
    for entry, value in ShardReader(out / "checkpoint-6", "optimizer").items():
        name, key = entry.split("/")
        if value.dim() and not key.startswith("qmap"):  # one table, shared by all weights
            held[name] += value.nbytes
    assert held == {
        name: state_bytes(optim, weight.shape, name.endswith(("wte.weight", "wpe.weight")))
        for name, weight in runs.weights(out).items()
    }


@pytest.mark.parametrize("optim", ["adafactor", "sm3", "adamw_bnb_8bit"])
@pytest.mark.parametrize(
    "engine", [("zero1",), ("zero2_offload",), ("zero3",), ("baseline", "--precision", "bf16")]
)
def test_flat_shards_are_refused(optim, engine):
    with pytest.raises(UserError, match=f"{optim} needs whole tensors.*Leave out --deepspeed"):
        resolve_settings(["--use_cpu", "--optim", optim, "--deepspeed", *engine])


@pytest.mark.parametrize(("rate", "warns"), [(5e-5, True), (3e-3, False)])
def test_sm3_says_when_it_is_given_adamws_rate(caplog, rate, warns):
    settings = resolve_settings(["--use_cpu", "--optim", "sm3"])
    _, options = optimizers.own_optimizer(settings, SimpleNamespace(learning_rate=rate))
    assert options == {"lr": rate} and ("suits AdamW" in caplog.text) == warns


def test_stage_0_in_fp32_has_whole_tensors():
    flags = ["--use_cpu", "--optim", "sm3", "--deepspeed", "baseline"]
    assert resolve_settings(flags).zero_stage == 0


def test_8_bits_without_the_extra(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    check_installed("sm3")
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        check_installed("adamw_8bit")
