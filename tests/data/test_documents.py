import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.read.documents import Reader
from hfgpt2.data.read.sources import local_source
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from tests.support import tiny
from tests.support.corpora import encode, encode_rows, global_batches, load, tokens_of

ROWS = ['Café, "Blue"; open', "null", "007", "two\nlines", "NA"]
CELLS = ['"Café, ""Blue""; open"', "null", "007", '"two\nlines"', "NA"]
JSONL = "".join(json.dumps({"id": n, "text": row}) + "\n" for n, row in enumerate(ROWS))


def table(header, row, end="\n"):
    return "".join(line + end for line in [header, *(row.format(cell) for cell in CELLS)])


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(name, content, **flags):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tokens_of(tmp_path, tokenizer, path, **flags)

    return read


SAME_ROWS = {
    "one-column.csv": table("text", "{}"),
    "UPPER.CSV": table("id,text", "1,{}"),
    "excel.csv": "\ufeff" + table("Text;id", "{};1,5").replace("\n", "\r\n"),
    "doubled-returns.csv": table("text", "{}", end="\r\r\n"),
    "tabs.csv": table("id\t TEXT ", "1\t{}"),
    "quoted.tsv": table('"id"\t"text"', "1\t{}"),
    "spaces.csv": table("id, text", "1, {}"),
    "title.csv": table("My export,\n\nid,text", "1,{}"),
    "hint.csv": table("sep=;\nid;text", "1;{}"),
    "empty-rows.csv": table("id,text", "1,{}\n\n,\n2, "),
    "trailing-comma.csv": table("text,", "{},"),
    "only-prose.csv": table("label,body", "1,{}"),
    "uer.tsv": table("Title\nlabel\ttext_a", "good\t{}"),
    "words.tsv": table("Label\tText A", "good\t{}"),
    "dated.csv": table("when,body", "2024-01-02T10:00:00Z,{}"),
    "rows.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"'),
    "lines.json": JSONL + '{"id": 9, "text": null}\n',
    "array.json": json.dumps([{"text": row} for row in ROWS], indent=2),
    "strings.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": "one", "data": [{"text": row} for row in ROWS]}),
    "columns.json": json.dumps({"text": ROWS}),
    "no-ending": JSONL,
    "no-ending.gz": gzip.compress(JSONL.encode()),
    "rows.jsonl.gz": gzip.compress(JSONL.encode()),
    "rows.jsonl.bz2": bz2.compress(JSONL.encode()),
    "rows.jsonl.xz": lzma.compress(JSONL.encode()),
    "rows.jsonl.zst": zstd(JSONL[:50].encode()) + zstd(JSONL[50:].encode()),
    "rows.csv.gz": gzip.compress(table("id\ttext", "1\t{}").encode()),
    "rows.parquet": parquet(id=range(6), Text=[*ROWS, None]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_tables_as_people_save_them_give_the_same_tokens(read, tokenizer, name):
    assert read(name, SAME_ROWS[name]) == encode_rows(tokenizer, ROWS)


@pytest.mark.parametrize(
    ("name", "content", "flags", "rows"),
    [
        ("raw.tsv", 'label\ttext_a\n1\t"So" it\n0\t"goes\n', {}, ['"So" it', '"goes']),
        ("open.tsv", 'id\ttext\n1\t"So it\n0\tgoes"\n', {}, ['"So it', 'goes"']),
        ("whole.tsv", 'label\ttext_a\n1\t"So"\n', {}, ['"So"']),
        ("excel.tsv", 'label\ttext_a\n1\t"""So"""\n0\t"a, b"\n', {}, ['"So"', "a, b"]),
        ("typed.csv", "text\nOne, two; three\n", {}, ["One, two; three"]),
        ("word.csv", "a,b\nx,text\ny,more\n", {"text_column": "B"}, ["text", "more"]),
        ("number.jsonl", '{"text": 1.50}', {}, ["1.50"]),
        ("book.csv", 'text\n"' + "word\n" * 30_000 + '"\n', {}, ["word\n" * 30_000]),
        ("lines.txt", " a b\r\n\r\n \r\nc", {"line_by_line": True}, [" a b", "c"]),
        ("latin.csv", "text\ncafé".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("wide.csv", "text\ncafé".encode("utf-16"), {"encoding": "utf-16-le"}, ["café"]),
        ("table.dat", "text\nsome", {"input_format": "csv"}, ["some"]),
        (
            "ended.json",
            json.dumps([f"a{tiny.END}", f"b{tiny.END}{tiny.END}\n", tiny.END, f"c{tiny.END}d"]),
            {},
            ["a", "b", f"c{tiny.END}d"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_each_row_ends_in_exactly_one_end_token(read, tokenizer, name, content, flags, rows):
    assert read(name, content, **flags) == encode_rows(tokenizer, rows)


def test_a_text_file_gives_the_tokens_of_its_whole_text(read, tokenizer):
    text = f"\n  Café\n\n\nline{tiny.END}\n"
    expected = encode(tokenizer, text)
    assert expected.count(tokenizer.eos_token_id) == 1
    assert read("a.txt", text) == expected
    assert read("B.TXT", "\ufeff" + text.replace("\n", "\r\n")) == expected
    assert read("c.txt.gz", gzip.compress(text.encode())) == expected
    assert read("a.txt", text, keep_linebreaks=False) == encode(tokenizer, text.replace("\n", ""))


def test_fasta_becomes_protgpt2s_format(read, tokenizer, caplog):
    fasta = ">sp|1 first\n" + "MKV" * 15 + "\n" + "mkv" * 26 + "\n\n>empty\n>2\r\n" + "A" * 60
    text = f"{tiny.END}\n{'MKV' * 20}\n{'MKV' * 20}\nMKV\n{tiny.END}\n{'A' * 60}\n"
    assert read("proteins.fasta", fasta) == encode(tokenizer, text)
    assert "records without a sequence: 1" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", "", {}, "empty"),
        ("a.txt", " \n", {}, "empty"),
        ("a.csv", "text\n\n", {}, "empty"),
        ("a.csv", "body\n", {}, "empty|no column"),
        ("a.csv", "", {}, "empty"),
        ("a.json", "[]", {}, "empty"),
        ("a.txt", b"caf\xe9 au lait", {}, "--encoding"),
        ("a.txt", "plain".encode("utf-16-le"), {}, "--encoding"),
        ("a.csv", "title,body\nab,cd\n", {}, "'title', 'body'.*--text_column"),
        ("a.csv", "text\nab\n", {"text_column": "body"}, "'body'.*'text'"),
        ("a.tsv", "text_a\ttext_b\nab\tcd\n", {}, "'text_a', 'text_b'"),
        ("a.csv", "text,text\nab,cd\n", {}, "several columns"),
        ("a.csv", "A first sentence.\nA second.\n", {}, "no header"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", {}, "line 3: 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', {}, "line 3: a quotation mark"),
        ("a.jsonl", JSONL + '{"text": "a\n' + JSONL, {}, "line 6: broken JSON"),
        ("a.jsonl", JSONL[:-5], {}, "line 5: broken JSON"),
        ("a.json", '[{"text": "a"},', {}, "cut off"),
        ("a.jsonl", '{"prompt": "a", "reply": "b"}', {}, "'prompt', 'reply'"),
        ("a.jsonl", JSONL + '{"text": ["a"]}', {}, "row 6.*in place of text"),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "half a character"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], {}, "cut off"),
        ("a.gz", b"plain", {}, "not what its ending says"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-12], {}, "cut off"),
        ("a.parquet", parquet(text=ROWS)[:-12], {}, "cut off"),
        ("a.parquet", parquet(text=[1]), {}, "not text"),
        ("a.fasta", "MKV\n", {}, "header"),
        ("a.zip", "PK", {}, "Unpack"),
        ("a.xlsx", "PK", {}, "Save it as text"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_bad_files_are_refused_by_name(read, name, content, flags, message):
    with pytest.raises(UserError, match=f"{name}.*({message})"):
        read(name, content, **flags)


@pytest.mark.parametrize(
    ("name", "encoding", "bad", "line"),
    [
        ("a.txt", "utf-8", b"\xe9", "café au lait\r\n"),
        ("a.txt", "utf-16-be", b"\xdc\x00", "café au lait\r"),
        ("a.csv", "cp1252", b"\x81", "text\n"),
        ("a.jsonl.gz", "utf-8", b"\xff", '{"text": "a"}\n'),
        ("a.fasta", "utf-8", b"\xff", ">a header\n"),
    ],
)
def test_an_undecodable_byte_is_placed_by_its_line(read, name, encoding, bad, line):
    content = (line * 20_000 + "caf").encode(encoding) + bad + line.encode(encoding)
    place = rf"{name}, line 20001: it is not {encoding} text \(byte {bad[0]:#x} after 'caf'\)"
    with pytest.raises(UserError, match=place):
        read(name, gzip.compress(content) if name.endswith(".gz") else content, encoding=encoding)


@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=30), min_size=1), st.booleans())
def test_json_values_may_span_any_read(tmp_path_factory, rows, as_array):
    objects = [{"n": -1.5e30, "ok": True, "text": row} for row in rows]
    text = json.dumps(objects, indent=1) if as_array else "\n".join(map(json.dumps, objects))
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hfgpt2.data.read.json_files.READ_CHARACTERS", 3)
        fragments = Reader(DataSettings(), None).fragments(local_source(path))
        assert [text for text, _ in fragments] == rows


def test_skipped_rows_and_unknown_markers_are_reported_from_the_cache_too(read, caplog):
    for _ in range(2):
        caplog.clear()
        read("a.json", json.dumps([f"<|startoftext|>a{tiny.END}b", "", "<|startoftext|>c"]))
        assert "empty rows: 1" in caplog.text
        assert "<|startoftext|> occurs 2 times" in caplog.text
        assert "--add_tokens '<|startoftext|>'" in caplog.text
        assert tiny.END not in caplog.text


def test_rows_without_the_column_are_not_called_empty(read, tokenizer, caplog):
    assert read("a.jsonl", JSONL + '{"body": "other"}') == encode_rows(tokenizer, ROWS)
    assert "rows with no 'text': 1" in caplog.text
    assert "empty" not in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_fasta_files_meet_at_one_marker(tmp_path, tokenizer, streaming):
    files = [tmp_path / "a.fasta", tmp_path / "b.fasta"]
    for file in files:
        file.write_text(">1\nMKV\n")
    data = load(tmp_path, tokenizer, *files, streaming=streaming).train
    ((blocks, _),) = global_batches(data, 1)
    assert blocks == [tuple(encode(tokenizer, f"{tiny.END}\nMKV\n" * 2))]


@pytest.mark.parametrize(
    "flags", [{"text_column": "body"}, {"row_length": 8}, {"line_by_line": True}], ids=str
)
def test_a_flag_that_no_file_uses_is_named(read, caplog, flags):
    name = "a.json" if "line_by_line" in flags else "a.txt"
    read(name, json.dumps(ROWS), **flags)
    assert f"--{next(iter(flags))} has no effect" in caplog.text
