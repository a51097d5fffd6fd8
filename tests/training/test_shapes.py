"""Nothing is saved or exported that its config does not describe."""

import pytest
import torch

from hfgpt2.errors import RunError, UserError
from hfgpt2.publishing.export import export_model
from hfgpt2.settings.commands.export import ExportSettings
from hfgpt2.storage import shards
from hfgpt2.storage.stored import StoredModel
from hfgpt2.training.resume.shapes import ExpectedShapes
from tests.support import launch, runs, saved, tiny

NAME = "transformer.h.0.mlp.c_fc.weight"


@pytest.fixture(scope="module")
def model():
    return tiny.gpt2()


@pytest.mark.parametrize("fault", ["empty", "transposed", "missing"])
def test_weights(model, fault):
    expected, weights = ExpectedShapes(model, model.config), dict(model.named_parameters())
    assert dict(expected.checked_weights(iter(weights.items()))).keys() == weights.keys()
    right = weights.pop(NAME)
    if fault != "missing":
        weights[NAME] = torch.empty(0) if fault == "empty" else right.T
    with pytest.raises(RunError, match=f"{NAME}.*nothing was saved"):
        list(expected.checked_weights(iter(weights.items())))


def test_optimizer_state(model):
    expected = ExpectedShapes(model, model.config)
    assert not list(expected.checked_state(iter(()), "sgd"))
    with pytest.raises(RunError, match="state is empty"):
        list(expected.checked_state(iter(()), "adamw_torch"))
    with pytest.raises(RunError, match=r"exp_avg is \[7\]"):
        list(expected.checked_state(iter([(f"{NAME}/exp_avg", torch.ones(7))]), "adamw_torch"))


def gather_nothing():
    from hfgpt2.training.engine.tensors import WholeTensors

    WholeTensors._weight = lambda *_: torch.empty(0)


def test_a_run_with_empty_weights_fails(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path, "--max_steps", 1)
    done = launch.run(*words, before=gather_nothing)
    assert done.code == 1 and "is [0], but the config makes it" in done.stderr
    assert not list(tmp_path.rglob("*.safetensors"))


def test_empty_matrices_are_neither_exported_nor_pushed(tmp_path):
    folder = saved.model_folder(tmp_path / "model")
    shards.write_shards(folder, "model", (runs.weights(folder) | {NAME: torch.empty(0)}).items())
    with pytest.raises(UserError, match="ZeRO-3 had sharded it"):
        export_model(StoredModel(folder), tmp_path / "out", ExportSettings(str(folder)))
    with pytest.raises(UserError, match=f"{NAME} is empty"):
        StoredModel(folder).check_readable()
