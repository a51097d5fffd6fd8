"""Real corpora with GPT-2's own tokenizer, against readers that share no code with ours."""

import csv
import json
import sys
import textwrap

import pytest
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.corpora import tokens_of

pytestmark = pytest.mark.pretrained


def whole(path):
    return path.read_text(encoding="utf-8-sig")


def ended(rows):
    return "".join(row + tiny.END for row in rows)


def json_rows(path):
    return ended(json.loads(line)["text"] for line in path.read_bytes().splitlines())


def csv_rows(path):
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig") as file:
        return ended(row["text"] for row in csv.DictReader(file))


def raw_tabs(path):
    header, *rows = (line.split("\t") for line in whole(path).split("\n") if line)
    return ended(row[header.index("text_a")] for row in rows)


def proteins(path):
    records = ("".join(record.split("\n")[1:]) for record in f"\n{whole(path)}".split("\n>")[1:])
    return "".join(f"{tiny.END}\n{textwrap.fill(residues, 60)}\n" for residues in records)


FILES = {
    "wikitext2_test.txt": whole,
    "tinyshakespeare.txt": whole,
    "openwebtext-1000.jsonl": json_rows,
    "lambada_test.jsonl": json_rows,
    "gpt2xl_csv/train.csv": csv_rows,
    "gpt2xl_csv/validation.csv": csv_rows,
    "proteins.fasta": proteins,
    **{f"sst2/{name}.tsv": raw_tabs for name in ("train", "dev", "test_nolabel")},
    **{f"chnsenticorp/{name}.tsv": raw_tabs for name in ("dev", "test", "test_nolabel")},
}
PUBLISHED_COUNTS = {"wikitext2_test.txt": 287_644, "openwebtext-1000.jsonl": 1_053_999 + 1000}


@pytest.fixture(scope="module")
def gpt2_tokenizer(pretrained_gpt2):
    return AutoTokenizer.from_pretrained(pretrained_gpt2)


@pytest.mark.parametrize("name", FILES)
def test_a_file_decodes_to_its_own_text(tmp_path, gpt2_tokenizer, name):
    path = tiny.shared_file(name)
    ids = tokens_of(tmp_path, gpt2_tokenizer, path, max_positions=1024)
    decoded = gpt2_tokenizer.backend_tokenizer.decode(ids, False)
    assert decoded.split("\n") == FILES[name](path).split("\n")  # a list fails more readably
    if name in PUBLISHED_COUNTS:
        assert len(ids) == PUBLISHED_COUNTS[name]


def test_shakespeare_split_by_characters_gives_nanogpts_counts(tmp_path, gpt2_tokenizer):
    text = whole(tiny.shared_file("tinyshakespeare.txt"))
    cut = int(len(text) * 0.9)
    for part, count in [(text[:cut], 301_966), (text[cut:], 36_059)]:
        (tmp_path / "part.txt").write_text(part)
        assert len(tokens_of(tmp_path, gpt2_tokenizer, tmp_path / "part.txt")) == count
