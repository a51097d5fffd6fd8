"""A shrunken model must compute what the original does with the other layers taken out."""

import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

from hfgpt2.commands.shrink import main
from hfgpt2.errors import UserError
from hfgpt2.models.weights import files as weight_files
from hfgpt2.settings.commands.shrink import ShrinkSettings
from tests.support import launch, runs, tiny
from tests.support.hub import USER, LoopbackHub, Repo

SHAPE = tiny.IDS | {"num_hidden_layers": 5, "hidden_size": 32, "num_attention_heads": 2}
DECODER = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}
NEO = {"num_layers": 5, "attention_types": [[["global", "local"], 2], [["global"], 1]]}
WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3}


def built(architecture, **values):
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    return model_class(model_class.config_class(**values))


# Each with the path of its layers.
MODELS = {
    "gpt2": (lambda: tiny.gpt2(n_layer=5), "h"),
    "scaled": (lambda: tiny.gpt2(n_layer=5, scale_attn_by_inverse_layer_idx=True), "h"),
    "neo": (lambda: tiny.gpt_neo(**NEO), "h"),
    "bert": (lambda: built("BertForMaskedLM", **SHAPE, intermediate_size=48), "encoder.layer"),
    "llama": (lambda: built("LlamaForCausalLM", **DECODER), "layers"),
}


def saved(model, folder, **options):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)  # far from uniform attention
    model.save_pretrained(folder, **options)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def shrink(*words):
    main([*map(str, words)])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return saved(tiny.gpt2(n_layer=5), tmp_path_factory.mktemp("large"))


@pytest.fixture(scope="module")
def small(large, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    shrink(large, "--num_layers", 2, "--output_dir", folder)
    return folder


@pytest.mark.parametrize("kind", MODELS)
def test_computes_what_the_kept_layers_did(kind, tmp_path):
    make, path = MODELS[kind]
    model, kept, out = make().eval(), [1, 3, 4], tmp_path / "small"
    source = saved(model, tmp_path / "large", max_shard_size="50KB")
    shrink(source, "--keep_layers", "1,3-4", "--output_dir", out)

    loaded, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [type(model).__name__]
    layers = model.base_model.get_submodule(path)
    del layers[2], layers[0]
    assert len(layers) == len(kept) == loaded.config.num_hidden_layers
    ids = torch.randint(tiny.VOCAB, (2, 24))
    wanted, got = (side(ids, use_cache=False).logits for side in (model, loaded))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
    text = tiny.prose(200)
    assert AutoTokenizer.from_pretrained(out).encode(text) == tiny.tokenizer().encode(text)


def test_each_layer_keeps_its_window(tmp_path):
    source = saved(built("Qwen2ForCausalLM", **DECODER, **WINDOWS), tmp_path / "large")
    shrink(source, "--num_layers", 2, "--output_dir", tmp_path / "small")
    layers = AutoModel.from_pretrained(tmp_path / "small").layers
    assert [layer.self_attn.sliding_window for layer in layers] == [None, 4]


def test_the_result_trains(large, text_file, tmp_path):
    words = ("shrink", "--model_name_or_path", large, "--num_layers", 3, "--output_dir", tmp_path)
    done = launch.run(*words, ranks=2).ok()
    size = tiny.gpt2(n_layer=3).num_parameters()
    assert done.stdout == f"Wrote {tmp_path}: layers 0, 2, 4 of 5, {size:,} parameters.\n"
    assert str(large) not in (tmp_path / "README.md").read_text()
    launch.run(*runs.flags(tmp_path, text_file, tmp_path / "run", "--max_steps", 1)).ok()


@pytest.mark.parametrize("layout", ["pickled", "unprefixed"])
def test_old_layouts(large, small, tmp_path, layout):
    model = transformers.GPT2LMHeadModel.from_pretrained(large)
    model.config.dtype = torch.float16
    model.config.save_pretrained(tmp_path)
    if layout == "pickled":
        torch.save(model.half().state_dict(), tmp_path / "pytorch_model.bin")
    else:
        mask = {"h.0.attn.bias": torch.ones(1, 1, 64, 64)}
        save_file(model.half().base_model.state_dict() | mask, tmp_path / "model.safetensors")
    shrink(tmp_path, "--num_layers", 2, "--output_dir", tmp_path / "o", "--tokenizer_name", large)
    got, wanted = (
        {name.removeprefix("transformer."): value for name, value in runs.weights(folder).items()}
        for folder in (tmp_path / "o", small)
    )
    torch.testing.assert_close(got, {name: value.half() for name, value in wanted.items()})


def test_a_config_that_understates_the_precision_rounds_nothing(large, small, tmp_path):
    source = shutil.copytree(large, tmp_path / "large")
    config = launch.read_json(source / "config.json")
    runs.write_json(source / "config.json", config | {"dtype": "float16"})
    shrink(source, "--num_layers", 2, "--output_dir", tmp_path / "out")
    assert runs.same_weights(tmp_path / "out", small)


def test_from_the_hub(large, small, tmp_path, monkeypatch):
    with LoopbackHub() as hub:
        hub.patch(monkeypatch, tmp_path)
        files = {path.name: path.read_bytes() for path in large.iterdir()}
        hub.repos[f"{USER}/large"] = Repo(branches={"main": files})
        shrink(f"{USER}/large", "--num_layers", 2, "--output_dir", tmp_path / "out")
        with pytest.raises(UserError, match="no such model on the Hub"):
            shrink(f"{USER}/other", "--num_layers", 2, "--output_dir", tmp_path / "none")
    assert runs.same_weights(tmp_path / "out", small)
    assert f"{USER}/large" in (tmp_path / "out" / "README.md").read_text()


def test_dropped_layers_are_never_read(large, tmp_path, monkeypatch):
    read, original = set(), weight_files._read_safetensors
    monkeypatch.setattr(
        weight_files, "_read_safetensors", lambda p, n: read.add(n) or original(p, n)
    )
    shrink(large, "--keep_layers", 3, "--output_dir", tmp_path)
    assert {name.split(".")[2] for name in read if ".h." in name} == {"3"}


@given(st.integers(1, 100), st.integers(1, 100))
def test_a_count_is_spread_evenly(count, wanted):
    count, wanted = max(count, wanted), min(count, wanted)
    kept = ShrinkSettings("m", num_layers=wanted, output_dir="o").kept_of(count)
    assert len(set(kept)) == wanted and kept[0] == 0
    if wanted > 1:
        gaps = torch.tensor(kept).diff()
        assert kept[-1] == count - 1 and gaps.max() - gaps.min() <= 1


@pytest.mark.parametrize(
    "words", [["0,1,2,7"], ["0", "1", "2", "7"], ["0-2,", "7"], ["[0, 1, 2, 7]"], ["0 - 2,7,"]]
)
def test_ways_to_name_layers(words):
    assert ShrinkSettings("m", keep_layers=words, output_dir="o").kept_of(8) == [0, 1, 2, 7]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ((), "either --num_layers or --keep_layers"),
        (("--num_layers", 2, "--keep_layers", 1), "either --num_layers or --keep_layers"),
        (("--num_layers", 0), "too few"),
        (("--num_layers", 6), "has only 5"),
        (("--keep_layers", "0-999999999"), "no layer 999999999. The model has 0 to 4"),
        (("--keep_layers", "2,1"), "rising order"),
        (("--keep_layers", "0-2,2"), "each layer once"),
        (("--keep_layers", "3-1"), "rising order"),
        (("--keep_layers", "last"), "'last' is no layer"),
        (("--keep_layers", ""), "is no layer"),
    ],
)
def test_bad_choices(large, tmp_path, words, phrase):
    with pytest.raises(UserError, match=phrase):
        shrink(large, *words, "--output_dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("architecture", "values", "phrase"),
    [
        ("AlbertForMaskedLM", SHAPE | {"intermediate_size": 48}, "not one plain list"),
        ("T5Model", {"vocab_size": 301, "d_model": 8, "d_ff": 8, "d_kv": 2}, "not one plain list"),
        ("DiffLlamaForCausalLM", DECODER, "layer 4 would have another self_attn.lambda_init"),
    ],
)
def test_models_that_would_come_out_wrong(tmp_path, architecture, values, phrase):
    saved(built(architecture, **values), tmp_path)
    with pytest.raises(UserError, match=phrase):
        shrink(tmp_path, "--num_layers", 2, "--output_dir", tmp_path / "out")


def test_damaged_models(tmp_path):
    words = (saved(tiny.gpt2(), tmp_path), "--num_layers", 1, "--output_dir", tmp_path / "out")
    config = launch.read_json(tmp_path / "config.json")
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 3}))
    with pytest.raises(UserError, match="config has 3 layers, and its weights 2"):
        shrink(*words)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="files are whole"):
        shrink(*words)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="no weights that can be read"):
        shrink(*words)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_unasked(large, tmp_path):
    with pytest.raises(UserError, match="holds the original"):
        shrink(large, "--num_layers", 1, "--output_dir", large, "--overwrite_output_dir")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        shrink(large, "--num_layers", 1, "--output_dir", tmp_path)
    shrink(large, "--num_layers", 1, "--output_dir", tmp_path, "--overwrite_output_dir")
    assert (tmp_path / "notes.txt").read_text() == "mine"
