import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, LlamaConfig, LlamaForCausalLM, T5Config

from hfgpt2.errors import UserError
from hfgpt2.models.weights.loading import load_config, load_model, load_tokenizer
from hfgpt2.settings.model import ModelSettings
from tests.support import tiny, zero_ranks
from tests.support.hub import LoopbackHub, Repo


def load(name=None, **flags):
    settings = ModelSettings(name and str(name), **flags)
    tokenizer = load_tokenizer(settings)
    config = load_config(settings, tokenizer)
    return load_model(settings, config, tokenizer), tokenizer, config


@pytest.fixture
def copied(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with LoopbackHub() as hub:
        hub.patch(monkeypatch, tmp_path)
        yield hub


def loss(model, tokens):
    with torch.no_grad():
        return model.eval()(tokens, labels=tokens).loss.item()


def test_weights_load_as_float32_and_quietly(copied, capfd, caplog):
    stored = tiny.gpt2().bfloat16()
    stored.save_pretrained(copied)
    capfd.readouterr()
    with caplog.at_level(logging.INFO, "hfgpt2"):
        model, _, _ = load(copied, dtype="bfloat16", model_type="GPT2")
    torch.testing.assert_close(model.state_dict(), stored.float().state_dict(), rtol=0, atol=0)
    assert "kept in float32" in caplog.text
    assert "Loading" not in capfd.readouterr().err


def test_the_config_is_final_and_stays_untouched(model_dir):
    model, tokenizer, config = load(model_dir, add_tokens=("<|a|>", tiny.END), max_positions=128)
    assert len(tokenizer) == config.vocab_size == len(model.lm_head.weight) == tiny.VOCAB + 1
    assert config.n_positions == config.n_ctx == len(model.transformer.wpe.weight) == 128
    assert model.lm_head.weight is model.transformer.wte.weight
    assert tokenizer("a<|a|>")["input_ids"][-1] == tiny.VOCAB
    assert tokenizer.decode([0], skip_special_tokens=True) == ""
    model.config.use_cache = False
    assert config.use_cache


def test_added_tokens_leave_a_model_with_very_negative_logits_alone(copied):
    model = tiny.gpt2()
    with torch.no_grad():
        model.transformer.ln_f.bias += 1
        model.transformer.wte.weight -= 3
    model.save_pretrained(copied)
    tokens = torch.randint(tiny.VOCAB, (2, 32))
    assert model(tokens).logits.max() < -80
    grown, _, _ = load(copied, add_tokens=("<|a|>", "<|b|>"))
    assert loss(grown, tokens) == pytest.approx(loss(model, tokens), abs=0.01)


@pytest.mark.pretrained
def test_added_tokens_leave_pretrained_gpt2_alone(pretrained_gpt2):
    model, tokenizer, _ = load(pretrained_gpt2, add_tokens=("<|a|>", "<|b|>"))
    tokens = torch.tensor(tokenizer(tiny.prose(300))["input_ids"])
    with torch.no_grad():
        logits = model(tokens[None, :-1]).logits[0]
    old, new = (torch.nn.functional.cross_entropy(x, tokens[1:]) for x in (logits[:, :-2], logits))
    assert logits.shape[1] == 50259
    assert new - old < 1e-4


def test_embeddings_and_positions_never_shrink(copied):
    tiny.gpt2(vocab_size=320).save_pretrained(copied)
    model, _, config = load(copied, add_tokens=("<|a|>",), max_positions=16)
    assert (len(model.lm_head.weight), config.vocab_size, config.n_positions) == (320, 320, 64)


def test_overrides_reach_a_pretrained_model(model_dir):
    overrides = "attn_pdrop=0.25,scale_attn_weights=False,pad_token_id=0,layer_norm_epsilon=1e-6"
    model, _, config = load(model_dir, config_overrides=overrides)
    attention = model.transformer.h[0].attn
    assert (attention.attn_dropout.p, attention.scale_attn_weights) == (0.25, False)
    assert (config.pad_token_id, model.transformer.ln_f.eps) == (0, 1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("attn_drop=0", "Did you mean attn_pdrop"),
        ("attn_pdrop=10", "a rate"),
        ("use_cache=maybe", "true or false"),
        ("n_layer=two", "a number"),
        ("n_layer=1.5", "n_layer"),
        ("n_head=4", "need n_head=2"),
        ("n_positions=128", "Use --max_positions"),
        ("n_inner=8", "another shape"),
        ("tie_word_embeddings=false", "lm_head.weight"),
    ],
)
def test_bad_overrides(model_dir, overrides, message):
    with pytest.raises(UserError, match=message):
        load(model_dir, config_overrides=overrides)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("gpt2", "n_layer=3,n_embd=48,n_head=2"),
        ("gpt-neo", "num_layers=3,hidden_size=48,num_heads=2"),
        ("llama", "num_hidden_layers=3,hidden_size=64,intermediate_size=64"),
    ],
)
def test_from_scratch_is_initialized_like_the_stock_model(model_dir, kind, overrides):
    model, _, config = load(
        model_type=kind, config_overrides=overrides, tokenizer_name=str(model_dir), max_positions=40
    )
    assert (config.vocab_size, config.eos_token_id) == (tiny.VOCAB, 0)
    stock = dict(type(model)(config).named_parameters())
    assert stock.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        assert parameter.std().item() == pytest.approx(stock[name].std().item(), rel=0.1), name
        assert parameter.mean().item() == pytest.approx(stock[name].mean().item(), abs=3e-3), name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model_type": "gtp2"}, "Try gpt2"),
        ({"model_type": "bert"}, "not a causal"),
        ({"config_overrides": "n_embd=50"}, "Set n_head to a divisor"),
        ({"config_overrides": "n_layer=0"}, "n_layer is 0"),
        ({"config_overrides": "n_layer=1,n_embd=12,activation_function=nope"}, "nope"),
    ],
)
def test_bad_architectures(model_dir, flags, message):
    with pytest.raises(UserError, match=message):
        load(**{"model_type": "gpt2", "tokenizer_name": str(model_dir)} | flags)


def test_a_bare_config_gets_gpt2s_tokenizer_and_says_so(hub, model_dir, tmp_path, caplog):
    files = {path.name: path.read_bytes() for path in model_dir.iterdir()}
    hub.repos["openai-community/gpt2"] = Repo(branches={"main": files})
    tiny.gpt2().config.to_json_file(tmp_path / "small.json")
    with caplog.at_level(logging.INFO, "hfgpt2"):
        model, tokenizer, _ = load(config_name=str(tmp_path / "small.json"))
    assert (len(tokenizer), model.config.n_embd) == (tiny.VOCAB, 32)
    assert "GPT-2's" in caplog.text
    hub.repos["tester/bare"] = Repo(branches={"main": {"config.json": files["config.json"]}})
    assert len(load(config_name="tester/bare")[1]) == tiny.VOCAB


def test_another_causal_model_loads_and_grows(copied):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **shape, **tiny.IDS)).save_pretrained(copied)
    model, _, _ = load(copied, add_tokens=("<|a|>",))
    assert len(model.lm_head.weight) == len(model.model.embed_tokens.weight) == tiny.VOCAB + 1


def _drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "no weights"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "cannot read its weights"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "no tokenizer"),
        (lambda f: BertConfig().save_pretrained(f), "not a causal"),
        (lambda f: T5Config().save_pretrained(f), "not a causal"),
        (_drop_a_weight, "c_fc.weight, would start random"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_a_broken_folder_gets_one_message(copied, harm, message):
    harm(copied)
    with pytest.raises(UserError, match=message) as caught:
        load(copied)
    assert str(copied) in str(caught.value)


def test_a_model_type_that_disagrees(model_dir):
    with pytest.raises(UserError, match="is a gpt2 model"):
        load(model_dir, model_type="gpt_neo")


def test_hub_failures_get_one_message(hub, model_dir, monkeypatch):
    files = {"config.json": (model_dir / "config.json").read_bytes()}
    hub.repos["tester/bare"] = Repo(branches={"main": files})
    with pytest.raises(UserError, match="no such model on the Hub"):
        load("tester/absent")
    with pytest.raises(UserError, match="no tokenizer"):
        load("tester/bare")
    with pytest.raises(UserError, match="no weights"):
        load("tester/bare", tokenizer_name=str(model_dir))
    with pytest.raises(UserError, match="no revision v9"):
        load("tester/bare", model_revision="v9")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="cannot be reached"):
        load("tester/other")


@pytest.mark.parametrize("case", ["scratch", "grown"])
def test_zero3_with_bf16_gives_the_unsharded_float32_weights(case):
    folder = zero_ranks.results()
    expected = {name: p.detach() for name, p in zero_ranks.load(folder, case).named_parameters()}
    torch.testing.assert_close(torch.load(folder / f"{case}.pt"), expected, rtol=0, atol=5e-6)
