"""A column is never picked by elimination when the rows hold text somewhere else."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from hfgpt2.data.read import arrow_files, columns, json_files
from hfgpt2.data.read.documents import Reader
from hfgpt2.data.read.sources import local_source
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.tasks.classification.labels import find_labels, label_ids
from hfgpt2.tasks.classification.records import Columns, read_records
from tests.support.corpora import encode_rows, load, tokens_of

CHATS = [
    {
        "title": f"talk_{n}",
        "turns": [{"from": "human", "value": f"Q{n}?"}, {"from": "gpt", "value": f"A{n}."}],
        "meta": {"grade": n},
    }
    for n in range(2)
]
ENDINGS = ["jsonl", "json", "parquet", "arrow", "feather"]


def write(path, content):
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in content))
    elif path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        save = pq.write_table if path.suffix == ".parquet" else feather.write_feather
        save(pa.Table.from_pylist(content), path)
    return path


@pytest.fixture
def texts(tmp_path):
    def texts(name, content, column=None):
        source = local_source(write(tmp_path / name, content))
        return [text for text, _ in Reader(DataSettings(text_column=column), "|").fragments(source)]

    return texts


@pytest.fixture
def records(tmp_path):
    def records(name, content, labelled=True, **named):
        source = local_source(write(tmp_path / name, content))
        return read_records([source], Columns(**named), "utf-8", labelled=labelled)

    return records


@pytest.mark.parametrize("ending", ENDINGS)
def test_nested_text_is_listed_and_then_read_by_its_path(texts, records, ending):
    name, listing = f"a.{ending}", r"'turns.from', 'turns.value'.*--text_column"
    for read in (texts, lambda *file: records(*file, labelled=False)):
        with pytest.raises(UserError, match=listing):
            read(name, CHATS)
        with pytest.raises(UserError, match=listing):
            read(name, [chat | {"title": 1} for chat in CHATS])
    for path in ("turns.value", "turns[].value", "Turns[*].Value"):
        assert texts(name, CHATS, path) == ["Q0?\nA0.", "Q1?\nA1."]
    for path in ("turns.1.value", "turns[-1].value"):
        assert texts(name, CHATS, path) == ["A0.", "A1."]
    for path in ("turns", "turns.valeu"):
        with pytest.raises(UserError, match=listing):
            texts(name, CHATS, path)
    rows = records(name, CHATS, text="turns.0.value", pair="turns.1.value", label="meta.grade")
    assert [row[:3] for row in rows] == [("Q0?", "A0.", "0"), ("Q1?", "A1.", "1")]


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.json", {"data": [{"text": "a"}, {"text": "b"}]}, "data.text", ["a", "b"]),
        ("a.json", {"v": "one", "data": CHATS}, "turns.0.value", ["Q0?", "Q1?"]),
        ("a.jsonl", CHATS[:1], "turns.value", ["Q0?\nA0."]),
        ("a.jsonl", [{"a.b": "own", "a": {"b": "deep"}}], "a.b", ["own"]),
        ("a.jsonl", [{"lines": ["a", "b"]}, {"lines": ["c"]}], "lines", ["a\nb", "c"]),
        ("a.json", [chat["turns"] for chat in CHATS], "value", ["Q0?\nA0.", "Q1?\nA1."]),
        ("a.jsonl", [chat["turns"] for chat in CHATS], "value", ["Q0?\nA0.", "Q1?\nA1."]),
        ("a.jsonl", [{"m": [{"c": "a"}, {"c": [{"text": "b"}]}]}], "m.c.text", ["a\nb"]),
        ("a.jsonl", [{"body": "a", "scores": {"x": [1.5]}}], None, ["a"]),
        ("a.jsonl", [{"text": "a", "tags": ["b"]}, {"text": float("nan")}], None, ["a", ""]),
        ("a.csv", "Reviews\nid,review\n1,good film\n", "review", ["good film"]),
        ("a.csv", "Text\n\nid,text\n1,good film\n", None, ["good film"]),
        ("a.csv", "text\nYes, sir\nNo, madam\n", None, ["Yes, sir", "No, madam"]),
        ("a.csv", "line\nYes, sir\nNo, madam\n", "line", ["Yes, sir", "No, madam"]),
        (
            "a.csv",
            "review\nGood, very\nBad\nOh, my, no\n",
            None,
            ["Good, very", "Bad", "Oh, my, no"],
        ),
        ("a.csv", "Reviews\n,review\n0,good film\n", "review", ["good film"]),
        ("a.json", {"text": {"3": "a", "1": "b"}, "label": {"3": 0, "1": 1}}, None, ["a", "b"]),
        ("a.json", {"0": {"text": "a"}, "1": {"text": "b"}}, None, ["a", "b"]),
        ("a.csv", "text\nCall, text, or go\nHi, you\n", None, ["Call, text, or go", "Hi, you"]),
        ("a.json", [["doc-1", "a"], ["doc-2", "b"]], "1", ["a", "b"]),
        ("a.fasta", ">a\nMK:VA/C?~\n", None, ["|\n", "MK:VA/C?~\n"]),
    ],
)
def test_the_right_text(texts, name, content, column, expected):
    assert texts(name, content, column) == expected


LATE = [{"title": "a", "body": None}] * 60 + [{"title": "b", "body": "the real text"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Reviews\nid,review\n1,a good film\n2,bad plot\n", "'id', 'review'"),
        ("a.csv", "My reviews;\n\nRow Id;Review\n1;good\n", "'Row Id', 'Review'"),
        ("a.jsonl", [{"doc_id": "x1", "input_ids": [1, 2]}], "'doc_id', 'input_ids'"),
        ("a.parquet", [{"title": "x", "content": b"the text"}], "'title', 'content'"),
        ("a.json", {"body": "the whole long text", "tags": [{"name": "x"}]}, "'tags.name'"),
        ("a.csv", "Reviews\n#,review (en)\n1,good\n2,bad\n", r"'#', 'review \(en\)'"),
        ("a.csv", "Reviews\n,review\n0,good\n1,bad\n", "'', 'review'"),
        ("a.csv", "Reviews\nid,review,note\n1,good\n2,bad,x\n", "'id', 'review', 'note'"),
        ("a.csv", "Reviews\nid,review\n1,good\n2,bad\nTotal: 2\n", "'id', 'review'"),
        ("a.csv", "line\nYes, sir\nNo, madam\n", "whole line is a text, pick 'line'"),
        ("a.parquet", [{"source": "wiki", "input_ids": [1, 2]}], "save the ids"),
        ("a.jsonl", [{"docId": "x1", "score": 1}], "'docId', 'score'"),
        ("a.jsonl", [{"label": "good", "features": [0.5]}], "'label', 'features'"),
        ("a.jsonl", [*LATE[:60], {"title": "a long title", "text": "b"}], "has text in 'text'"),
        ("a.jsonl", LATE, "row 61: it has text in 'body'"),
        ("a.csv", "title,body\n" + "a,\n" * 60 + "b,the real text\n", "line 62.*in 'body'"),
        ("a.fasta", ">a\nMKV>b two\nMAA\n", "line 2: '>' is no residue"),
        ("a.fasta", ">a\n1 mkv\n", "line 2: '1' is no residue"),
    ],
)
def test_what_would_be_a_guess_is_refused(texts, name, content, message):
    with pytest.raises(UserError, match=message):
        texts(name, content)


def test_text_that_begins_late_stops_a_classifier_too(records):
    with pytest.raises(UserError, match="row 61: it has text in 'body'"):
        records("a.jsonl", LATE, labelled=False)


def test_bytes_may_be_the_text_of_a_classifier(records):
    with pytest.raises(UserError, match="bytes at 'content'"):
        records("a.parquet", [{"title": "x", "content": b"the text", "label": 1}])


def test_a_bare_list_of_cells_has_no_column_named_text(texts):
    with pytest.raises(UserError, match="row 1: found"):
        texts("a.json", [["doc-1", "a"], ["doc-2", "b"]], "text")


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize(("column", "is_same"), [("body", True), ("meta.site", False)])
def test_a_stream_is_the_same_once_its_guessed_column_is_named(
    tmp_path, tokenizer, monkeypatch, ending, column, is_same
):
    path = write(tmp_path / f"a.{ending}", [{"body": "the text", "meta": {"site": "x"}}] * 2)
    with monkeypatch.context() as patch:  # as the first release chose
        for module in (json_files, arrow_files):
            patch.setattr(module, "choose_column", lambda *_: 0)
        stored = load(tmp_path, tokenizer, path, streaming=True).fingerprint
    flags = {"streaming": True, "text_column": column}
    assert load(tmp_path, tokenizer, path, **flags).is_same_data(stored) == is_same
    assert not load(tmp_path, tokenizer, path, block_size=8, **flags).is_same_data(stored)


def test_tokens_cached_from_a_wrong_guess_are_not_used(tmp_path, tokenizer, monkeypatch):
    path = write(tmp_path / "a.jsonl", LATE)
    with monkeypatch.context() as patch:
        patch.setattr(json_files, "refuse_other_text", lambda *_: None)
        assert tokens_of(tmp_path, tokenizer, path) == encode_rows(tokenizer, ["a"] * 60 + ["b"])
    (record,) = tmp_path.glob(".cache/hfgpt2/tokens-*.json")
    stored = json.loads(record.read_text())
    del stored["checked"]
    record.write_text(json.dumps(stored))
    monkeypatch.setattr("hfgpt2.data.inspection.SAMPLE_CHARACTERS", columns.SAMPLE_ROWS)
    with pytest.raises(UserError, match="text in 'body'"):
        tokens_of(tmp_path, tokenizer, path)


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_nan_is_a_missing_label(records, ending):
    rows = [{"text": "a", "label": label} for label in (1.0, 0.0, float("nan"))]
    with pytest.raises(UserError, match=r"(line|row) 3: the label is empty"):
        find_labels(records(f"a.{ending}", rows))


@pytest.mark.parametrize("label", ["NaN", "#DIV/0!"])
def test_what_a_spreadsheet_writes_for_no_value_is_no_class(records, label):
    with pytest.raises(UserError, match=f"line 3: {label} is a missing label"):
        find_labels(records("a.csv", f"text,label\na,good\nb,{label}\n"))


@pytest.mark.parametrize(
    ("written", "labels", "ids"),
    [
        (["1,000", "1", "10", "10,000"], ["1", "10", "1,000", "10,000"], [2, 0, 1, 3]),
        (["1.000", "1", "1,0"], ["1", "1.000"], [1, 0, 0]),
        (["1.000", "2.000"], ["1", "2"], [0, 1]),
        (["1,000", "0,000"], ["0", "1"], [1, 0]),
        (["1.000", "0.500", "0.000"], ["0", "1", "0.500"], [1, 2, 0]),
        (["1,000", "0,500"], ["1", "0,500"], [0, 1]),
        (["-1.000", "1.000", "0"], ["-1", "0", "1"], [0, 2, 1]),
    ],
)
def test_a_thousand_is_not_one(records, written, labels, ids):
    rows = records("a.jsonl", [{"text": "a", "label": label} for label in written])
    assert (find_labels(rows), label_ids(rows, labels)) == (labels, ids)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Call, text, or write\nsecond\nthird\n", ["Call, text, or write", "second", "third"]),
        ("Call, text, or go\nHi, you\n", ["Call, text, or go", "Hi, you"]),
        ("Call; text\n", ["Call; text"]),
        ("Call,\xa0text\nb\n", ["Call,\xa0text", "b"]),
        ("id, text\n1, one\n", ["one"]),
        ("row id,text\n1,one\n2\n3\n", ["one", "", ""]),
        ("sentence\tlabel\none\t1\n", ["one"]),
        ("Title\nid\ttext\n1\tone\n", ["one"]),
    ],
)
def test_a_sentence_is_no_header(records, content, expected):
    assert [row.text for row in records("a.txt", content, labelled=False)] == expected
