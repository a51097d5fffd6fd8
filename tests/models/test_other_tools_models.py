"""Models as other scripts and tools leave them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hfgpt2.compat.peft_import import import_peft
from hfgpt2.errors import UserError
from hfgpt2.models.serving import find_served
from hfgpt2.models.weights.loading import load_config, load_model, load_tokenizer, weight_stream
from hfgpt2.models.weights.saving import save_model
from hfgpt2.settings.model import ModelSettings
from tests.support import tasks, tiny
from tests.support.corpora import LFS_POINTER


def load(name=None, **flags):
    settings = ModelSettings(name and str(name), **flags)
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)
    return load_model(settings, config), tokenizer, config


@pytest.fixture
def copied(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod."])
def test_the_names_of_wrapped_weights(copied, tmp_path, prefix):
    weights = load_file(copied / "model.safetensors")
    wrapped = {prefix + name: tensor for name, tensor in weights.items()}
    save_file(wrapped, copied / "model.safetensors")
    model, tokenizer, config = load(copied)
    torch.testing.assert_close(model.state_dict(), tiny.gpt2().state_dict(), rtol=0, atol=0)
    (out := tmp_path / "out").mkdir()
    save_model(out, wrapped.items(), config=config, generation_config=None, tokenizer=tokenizer)
    assert load_file(out / "model.safetensors").keys() == weights.keys()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json"])
def test_pointers_and_dangling_links_are_named(copied, name):
    (copied / "tf_model.h5").write_text(LFS_POINTER)
    (copied / "pytorch_model.bin").write_text(LFS_POINTER)
    load(copied)  # what is not needed may be left out
    for weights in ("model.safetensors", "pytorch_model.bin"):
        (copied / weights).unlink()
    (copied / name).write_text(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name}.*git lfs pull"):
        load(copied)
    (copied / name).unlink()
    (copied / name).symlink_to("../blobs/gone")
    with pytest.raises(UserError, match=f"{name}: it is a link"):
        load(copied)


def test_the_flag_supplies_a_missing_model_type(copied):
    values = json.loads((file := copied / "config.json").read_text())
    del values["model_type"]
    file.write_text(json.dumps(values))
    assert load(copied, model_type="gpt2")[2].n_embd == 32
    assert find_served(ModelSettings(str(copied), "gpt2")).config.n_embd == 32
    scratch = {"config_name": str(file), "tokenizer_name": str(copied)}
    assert load(model_type="GPT-2", **scratch)[2].n_embd == 32
    with pytest.raises(UserError, match=r"no model_type.*--model_type gpt2"):
        load(copied)
    file.write_text('{"layers_num": 2, "emb_size": 8}')
    with pytest.raises(UserError, match="neither model_type nor n_layer"):
        load(model_type="gpt2", **scratch)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "gemma2"])
def test_lists_with_an_entry_a_layer_follow_an_override(model_dir, kind):
    shape = "num_hidden_layers=3,hidden_size=16,intermediate_size=8,num_attention_heads=2"
    flags = {"model_type": kind, "tokenizer_name": str(model_dir)}
    model, _, config = load(config_overrides=f"{shape},num_key_value_heads=1", **flags)
    assert config.layer_types == type(config)().layer_types[:3]
    assert model(torch.tensor([[1, 2]])).logits.shape == (1, 2, tiny.VOCAB)
    with pytest.raises(UserError, match="Set num_key_value_heads"):
        load(config_overrides=shape, **flags)


@pytest.mark.parametrize("is_new", [False, True])
def test_saved_configs_carry_the_end_token_of_training(tmp_path, is_new):
    start, out = tmp_path / "start", tmp_path / "out"
    tiny.gpt2(bos_token_id=50256, eos_token_id=50256).save_pretrained(start)
    tasks.word_pieces().save_pretrained(start)
    model, tokenizer, config = load(config_name=str(start)) if is_new else load(start)
    out.mkdir()
    generation = model.generation_config
    weights = model.named_parameters()
    save_model(out, weights, config=config, generation_config=generation, tokenizer=tokenizer)
    saved = AutoModelForCausalLM.from_pretrained(out)
    assert saved.config.eos_token_id == saved.generation_config.eos_token_id == 3
    assert 50256 not in (saved.config.bos_token_id, saved.generation_config.bos_token_id)
    assert load(start, config_overrides="eos_token_id=7")[2].eos_token_id == 7


@pytest.mark.parametrize("rows", [tiny.VOCAB + 1, 320])
def test_a_peft_adapter_with_added_tokens(model_dir, tmp_path, rows):
    peft, tokenizer = import_peft(), tiny.tokenizer()
    tokenizer.add_tokens(["[PAD]"])
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    base.resize_token_embeddings(rows, mean_resizing=False)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    served = find_served(ModelSettings(str(tmp_path)))
    weights = dict(weight_stream(served.source.settings, served.config))
    assert weights["transformer.wte.weight"].equal(base.transformer.wte.weight)
    assert load(tmp_path)[0].transformer.wte.weight.equal(base.transformer.wte.weight)
