"""Inputs past a limit are refused, and long ones are not handled whole."""

import io
import json
from contextlib import contextmanager

import pytest

from hfgpt2.data.read import documents, tables
from hfgpt2.data.read.text_files import Tally
from hfgpt2.data.scored_rows import ScoredRow, _last_word
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.settings import limits
from hfgpt2.tasks.classification.examples import encode_records
from hfgpt2.tasks.classification.records import Record
from tests.support import tasks, tiny
from tests.support.corpora import encode, encode_rows, tokens_of


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(name, content):
        (tmp_path / name).write_text(content)
        return tokens_of(tmp_path, tokenizer, tmp_path / name)

    return read


def test_nesting(read, tokenizer):
    def rows(levels):
        return '{"text": "a"}\n{"text": "b", "x": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert read("a.jsonl", rows(limits.MOST_LEVELS)) == encode_rows(tokenizer, "ab")
    for levels in (limits.MOST_LEVELS + 1, 100_000):
        with pytest.raises(UserError, match="line 2: it is nested more than 200"):
            read("a.jsonl", rows(levels))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\n" + "a" * 2000),
        ("a.csv", 'text\n"' + "a\n" * 2000),
        ("a.jsonl", '{"text": "a"}\n' + json.dumps({"text": "a" * 2000})),
        ("a.jsonl", '{"text": "a"}\n{"text": "' + "a" * 1_000_000),
        ("a.fasta", ">a\n" + "A" * 2000),
    ],
    ids=range(5),
)
def test_the_size_of_a_row(read, monkeypatch, name, content):
    monkeypatch.setattr(limits, "MOST_ROW_CHARACTERS", 1000)
    with pytest.raises(UserError, match="line 2: one row has more than 1,000 characters"):
        read(name, content)


def test_an_object_around_the_rows_may_be_larger(read, monkeypatch, tokenizer):
    monkeypatch.setattr(limits, "MOST_ROW_CHARACTERS", 1000)
    rows = ["a" * 900] * 3
    assert read("a.json", json.dumps({"text": rows})) == encode_rows(tokenizer, rows)


def tsv_cells(content, streamed, opened):
    @contextmanager
    def reopen():
        opened.append(io.StringIO(content))
        yield opened[-1]

    return tables.read_csv(reopen, "a.tsv", None, Tally(), streamed)


@pytest.mark.parametrize(
    ("cell", "text"),
    [("plain", "plain"), ('"a\n""b"""', 'a\n"b"'), ('"So" it', '"So" it'), ('"open', '"open')],
)
def test_a_streamed_tsv_is_not_read_far_ahead(monkeypatch, cell, text):
    monkeypatch.setattr(tables, "LOOKAHEAD_CHARACTERS", 101)
    content, opened = "id\ttext\n" + f"1\t{cell}\n" * 5000, []
    cells = tsv_cells(content, True, opened)
    assert next(cells) == text
    assert sum(file.tell() for file in opened) < 2000
    assert [text, *cells] == list(tsv_cells(content, False, [])) == [text] * 5000


def test_a_late_stray_quotation_mark_does_not_end_a_stream(monkeypatch, caplog):
    monkeypatch.setattr(tables, "LOOKAHEAD_CHARACTERS", 20)
    content = 'Title\nid\ttext\n1\t"a"\n' + "2\tb\n" * 20 + '3\t"So" it\n4\t"c"\n'
    rest = [*"b" * 20, '"So" it', '"c"']
    assert list(tsv_cells(content, False, [])) == ['"a"', *rest]
    assert list(tsv_cells(content, True, [])) == ["a", *rest]
    assert "line 24: a quotation mark is out of place" in caplog.text


@pytest.fixture
def longest(monkeypatch):
    """The most characters that a tokenizer was given at once."""
    sizes, real = [0], Encoder.reference_batch

    def measured(self, texts):
        sizes.append(sum(map(len, texts)))
        return real(self, texts)

    monkeypatch.setattr(Encoder, "reference_batch", measured)
    monkeypatch.setattr("hfgpt2.data.read.long_texts._SHORT_CHARACTERS", 1000)
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 1000)
    return lambda: max(sizes)


LONG = tiny.prose(40_000).rstrip()


@pytest.mark.parametrize("make", [tiny.tokenizer, tasks.word_pieces])
def test_a_long_row_is_scored_from_pieces(longest, make):
    ids, encoder = encode(make(), LONG), Encoder(make())
    assert documents.encode_long(encoder, LONG).tolist() == ids
    assert _last_word(ScoredRow(1, "", LONG), encoder, 64).ids[-64:].tolist() == ids[-64:]
    assert longest() < 10_000


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_cell_is_cut_before_it_is_tokenized(longest, monkeypatch, side):
    tokenizer, given = tasks.word_pieces(), []
    tokenizer.truncation_side = side
    expected = tokenizer("a b", LONG, truncation=True, max_length=32)["input_ids"]
    real = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda *a, **k: given.append(a[1:]) or real(*a, **k)
    )
    config = tasks.model("BertForMaskedLM").config
    examples = encode_records("", [Record("a b", LONG, None, "")], None, tokenizer, config, 32)
    assert (examples[0][0].tolist(), examples.cut) == (expected, 1)
    assert max(longest(), *map(len, map(str, given))) < 10_000
