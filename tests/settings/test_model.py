import pytest

from hfgpt2.errors import UserError
from hfgpt2.settings.model import ModelSettings


@pytest.mark.parametrize(
    ("flags", "base"),
    [
        ({}, "openai-community/gpt2"),
        ({"model_name_or_path": "GPT2-xl"}, "openai-community/gpt2-xl"),
        ({"model_name_or_path": "distilgpt2", "model_type": "gpt2"}, "distilbert/distilgpt2"),
        ({"tokenizer_name": "a/b"}, "openai-community/gpt2"),
        ({"model_type": "gpt2"}, None),
        ({"config_name": "gpt2"}, None),
    ],
)
def test_base_model(flags, base):
    settings = ModelSettings(**flags)
    assert (settings.base_model, settings.from_scratch) == (base, base is None)


@pytest.mark.parametrize("name", ["gpt2", "models/gpt2"])
def test_a_folder_never_passes_for_a_hub_id(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir(parents=True)
    assert ModelSettings(name).base_model == str(tmp_path / name)


def test_overrides_as_people_type_them():
    settings = ModelSettings(config_overrides=" n_layer = 6, ids=[1,[2, 3]],,a=b=c,")
    assert settings.overrides == {"n_layer": "6", "ids": "[1,[2, 3]]", "a": "b=c"}


@pytest.mark.parametrize(
    "flags",
    [
        *({"config_overrides": text} for text in ("n_layer", "a=1,b=", "=2", "a=[1,2")),
        {"max_positions": 0},
        {"add_tokens": ("",)},
        {"model_name_or_path": ""},
    ],
)
def test_bad_values_name_their_flag(flags):
    with pytest.raises(UserError, match=f"--{next(iter(flags))}"):
        ModelSettings(**flags)


def test_the_token_is_never_shown():
    assert "secret" not in repr(ModelSettings(token="secret"))
