import gzip
import io
import os
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.store.tokens import Tokens
from hfgpt2.errors import RunError, UserError
from tests.support import tiny
from tests.support.corpora import flat, load, tokens_of

IDS = np.arange(1, 201)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def llmc(ids, version=1):
    header = np.array([20240520, version, len(ids)] + [0] * 253, "<i4")
    return header.tobytes() + ids.astype("<u2").tobytes()


def real_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


FORMATS = {
    "nanogpt.bin": lambda ids: ids.astype("<u2").tobytes(),
    "llmc.BIN": llmc,
    "flat.npy": npy,
    "column.npy": lambda ids: npy(ids.astype(">i4")[:, None]),
    "dataset_cache.tar.gz": lambda ids: gzip.compress(npy(ids.astype("<u2"))),
}


@given(
    st.sampled_from(sorted(FORMATS)),
    st.lists(st.integers(1, tiny.VOCAB - 1), min_size=2, max_size=200),
    st.integers(3, 64),
)
def test_every_format_gives_back_its_ids(tmp_path_factory, tokenizer, name, ids, block_size):
    folder = tmp_path_factory.mktemp("ids")
    (folder / name).write_bytes(FORMATS[name](np.array(ids)))
    blocks = load(folder, tokenizer, folder / name, block_size=block_size).train.blocks
    assert flat(blocks) == ids
    assert len(blocks) == -(-len(ids) // block_size)
    assert all(2 <= len(run) <= block_size for (run,) in blocks)


@pytest.mark.parametrize("dtype", ["<u4", "<i8"])
def test_wider_ids_are_not_misread_as_16_bit(tmp_path, tokenizer, dtype):
    IDS.astype(dtype).tofile(tmp_path / "a.bin")
    assert tokens_of(tmp_path, tokenizer, tmp_path / "a.bin") == IDS.tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", b"", "no tokens"),
        ("a.bin", b"\1\0\2\0\3", "cut off"),
        ("a.bin", b"\1\0", "single token"),
        ("a.bin", llmc(IDS)[:-2], "199 of 200"),
        ("a.bin", llmc(IDS)[:100], "cut off"),
        ("a.bin", llmc(IDS, version=2), "version 2"),
        ("a.bin", llmc(np.array([1, 2, tiny.VOCAB])), "id 301, beyond the vocabulary"),
        ("a.npy", b"", "cut off"),
        ("a.npy", npy(IDS)[:-8], "cut off"),
        ("a.npy", npy(np.array([1, -100])), "id -100"),
        ("a.npy", npy(IDS / 2), "integer ids"),
        ("a.npy", npy(np.array([[1], [2, 3]], object)), "not an array of ids"),
        ("a.tar.gz", gzip.compress(npy(IDS))[:-20], "cut off"),
        ("a.tar.gz", real_tar(), "unpack"),
        ("a.map", bytes(2 * 5000), "--row_length"),
        ("a.map", bytes(2 * 2048 * 2049), "2048 or 2049.*--row_length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_token_files_are_refused_at_the_start(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path, tokenizer, tmp_path / name)


@pytest.mark.parametrize("width", [2048, 2049])
@pytest.mark.parametrize("block_size", [2048, 1000])
def test_blocks_never_cross_rows(tmp_path, tokenizer, caplog, width, block_size):
    caplog.set_level("INFO", "hfgpt2")
    np.arange(1, 21, dtype="<u2").repeat(width).tofile(tmp_path / "a.map")
    options = {"block_size": block_size, "max_positions": 2048, "evaluate": True}
    corpus = load(tmp_path, tokenizer, tmp_path / "a.map", **options)
    assert all(len(set(run)) == 1 for (run,) in corpus.train.blocks)
    kept = 2048 if block_size == 2048 else width
    assert flat(corpus.train.blocks) == np.arange(1, 20).repeat(kept).tolist()
    assert flat(corpus.validation) == [20] * kept
    assert ("skipped 19 tokens" in caplog.text) == (kept < width)


def test_the_rows_of_an_array_stay_apart(tmp_path, tokenizer, text_file):
    np.save(tmp_path / "a.npy", IDS.reshape(20, 10))
    blocks = load(tmp_path, tokenizer, tmp_path / "a.npy").train.blocks
    assert [run.tolist() for (run,) in blocks] == IDS.reshape(20, 10).tolist()
    with pytest.raises(UserError, match="mix only"):
        load(tmp_path, tokenizer, tmp_path / "a.npy", text_file)


def test_a_huge_file_is_sampled_and_the_rest_checked_as_it_is_read(tmp_path, tokenizer):
    path = tmp_path / "huge.bin"
    with path.open("wb") as file:
        file.truncate(17 << 30)
        file.seek(2 * 64 * 1000)
        file.write(b"\xff\xff")
    corpus = load(tmp_path, tokenizer, path, evaluate=True)
    assert corpus.description["validation_tokens"] == 4_250_000
    with pytest.raises(UserError, match="token 64,000 has the id 65535"):
        corpus.train.blocks[1000]
    os.truncate(path, 100)
    with pytest.raises(RunError, match="cut while in use"):
        corpus.train.blocks[5]


@given(
    st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 30), min_size=4, max_size=4)
)
def test_parts_read_as_one_sequence(sizes, bounds):
    whole = np.arange(sum(sizes))
    tokens = Tokens(np.split(whole, np.cumsum(sizes)[:-1]))
    a, b, c, d = bounds
    assert tokens.stretch(a, b).read(c, d).tolist() == whole[a:b][c:d].tolist()
