"""A labelled file gives the same rows however it was saved, or a message with the cause."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfgpt2.data.read import json_files
from hfgpt2.data.read.sources import local_source
from hfgpt2.errors import UserError
from hfgpt2.tasks.classification.records import Columns, read_records

ROWS = [("1", '"So", it goes'), ("0", "好; no")]
JSONL = "".join(json.dumps({"label": int(label), "text": text}) + "\n" for label, text in ROWS)
SAME_ROWS = {
    "uer.tsv": 'label\ttext_a\n1\t"So", it goes \n0\t好; no\n',
    "uer.txt": 'label\ttext_a\n1\t"So", it goes\n0\t好; no',
    "windows.tsv": '\ufeffT\r\nText A\tLABEL\r\n"So", it goes\t1\r\n\t\r\n好; no\t0\r\n\r\n',
    "excel.tsv": 'label\ttext\n1\t"""So"", it goes"\n0\t好; no\n',
    "plain.csv": 'id,text,label\n7,"""So"", it goes",1\n8,好; no,0\n',
    "european.csv": 'label;text\n1;"""So"", it goes"\n0;"好; no"\n',
    "glue.tsv": 'sentence\tlabel\n"So", it goes\t1\n好; no\t0\n',
    "lines.jsonl": JSONL.replace("\n", "\n\n"),
    "array.json": json.dumps({"data": [{"Label": label, "text": text} for label, text in ROWS]}),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, labelled=True, **columns):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode())
        source = local_source(tmp_path / name, name=name)
        return read_records([source], Columns(**columns), "utf-8", labelled=labelled)

    return read


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_form_gives_the_same_rows(read, name):
    assert [(row.label, row.text) for row in read(name, SAME_ROWS[name])] == ROWS


def test_parquet(read, tmp_path):
    pq.write_table(
        pa.table({"label": [1, 0], "text": [t for _, t in ROWS]}), tmp_path / "a.parquet"
    )
    assert [(row.label, row.text) for row in read("a.parquet", None)] == ROWS


def test_pairs_under_their_usual_names_or_others(read):
    (usual,) = read("a.tsv", "Pairs\ntext_b\tlabel\ttext_a\nb\tyes\ta\n")
    (named,) = read("a.csv", "q,r,ok\na,b,yes\n", text="q", pair="r", label="ok")
    assert usual[:3] == named[:3] == ("a", "b", "yes")


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.tsv", 'text_a\n"one\n\ntwo, 3\t4"\n\n', ['"one', "", 'two, 3\t4"', ""]),
        ("a.tsv", "label\ttext_a\n?\tone\n\t\n\n1\n", ["one", "", ""]),
        ("a.csv", 'text\n"one\ntwo"\n""\nthree, four\n', ["one\ntwo", "", "three, four"]),
        ("a.txt", 'one\n\n"text\ntext\n', ["one", "", '"text', "text"]),
        ("a.txt", 'text_a\n"one\ntwo"\n', ['"one', 'two"']),
        ("a.jsonl", '{"text": null}\n{}\n{"text": 12}\n"one"\n', ["", "", "12", "one"]),
    ],
)
def test_rows_to_predict_keep_their_places(read, name, content, texts):
    assert [row.text for row in read(name, content, labelled=False)] == texts


def test_a_row_knows_its_line(read, monkeypatch):
    assert [row.place for row in read("a.csv", 'T\nlabel,text\n1,"a\nb"\n\n0,c\n')] == [
        "a.csv, line 3",
        "a.csv, line 6",
    ]
    monkeypatch.setattr(json_files, "READ_CHARACTERS", 7)
    places = [row.place for row in read("a.jsonl", SAME_ROWS["lines.jsonl"] * 9)]
    assert places == [f"a.jsonl, line {line}" for line in range(1, 36, 2)]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.tsv", "1\tgood film\n0\tbad\n", {}, "no column is named 'label'.*add a header"),
        ("a.tsv", "good\nbad\n", {"labelled": False}, "no column is named 'text'"),
        ("a.tsv", "label\ttext_a\n", {}, "it has no rows"),
        ("a.tsv", "label\ttext_a\n1\ta\n0\tb\tc\n", {}, "line 3: 3 cells"),
        ("a.csv", "label,q,r\n1,a,b\n", {}, "--text_column"),
        ("a.csv", "label,text\n1,a\n", {"pair": "r"}, "named 'r'.*--text_pair_column"),
        ("a.csv", "label,text\n1,a\n", {"text": "label"}, "the same column"),
        ("a.jsonl", JSONL + '{"label": [1, 2], "text": "a"}', {}, "line 3: found"),
        ("a.csv", "label,text,body\n1,,a\n", {}, "every row's text is empty"),
        ("a.fasta", ">a\nMK\n", {}, "no table"),
    ],
)
def test_mistakes(read, name, content, options, message):
    with pytest.raises(UserError, match=message):
        read(name, content, **options)
