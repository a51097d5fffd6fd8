import json
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hfgpt2.errors import UserError
from hfgpt2.models.weights.saving import save_model
from hfgpt2.storage import shards
from tests.support import tiny


def save(folder, model, tensors=None, tokenizer=None, **options):
    return save_model(
        folder,
        tensors or model.named_parameters(),
        config=model.config,
        generation_config=model.generation_config,
        tokenizer=tokenizer or tiny.tokenizer(),
        **options,
    )


def assert_holds(folder, model):
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [type(model).__name__]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.gpt_neo])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_loads_in_plain_transformers(tmp_path, make, dtype):
    names = save(tmp_path, make(), dtype=dtype)
    assert names == sorted(path.name for path in tmp_path.iterdir())
    assert_holds(tmp_path, make().to(dtype))
    assert AutoTokenizer.from_pretrained(tmp_path)("a b") == tiny.tokenizer()("a b")


def test_nothing_of_this_machine_or_run_is_saved(model_dir, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    model.config._attn_implementation = "hfgpt2_tiled"
    model.generation_config.temperature = 0.5  # Without do_sample, as published models have it.
    save(tmp_path, model, tokenizer=AutoTokenizer.from_pretrained(model_dir))
    text = "".join(path.read_text() for path in tmp_path.glob("*.json"))
    assert model_dir.name not in text and "hfgpt2" not in text
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["n_ctx"], config["use_cache"], config["dtype"]) == (64, True, "float32")


def test_an_earlier_save_cannot_shadow_a_later_one(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    write = shards.write_shards
    for layers, size in [(1, 10**9), (2, 20_000), (3, 90_000), (1, 10**9)]:
        monkeypatch.setattr(shards, "write_shards", partial(write, shard_bytes=size))
        names = save(tmp_path, tiny.gpt2(n_layer=layers))
        assert {path.name for path in tmp_path.iterdir()} == {*names, "notes.txt"}
        assert_holds(tmp_path, tiny.gpt2(n_layer=layers))


def test_a_failed_save_leaves_the_earlier_model(tmp_path):
    names = save(tmp_path, tiny.gpt2())
    huge = [("transformer.wte.weight", torch.full((2, 2), 1e6))]
    with pytest.raises(UserError, match="too large"):
        save(tmp_path, tiny.gpt2(n_layer=1), huge, dtype=torch.float16)
    assert names == sorted(path.name for path in tmp_path.iterdir())
    assert_holds(tmp_path, tiny.gpt2())


def test_a_save_cut_short_while_moving_in_is_no_model(tmp_path, monkeypatch):
    save(tmp_path, tiny.gpt2())
    replace = type(tmp_path).replace

    def interrupted(path, target):
        if target.name == "model.safetensors":
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(type(tmp_path), "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, tiny.gpt2(n_layer=1))
    assert not (tmp_path / "config.json").exists()
