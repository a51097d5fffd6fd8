import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hfgpt2.data.documents import Reader
from hfgpt2.data.sources import local_source
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from tests.support import tiny
from tests.support.corpora import encode, encode_rows, tokens_of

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
    "rows.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"'),
    "lines.json": JSONL + '{"id": 9, "text": null}\n',
    "array.json": json.dumps([{"text": row} for row in ROWS], indent=2),
    "strings.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": "one", "data": [{"text": row} for row in ROWS]}),
    "columns.json": json.dumps({"text": ROWS}),
    "no-ending": JSONL,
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


@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=30), min_size=1), st.booleans())
def test_json_values_may_span_any_read(tmp_path_factory, rows, as_array):
    objects = [{"n": -1.5e30, "ok": True, "text": row} for row in rows]
    text = json.dumps(objects, indent=1) if as_array else "\n".join(map(json.dumps, objects))
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hfgpt2.data.json_files.READ_CHARACTERS", 3)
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


@pytest.mark.pretrained
def test_real_files_decode_to_their_text_and_give_the_published_counts(tmp_path, pretrained_gpt2):
    wikitext, openwebtext = map(tiny.shared_file, ("wikitext2_test.txt", "openwebtext-1000.jsonl"))
    tokenizer = AutoTokenizer.from_pretrained(pretrained_gpt2)
    ids = tokens_of(tmp_path, tokenizer, wikitext, max_positions=1024)
    assert len(ids) == 287_644
    assert tokenizer.backend_tokenizer.decode(ids, False) == wikitext.read_text(encoding="utf-8")
    ids = tokens_of(tmp_path, tokenizer, openwebtext, max_positions=1024)
    assert len(ids) == 1_053_999 + 1000
    rows = [json.loads(line)["text"] for line in openwebtext.read_bytes().splitlines()]
    assert tokenizer.backend_tokenizer.decode(ids, False) == tiny.END.join([*rows, ""])
