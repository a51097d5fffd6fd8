"""A column is never picked by elimination when the rows hold text somewhere else."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from hfgpt2.data import columns, json_files
from hfgpt2.data.documents import Reader
from hfgpt2.data.labels import find_labels, label_ids
from hfgpt2.data.records import Columns, read_records
from hfgpt2.data.sources import local_source
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from tests.support.corpora import encode_rows, tokens_of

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
        ("a.jsonl", [{"m": [{"c": "a"}, {"c": [{"text": "b"}]}]}], "m.c.text", ["a\nb"]),
        ("a.jsonl", [{"body": "a", "scores": {"x": [1.5]}}], None, ["a"]),
        ("a.jsonl", [{"text": "a", "tags": ["b"]}, {"text": float("nan")}], None, ["a", ""]),
        ("a.csv", "Reviews\nid,review\n1,good film\n", "review", ["good film"]),
        ("a.csv", "Text\n\nid,text\n1,good film\n", None, ["good film"]),
        ("a.csv", "text\nYes, sir\nNo, madam\n", None, ["Yes, sir", "No, madam"]),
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
    ],
)
def test_a_thousand_is_not_one(records, written, labels, ids):
    rows = records("a.jsonl", [{"text": "a", "label": label} for label in written])
    assert (find_labels(rows), label_ids(rows, labels)) == (labels, ids)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Call, text, or write\nsecond\nthird\n", ["Call, text, or write", "second", "third"]),
        ("Call; text\n", ["Call; text"]),
        ("Call,\xa0text\nb\n", ["Call,\xa0text", "b"]),
        ("id, text\n1, one\n", ["one"]),
        ("Title\nid\ttext\n1\tone\n", ["one"]),
    ],
)
def test_a_sentence_is_no_header(records, content, expected):
    assert [row.text for row in records("a.txt", content, labelled=False)] == expected
