"""An adapter as the starting model: merged, or trained on."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from hfgpt2.errors import UserError
from hfgpt2.models.adapters import save_adapter
from hfgpt2.models.configs import load_config, stored_config
from hfgpt2.models.lora import check_lora, load_with_adapter
from hfgpt2.models.tokenizers import load_tokenizer
from hfgpt2.models.weights.loading import load_model
from hfgpt2.settings.lora import LoraSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.training.engine.tensors import WholeTensors
from tests.support import adapters, tiny
from tests.support.adapters import peft
from tests.support.hub import LoopbackHub, Repo

TOKENS = torch.randint(1, tiny.VOCAB, (2, 16), generator=torch.Generator().manual_seed(0))


def merged(name):
    settings = ModelSettings(str(name))
    return load_model(settings, load_config(settings, load_tokenizer(settings)))


def adapted(settings, lora, config=None, dtype=torch.float32):
    config = config or load_config(settings, load_tokenizer(settings))
    return load_with_adapter(settings, lora, config, dtype)


def train_and_save(model, folder, tokenizer):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    folder.mkdir(exist_ok=True)
    save_adapter(folder, WholeTensors(model, None).weights(), model, tokenizer)


def assert_same_logits(*models):
    first, *others = (model.eval()(TOKENS).logits for model in models)
    for logits in others:
        torch.testing.assert_close(logits, first)


def edit_options(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.gpt_neo])
@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True, "target_modules": "all-linear", "bias": "all"}]
)
def test_peft_adapters_merge_as_peft_runs_them(make, options, tokenizer, tmp_path):
    make().save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    expected = adapters.save_random(tmp_path / "base", tmp_path / "adapter", **options)
    assert_same_logits(expected, merged(tmp_path / "adapter"))


def test_an_adapter_and_its_base_on_the_hub(model_dir, tmp_path, monkeypatch):
    expected = adapters.save_random(model_dir, tmp_path / "adapter")
    edit_options(tmp_path / "adapter", base_model_name_or_path="tester/base")
    with LoopbackHub() as hub:
        hub.patch(monkeypatch, tmp_path)
        for name, folder in (("base", model_dir), ("adapter", tmp_path / "adapter")):
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            hub.repos[f"tester/{name}"] = Repo(branches={"main": files})
        assert_same_logits(expected, merged("tester/adapter"))


def test_training_goes_on_from_an_adapter_of_the_same_shape_only(model_dir, tmp_path):
    expected = adapters.save_random(model_dir, tmp_path)
    settings, lora = ModelSettings(str(tmp_path)), LoraSettings(2, 5, 0.0, ("C_attn",))
    model = adapted(settings, lora)
    assert_same_logits(expected, model)
    assert model.peft_config["default"].base_model_name_or_path == str(model_dir)
    advice = "--lora_rank 2 --lora_alpha 5 --lora_target_modules attn.c_attn"
    for change in ({"lora_rank": 4}, {"lora_alpha": None}, {"lora_target_modules": ()}):
        with pytest.raises(UserError, match=advice):
            adapted(settings, replace(lora, **change))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "it sets use_dora"),
        ({"alpha_pattern": {"c_attn": 3}}, "it sets alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "it sets init_lora_weights"),
        ({"peft_type": "IA3"}, "its peft_type is IA3"),
        ({"r": 4}, "does not fit"),
        ({"r": 0}, "no r"),
        ({"base_model_name_or_path": "/no/such/base"}, "needs its base model, /no/such/base"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_adapters_that_would_merge_wrongly_are_refused(model_dir, tmp_path, changes, message):
    adapters.save_random(model_dir, tmp_path)
    edit_options(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        merged(tmp_path)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("module", ["lm_head", "wte"])
def test_a_trained_copy_of_one_tied_weight_is_refused(model_dir, tmp_path, module):
    adapters.save_random(model_dir, tmp_path, modules_to_save=[module])
    with pytest.raises(UserError, match=f"own copy of the tied .*{module}"):
        merged(tmp_path)


def test_new_tokens_and_positions_are_trained_and_kept(model_dir, tmp_path):
    settings = ModelSettings(str(model_dir), add_tokens=("<|a|>",), max_positions=96)
    model = adapted(settings, LoraSettings(2))
    whole = [name for name, p in model.named_parameters() if p.requires_grad and "lora" not in name]
    assert whole == ["transformer.wte.weight", "transformer.wpe.weight"]
    train_and_save(model, tmp_path, load_tokenizer(settings))
    # As docs/memory.md tells those who use peft alone.
    base = AutoModelForCausalLM.from_pretrained(
        model_dir,
        config=AutoConfig.from_pretrained(tmp_path / "model_config.json"),
        ignore_mismatched_sizes=True,
    )
    assert_same_logits(model, merged(tmp_path), peft.PeftModel.from_pretrained(base, tmp_path))
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), tmp_path)


def test_a_new_classifier_head_is_trained_and_kept(model_dir, tokenizer, tmp_path):
    settings = ModelSettings(str(model_dir))
    config = stored_config(settings)
    config.update({"architectures": ["GPT2ForSequenceClassification"], "pad_token_id": 0})
    config.num_labels = 3
    model = adapted(settings, LoraSettings(2), config)
    assert model.score.weight.requires_grad
    train_and_save(model, tmp_path, tokenizer)
    base = AutoModelForSequenceClassification.from_pretrained(
        model_dir, config=AutoConfig.from_pretrained(tmp_path / "model_config.json")
    )
    saved = ModelSettings(str(tmp_path))
    reloaded = load_model(saved, stored_config(saved))
    assert_same_logits(model, reloaded, peft.PeftModel.from_pretrained(base, tmp_path))


def test_a_classifier_that_peft_saved_keeps_its_head(model_dir, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(model_dir, pad_token_id=0)
    options = peft.LoraConfig(task_type="SEQ_CLS", fan_in_fan_out=True, init_lora_weights=False)
    (expected := peft.get_peft_model(base, options)).save_pretrained(tmp_path)
    config = stored_config(settings := ModelSettings(str(tmp_path)))
    config.pad_token_id = 0
    assert_same_logits(expected, load_model(settings, config))


def test_narrowing_the_frozen_matrices_changes_nothing_under_autocast(model_dir):
    settings, lora = ModelSettings(str(model_dir)), LoraSettings(2)
    narrow, wide = (adapted(settings, lora, dtype=t) for t in (torch.bfloat16, torch.float32))
    assert narrow.transformer.h[0].mlp.c_fc.base_layer.weight.dtype == torch.bfloat16
    assert {p.dtype for p in narrow.parameters() if p.requires_grad} == {torch.float32}
    with torch.autocast("cpu", torch.bfloat16):
        assert narrow(TOKENS).logits.equal(wide(TOKENS).logits)


def test_an_adapter_takes_the_place_of_a_model_in_its_folder(model_dir, tokenizer, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "out")
    model = adapted(ModelSettings(str(model_dir)), LoraSettings(2, None, 0, ("c_attn,mlp.c_proj",)))
    train_and_save(model, folder, tokenizer)
    assert len(adapters.weights(folder)) == 8
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(folder))
    assert not (folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"lora_rank": -1}, "1 or more"),
        ({"lora_rank": 33}, "only 32 wide"),
        ({"lora_alpha": 8}, "Add --lora_rank"),
        ({"lora_rank": 2, "lora_dropout": 1}, "below, 1"),
        ({"lora_rank": 2, "lora_target_modules": ("c_atn",)}, "Did you mean c_attn"),
        ({"lora_rank": 2, "lora_target_modules": ("lm_head",)}, "They have attn.c_attn"),
    ],
)
def test_bad_flags(model_dir, tmp_path, lora, message):
    with pytest.raises(UserError, match=message):
        check_lora(ModelSettings(str(model_dir)), LoraSettings(**lora), tmp_path)


def test_an_adapter_is_never_left_without_its_base(model_dir, tmp_path):
    with pytest.raises(UserError, match="random weights"):
        check_lora(ModelSettings(model_type="gpt2"), LoraSettings(2), tmp_path)
    adapters.save_random(model_dir, tmp_path)
    for start in (model_dir, tmp_path):
        with pytest.raises(UserError, match="would replace the base model"):
            check_lora(ModelSettings(str(start)), LoraSettings(2), model_dir)
