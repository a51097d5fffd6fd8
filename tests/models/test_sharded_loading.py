"""Under ZeRO-3 no rank ever holds the whole model, mapped pages included."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

from hfgpt2.models.configs import stored_config
from hfgpt2.models.weights.loading import load_model
from hfgpt2.settings.model import ModelSettings
from tests.support import launch, tiny


def _kibibytes(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _peak_growth(load):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present.
    before = _kibibytes("VmRSS")
    model = load()
    return (_kibibytes("VmHWM") - before) * 1024, model


def _measure(folder, how):
    import deepspeed
    from transformers import AutoModelForCausalLM
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    from hfgpt2.kernels.native.pages import recycle_pages

    recycle_pages()
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    _zero3 = HfDeepSpeedConfig(config)
    if how == "transformers":
        load = partial(AutoModelForCausalLM.from_pretrained, folder)
    else:
        settings = ModelSettings(**{how: str(folder)})
        load = partial(load_model, settings, stored_config(settings))
    grown, model = _peak_growth(load)
    whole = 4 * sum(parameter.ds_numel for parameter in model.parameters())
    (folder / f"{how}{torch.distributed.get_rank()}.txt").write_text(str(grown / whole))


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    tiny.gpt2(n_embd=1024, n_layer=12).save_pretrained(folder)
    yield folder
    (folder / "model.safetensors").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["model_name_or_path", "config_name", "transformers"])
def test_a_rank_holds_little_more_than_its_half(deep_model, how):
    launch.run("--help", ranks=2, before=partial(_measure, deep_model, how)).ok()
    share = max(float((deep_model / f"{how}{rank}.txt").read_text()) for rank in (0, 1))
    print(f"{how}: {share:.2f} of the model")
    assert share > 1 if how == "transformers" else 0.4 < share < 0.75
