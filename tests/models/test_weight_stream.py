"""Loading a tensor at a time gives what `from_pretrained` gives, without holding the model."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hfgpt2.errors import UserError
from hfgpt2.models.configs import stored_config
from hfgpt2.models.weights.loading import load_model, weight_stream
from hfgpt2.settings.model import ModelSettings
from tests.support import tiny
from tests.support.hub import LoopbackHub, Repo

SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, **tiny.IDS}


def llama():
    return AutoModelForCausalLM.from_config(transformers.LlamaConfig(num_hidden_layers=2, **SMALL))


def mixtral():
    config = transformers.MixtralConfig(num_hidden_layers=1, num_key_value_heads=2, **SMALL)
    return AutoModelForCausalLM.from_config(config)


def neox():
    return AutoModelForCausalLM.from_config(
        transformers.GPTNeoXConfig(num_hidden_layers=1, **SMALL)
    )


def t5():
    config = transformers.T5Config(
        d_model=16, d_ff=16, d_kv=8, num_layers=2, num_heads=2, **tiny.IDS
    )
    return AutoModelForSeq2SeqLM.from_config(config)


def load(folder, **options):
    settings = ModelSettings(str(folder))
    return load_model(settings, stored_config(settings), **options)


def assert_same(actual, expected):
    for part in ("named_parameters", "named_buffers"):
        one, other = (dict(getattr(model, part)()) for model in (actual, expected))
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert (type(actual), actual.training) == (type(expected), expected.training)
    assert actual.generation_config == expected.generation_config


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.gpt_neo, llama, mixtral, neox, t5])
def test_shards_load_as_transformers_loads_them(make, tmp_path):
    make().bfloat16().save_pretrained(tmp_path, max_shard_size=8000)
    auto_class = AutoModelForSeq2SeqLM if make is t5 else AutoModelForCausalLM
    expected = auto_class.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same(load(tmp_path, auto_class=auto_class), expected)


@pytest.mark.parametrize("is_zip", [True, False])
def test_old_pickled_files_load_with_their_masks_and_generation_settings(tmp_path, is_zip, caplog):
    model = tiny.gpt2()
    config = model.config.to_dict() | {"do_sample": True, "max_length": 50}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    torch.save(stored, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    with caplog.at_level(logging.INFO, "hfgpt2"):
        loaded = load(tmp_path)
    assert not [record for record in caplog.records if record.name.startswith("hfgpt2")]
    assert_same(loaded, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert loaded.generation_config.do_sample


def test_nothing_stored_is_dropped_in_silence(model_dir, tmp_path, caplog):
    file = shutil.copytree(model_dir, tmp_path / "model") / "model.safetensors"
    weights = load_file(model_dir / file.name)
    save_file(weights | {"transformer.h.2.ln_1.weight": torch.ones(32)}, file)
    load(file.parent)
    assert "unused, such as transformer.h.2.ln_1.weight." in caplog.text


@pytest.mark.parametrize("make", [tiny.gpt2, t5])
def test_a_head_that_differs_is_not_tied_whatever_the_config_says(make, tmp_path):
    (model := make()).save_pretrained(tmp_path)
    file, head = tmp_path / "model.safetensors", torch.randn_like(model.lm_head.weight)
    save_file(load_file(file) | {"lm_head.weight": head}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    auto_class = AutoModelForSeq2SeqLM if make is t5 else AutoModelForCausalLM
    config = stored_config(settings := ModelSettings(str(tmp_path)))
    loaded = load_model(settings, config, auto_class=auto_class)
    assert_same(loaded, auto_class.from_pretrained(tmp_path))
    assert loaded.lm_head.weight.equal(head)
    assert dict(weight_stream(settings, config, auto_class=auto_class))["lm_head.weight"].equal(
        head
    )
    assert config.tie_word_embeddings == (make is t5)


def test_a_models_own_code_comes_from_the_revision_of_its_weights(model_dir, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in model_dir.iterdir()}
    own = {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | own).encode()
    code = "import transformers\nclass Own(transformers.GPT2LMHeadModel):\n    branch = '{}'\n"
    branches = {b: files | {"modeling_own.py": code.format(b).encode()} for b in ("main", "v1")}
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    with LoopbackHub() as hub:
        hub.patch(monkeypatch, tmp_path)
        hub.repos["tester/own"] = Repo(branches=branches)
        settings = ModelSettings("tester/own", model_revision="v1", trust_remote_code=True)
        model = load_model(settings, stored_config(settings))
    assert model.branch == "v1"
    torch.testing.assert_close(model.state_dict(), tiny.gpt2().state_dict(), rtol=0, atol=0)


def test_a_missing_shard_is_named(tmp_path):
    tiny.gpt2().save_pretrained(tmp_path, max_shard_size=50_000)
    (shard := sorted(tmp_path.glob("model-*"))[1]).unlink()
    with pytest.raises(UserError, match=shard.name):
        load(tmp_path)


@pytest.mark.parametrize("flag", ["config_name", "model_name_or_path"])
def test_the_stream_is_the_model_whatever_its_reader_draws(model_dir, flag):
    settings = ModelSettings(**{flag: str(model_dir)})
    config = stored_config(settings)
    config.update({"vocab_size": tiny.VOCAB + 2, "n_positions": 80})
    torch.manual_seed(1)
    expected = dict(load_model(settings, config).named_parameters())
    torch.manual_seed(1)
    streamed = [item for item in weight_stream(settings, config) if torch.rand(1) >= 0]
    assert len(streamed) == len(expected)
    torch.testing.assert_close(dict(streamed), expected, rtol=0, atol=0)
    torch.manual_seed(2)
    other = dict(weight_stream(settings, config))["transformer.h.0.mlp.c_fc.weight"]
    assert other.equal(expected["transformer.h.0.mlp.c_fc.weight"]) == (flag != "config_name")
