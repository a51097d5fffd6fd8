import json
import random
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from hfgpt2.data.read import documents
from hfgpt2.data.store.byte_pairs import BytePairs, NotEquivalent
from hfgpt2.data.store.encoder import Encoder, Piece
from hfgpt2.errors import UserError
from tests.support import tiny
from tests.support.corpora import encode, tokens_of

AWKWARD = [" ", "  ", "\n", "\n\n", "\t", "'s", "'ll", "'", "the", " the", "7", "!", tiny.END]
AWKWARD += ["\x00", "\x1c", "\x85", "\xa0", "\u180e", "\u2003", "é", "語", "😀", "<|", "|>"]
any_text = st.lists(st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"))).map("".join)


def fast_encoder(tokenizer):
    encoder = Encoder(tokenizer)
    encoder.expect(1 << 30)
    assert encoder._fast is not None
    return encoder


def byte_pairs(backend):
    return BytePairs(json.loads(backend.to_str()), backend)


@pytest.fixture(scope="module", params=["tiny", pytest.param("gpt2", marks=pytest.mark.pretrained)])
def pair(request, tokenizer):
    if request.param == "gpt2":
        tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue("pretrained_gpt2"))
    return tokenizer, fast_encoder(tokenizer)


@settings(max_examples=200)
@given(texts=st.lists(any_text, min_size=1, max_size=3))
@example(texts=["a  b a  b a ", " a\n\n b", "a <|endoftext|> a"])
def test_fast_ids_equal_the_tokenizers_on_any_unicode(pair, texts):
    tokenizer, encoder = pair
    expected = [i for text in texts for i in [*encode(tokenizer, text), tokenizer.eos_token_id]]
    assert encoder.encode([Piece(text, 0, True, True) for text in texts]).tolist() == expected


def test_characters_of_recent_unicode_versions_give_the_same_ids(pair):
    tokenizer, encoder = pair
    # Letters or digits since Unicode 15, 15.1, 16 and 17. An apostrophe shows their class.
    for code in (0x11F04, 0x1E4F0, 0x2EBF0, 0x1C89, 0x10D40, 0x10940, 0x11DE0, 0x323B0, 0xA7CE):
        text = f"a{chr(code)}'s 1{chr(code)}'ll !{chr(code)}'d"
        assert encoder.encode_text(text) == encode(tokenizer, text)


def test_a_character_on_which_the_engines_differ_is_left_to_the_tokenizer():
    fast = byte_pairs(tiny.tokenizer().backend_tokenizer)
    fast._pre_tokenizer = pre_tokenizers.Split("é", "isolated")  # to this engine, é is no letter
    assert fast.encode("café") is None
    assert fast.encode("cafe") is not None


def test_a_million_spaces_overflow_nothing(tokenizer):
    text = " " * 1_100_000 + "a"
    encoder = fast_encoder(tokenizer)
    assert tokenizer.decode(encoder.encode([Piece(text, 0, True, False)])) == text


@pytest.mark.parametrize("added", ["<|user|>", "New York"])
def test_added_tokens_stay_whole_on_the_fast_path(added):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([added])
    text = f"New things in York {added} and{added}{added} New"
    assert fast_encoder(tokenizer).encode_text(text) == encode(tokenizer, text)


def hand_made(*merges):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return backend


def test_tokenizers_that_tiktoken_would_change_are_left_alone():
    # BPE makes "abc" into ab + c and stops; tiktoken would join those two.
    with pytest.raises(NotEquivalent, match="cannot reach"):
        byte_pairs(hand_made(("a", "b"), ("b", "c"), ("a", "bc")))
    for added in (["<a>", "<a>b"], ["ab", "bc"], [AddedToken("<a>", lstrip=True)]):
        backend = hand_made(("a", "b"))
        backend.add_tokens(added)
        with pytest.raises(NotEquivalent, match="added token"):
            byte_pairs(backend)
    backend = hand_made(("a", "b"))
    backend.normalizer = normalizers.NFC()
    with pytest.raises(NotEquivalent, match="byte-level"):
        byte_pairs(backend)


TEXTS = {
    "prose": tiny.prose(6000),
    "one line": " ".join(tiny.prose(6000).split()),
    "no spaces": "".join(random.Random(0).choices("語言模型，。", k=6000)),  # noqa: RUF001
    "one word": "".join(random.Random(0).choices("ACGT", k=6000)),
    "one letter": "x" + "A" * 6000,
    "white space": "a" + " " * 3000 + "\n" * 3000 + "b",
    "markers": ("ab" + tiny.END) * 400 + "c",
}


@cache
def learned(kind):
    if kind == "python":
        return ByT5Tokenizer()
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "llama":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        max_token_length=129,
        special_tokens=[tiny.END, "<s>", "<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text[:1500] for text in TEXTS.values()], trainer)
    if kind == "llama":
        backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tiny.END)


@pytest.mark.parametrize("kind", ["gpt2", "fast gpt2", "prefix space", "llama"])
@pytest.mark.parametrize("name", TEXTS)
def test_a_text_cut_into_pieces_gives_the_ids_of_the_whole(tmp_path, monkeypatch, kind, name):
    if kind == "fast gpt2":
        monkeypatch.setattr("hfgpt2.data.store.encoder._SET_UP_PAYS_FROM_CHARACTERS", 0)
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 700)
    monkeypatch.setattr("hfgpt2.data.read.text_files.READ_CHARACTERS", 333)
    sizes, real_encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder,
        "encode",
        lambda self, pieces: sizes.extend(len(p.text) for p in pieces) or real_encode(self, pieces),
    )
    tokenizer = learned(kind.removeprefix("fast "))
    (tmp_path / "a.txt").write_text(TEXTS[name], encoding="utf-8")
    assert tokens_of(tmp_path, tokenizer, tmp_path / "a.txt") == tokenizer(TEXTS[name])["input_ids"]
    # A mark before each text shifts every merge in a run of one letter: that has no exact cut.
    assert max(sizes) < 3400 or (name == "one letter" and kind in ("prefix space", "llama"))


def test_tokens_of_hundreds_of_characters_are_not_cut(tmp_path, monkeypatch):
    backend = hand_made(*[("A" * 2**n,) * 2 for n in range(10)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 1280)
    (tmp_path / "a.txt").write_text("A" * 30_000)
    assert tokens_of(tmp_path, tokenizer, tmp_path / "a.txt") == encode(tokenizer, "A" * 30_000)


def test_each_document_begins_as_the_tokenizer_begins_a_text(tmp_path):
    tokenizer = learned("llama")
    (tmp_path / "a.txt").write_text("the one\n<s>the other\n")
    expected = [1, *encode(tokenizer, "the one"), 0, *encode(tokenizer, "<s>the other"), 0]
    assert tokens_of(tmp_path, tokenizer, tmp_path / "a.txt", line_by_line=True) == expected


def test_a_tokenizer_written_in_python_works(tmp_path):
    tokenizer = learned("python")
    (tmp_path / "a.txt").write_text("ab\ncd\n")
    expected = tokenizer("ab")["input_ids"] + tokenizer("cd")["input_ids"]
    assert tokens_of(tmp_path, tokenizer, tmp_path / "a.txt", line_by_line=True) == expected


def test_without_an_end_token_a_text_works_and_rows_are_refused(tmp_path, text_file):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=hand_made(("t", "h")))
    assert tokens_of(tmp_path, tokenizer, text_file) == encode(tokenizer, tiny.prose(12_000))
    with pytest.raises(UserError, match="eos_token"):
        tokens_of(tmp_path, tokenizer, text_file, line_by_line=True)


def test_truncation_left_on_by_an_earlier_call_cuts_nothing(tmp_path, text_file):
    tokenizer = tiny.tokenizer()
    expected = encode(tokenizer, tiny.prose(12_000))
    tokenizer("some text", truncation=True, max_length=4)
    assert tokens_of(tmp_path, tokenizer, text_file) == expected
