"""Every kind of saved model is found, and comes back with its own weights."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from hfgpt2.errors import UserError
from hfgpt2.models.serving import find_served, load_served
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands.serving import ServingSettings, parse_serving
from hfgpt2.settings.model import ModelSettings
from tests.support import saved, tiny, zero_ranks


def load(folder, auto_class=AutoModelForCausalLM, precision="fp32", **named):
    served = find_served(ModelSettings(str(folder), **named))
    return load_served(
        served, ServingSettings(precision), Ranks(0, 1, torch.device("cpu")), auto_class
    )


def assert_same(model, expected, **tolerance):
    assert not model.training and model.lm_head.weight is model.transformer.wte.weight
    wanted = dict(expected.named_parameters())
    torch.testing.assert_close(dict(model.named_parameters()), wanted, **tolerance)


def test_an_unfinished_run_means_its_newest_whole_checkpoint(tmp_path):
    run = saved.model_folder(tmp_path, 77, "running")
    first, _, damaged = (saved.checkpoint(run, step) for step in (9, 10, 11))
    (damaged / "model.safetensors").write_bytes(b"cut")
    assert_same(load(run), saved.model(10))
    assert_same(load(first, precision="bf16"), saved.model(9).bfloat16())


def test_a_folder_in_the_old_pickled_format(tmp_path, tokenizer):
    model = tiny.gpt2()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_same(load(tmp_path), model)


def test_an_adapter_is_merged(model_dir, tmp_path):
    settings = LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), settings)
    adapted.save_pretrained(tmp_path)
    assert_same(load(tmp_path), adapted.merge_and_unload())


def test_trainers_zero_checkpoint_gives_its_master_weights():
    folder = zero_ranks.results()
    weights = dict(load(folder / "trainer").named_parameters())
    torch.testing.assert_close(weights, torch.load(folder / "trainer.pt"), rtol=0, atol=0)


def test_a_head_that_was_never_trained_is_refused(model_dir):
    with pytest.raises(UserError, match=r"score\.weight, would start random"):
        load(model_dir, AutoModelForSequenceClassification)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path, tokenizer):
    tiny.gpt2(vocab_size=100).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="301 tokens and the model only 100"):
        load(tmp_path)


def test_flags_that_make_a_model_are_refused_and_dtype_is_a_precision():
    def parse(*words):
        return parse_serving([*words], "use", "", ModelSettings, ServingSettings)

    assert parse("--dtype", "bfloat16")[1].precision == "bf16"
    with pytest.raises(UserError, match="unknown flag --add_tokens"):
        parse("--add_tokens", "x")
    with pytest.raises(UserError, match="a config alone has no weights"):
        find_served(parse("--config_name", "gpt2")[0])
