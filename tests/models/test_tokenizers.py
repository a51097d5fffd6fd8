"""The model's own tokenizer rules, in whatever form it comes."""

import io
import json
import shutil

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, BertTokenizer, GPT2Tokenizer

from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.models.tokenizers import load_tokenizer, warn_of_foreign_tokenizer
from hfgpt2.settings.model import ModelSettings
from tests.support import tasks, tiny
from tests.support.corpora import LFS_POINTER, encode

KOREAN = "고양이가 마당에서 노래한다. 아이가 부엌에서 웃는다."


def load(model=None, **flags):
    return load_tokenizer(ModelSettings(model and str(model), **flags))


@pytest.fixture
def bare(tmp_path):
    """A model's folder with no tokenizer."""
    tiny.gpt2(eos_token_id=1).config.save_pretrained(tmp_path / "trained_model")
    return tmp_path / "trained_model"


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
@pytest.mark.parametrize(
    "config", [None, {"eos_token": "</s>"}, {"tokenizer_class": "GPT2Tokenizer"}]
)
def test_the_definition_rules_over_the_class(bare, tmp_path, kind, config):
    own = Tokenizer(getattr(models, kind)())
    own.pre_tokenizer, own.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    learner = trainers.BpeTrainer if kind == "BPE" else trainers.UnigramTrainer
    own.train_from_iterator([KOREAN], learner(special_tokens=["<s>", "</s>"], show_progress=False))
    own.save(str(bare / "tokenizer.json"))
    if config:
        (bare / "tokenizer_config.json").write_text(json.dumps(config))
    load(bare).save_pretrained(saved := shutil.copytree(bare, tmp_path / "saved"))
    for tokenizer in (
        load(bare),
        load(tokenizer_name=str(bare)),
        AutoTokenizer.from_pretrained(saved),
    ):
        assert encode(tokenizer, KOREAN) == own.encode(KOREAN).ids
        assert (tokenizer.eos_token, len(tokenizer)) == ("</s>", own.get_vocab_size())


def test_a_class_that_follows_the_definition_stays(bare, tokenizer):
    tokenizer.backend_tokenizer.save(str(bare / "tokenizer.json"))
    (bare / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert type(load(bare)) is GPT2Tokenizer
    stock = AutoTokenizer.from_pretrained(bare)
    assert Encoder(load(bare)).fingerprint == Encoder(stock).fingerprint


def test_a_cased_definition_is_lowercased_only_if_its_config_says_so(tmp_path):
    tasks.model("BertForMaskedLM").config.save_pretrained(tmp_path)
    vocabulary = {token: at for at, token in enumerate([*tasks.VOCABULARY, "The"])}
    cased = BertTokenizer(vocab=vocabulary, do_lower_case=False)
    cased.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert load(tmp_path)("The", "a") == cased("The", "a")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert load(tmp_path).tokenize("The") == ["the"]


def test_aitextgens_file(bare, tmp_path, tokenizer):
    tokenizer.backend_tokenizer.save(str(file := tmp_path / "aitextgen.tokenizer.json"))
    for name in (None, str(file), str(tmp_path)):
        loaded = load(bare, tokenizer_name=name)
        assert (encode(loaded, KOREAN), loaded.eos_token_id) == (encode(tokenizer, KOREAN), 0)
    tiny.gpt2(vocab_size=999).config.save_pretrained(bare)
    with pytest.raises(UserError, match="no tokenizer"):
        load(bare)
    with pytest.raises(UserError, match=r"config\.json: this is no tokenizer"):
        load(bare, tokenizer_name=str(bare / "config.json"))


@pytest.fixture(scope="module")
def pieces():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([KOREAN]),
        model_writer=(model := io.BytesIO()),
        vocab_size=30,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize(
    ("name", "config"),
    [("spiece.model", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}), ("m.model", None)],
)
def test_sentencepiece(bare, tmp_path, pieces, name, config):
    (bare / name).write_bytes(pieces)
    if config:
        (bare / "tokenizer_config.json").write_text(json.dumps(config))
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(KOREAN)
    load(bare).save_pretrained(tmp_path / "saved")
    for name_ in (bare, bare / name, tmp_path / "saved"):
        tokenizer = load(tokenizer_name=str(name_))
        assert (encode(tokenizer, KOREAN), tokenizer.eos_token_id) == (expected, 2)


def test_sentencepiece_must_be_installed(bare, pieces, monkeypatch):
    (bare / "m.model").write_bytes(pieces)
    monkeypatch.setattr("hfgpt2.models.tokenizer_files.find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install sentencepiece protobuf"):
        load(bare)


@pytest.mark.parametrize("name", ["tokenizer.json", "spiece.model", "vocab.txt", "vocab.json"])
def test_a_pointer_is_no_tokenizer(bare, name):
    (bare / name).write_text(LFS_POINTER)
    for flags in ({}, {"tokenizer_name": str(bare)}, {"tokenizer_name": str(bare / name)}):
        with pytest.raises(UserError, match=f"{name}.*git lfs pull"):
            load(bare, **flags)


def test_a_foreign_tokenizer_draws_a_note(model_dir, bare, tmp_path, caplog):
    tasks.word_pieces().save_pretrained(tmp_path / "other")
    load(model_dir, add_tokens=("<|a|>",)).save_pretrained(tmp_path / "grown")
    for model, name, note in [
        (model_dir, "grown", None),
        (bare, "grown", None),
        (model_dir, "other", "of its ids differ from the model's own"),
        (bare, "other", f"it has {len(tasks.VOCABULARY)} tokens and the model 301"),
    ]:
        caplog.clear()
        settings = ModelSettings(str(model), tokenizer_name=str(tmp_path / name))
        warn_of_foreign_tokenizer(settings, load_tokenizer(settings))
        assert note in caplog.text if note else not caplog.text
