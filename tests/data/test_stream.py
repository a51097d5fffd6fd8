import json
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfgpt2.commands import prepare
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.data.order.stream import Stream
from hfgpt2.errors import RunError, UserError
from tests.support.corpora import documents, encode_rows, flat, global_batches, load
from tests.support.dataset_hub import serve_dataset

ROWS = documents(160)
REPO = "Skylion007/openwebtext"
CARD = """---
configs:
- config_name: plain_text
  data_files:
  - split: train
    path: plain_text/train-*
  default: true
---
"""


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("hfgpt2.data.order.stream.WINDOW_CHARACTERS", 1000)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for n in range(4):
        table = pa.table({"text": ROWS[40 * n : 40 * n + 40]})
        pq.write_table(table, folder / f"train-{n:05}-of-00004.parquet", row_group_size=16)
    return folder


@pytest.fixture
def hub(shards, monkeypatch, tmp_path):
    files = {f"plain_text/{path.name}": path.read_bytes() for path in sorted(shards.iterdir())}
    with serve_dataset(REPO, files | {"README.md": CARD.encode()}, monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture
def stream(tmp_path, tokenizer, shards):
    return lambda **flags: load(tmp_path, tokenizer, shards, streaming=True, **flags)


def ids_in(steps, epoch):
    rows = (row for rows, position in steps if position["epoch"] == epoch for row in rows)
    return Counter(id_ for row in rows for id_ in row)


def test_each_epoch_has_all_but_the_held_out_part_once(stream, tokenizer):
    corpus = stream(evaluate=True)
    held = corpus.description["validation_documents"]
    assert 0.03 < held / len(ROWS) < 0.12  # the size is estimated from the files'
    assert flat(corpus.validation) == encode_rows(tokenizer, ROWS[:held])
    assert corpus.train.steps_per_epoch(BatchPlan(0, 2, 2, 0, 1)) is None
    steps = global_batches(corpus.train, 50)
    assert ids_in(steps, 0) == ids_in(steps, 1) == Counter(encode_rows(tokenizer, ROWS[held:]))
    second = next(n for n, (_, position) in enumerate(steps) if position["epoch"] == 1)
    assert steps[0][0] != steps[second][0]
    assert global_batches(corpus.train, 3, seed=1) != steps[:3]


def test_a_stream_resumes_exactly_on_other_ranks(stream):
    unbroken = global_batches(stream(evaluate=True).train, 30)
    assert unbroken[-4][1]["epoch"] == 1
    resumed = stream(evaluate=True).train
    for done in range(1, 28, 2):
        position = json.loads(json.dumps(unbroken[done - 1][1]))
        found = global_batches(resumed, 2, micro=1, world=2, start=done, at=position)
        assert found == unbroken[done : done + 2]
    assert global_batches(resumed, 2, start=5) == unbroken[5:7]


def test_a_window_is_read_while_the_one_before_is_tokenized(stream, monkeypatch):
    windows, encode, second_is_read = Stream._windows, Stream._encode, threading.Event()

    def read(*arguments):
        for number, window in enumerate(windows(*arguments)):
            if number:
                second_is_read.set()
            yield window

    def tokenize(*arguments):
        assert second_is_read.wait(60)
        return encode(*arguments)

    expected = global_batches(stream().train, 3)
    monkeypatch.setattr(Stream, "_windows", read)
    monkeypatch.setattr(Stream, "_encode", tokenize)
    assert global_batches(stream().train, 3) == expected


def test_a_limit_repeats_the_same_blocks(stream):
    data = stream(max_train_samples=6).train
    steps = global_batches(data, 4)
    assert [len(rows) for rows, _ in steps] == [4, 2, 4, 2]
    assert ids_in(steps, 0) == ids_in(steps, 1)
    assert global_batches(data, 3, start=1, at=steps[0][1]) == steps[1:]
    with pytest.raises(UserError, match="do not fill one batch"):
        global_batches(data, 1, micro=8, drop_last=True)


def test_a_stream_packs_isolated_documents(stream, tokenizer):
    step = next(stream(packing="isolated").train.steps(BatchPlan(0, 500, 1, 0, 1), 0))
    (batch,) = step.batches
    assert (batch["labels"] == tokenizer.eos_token_id).sum() == len(ROWS)
    after_ends = batch["position_ids"][:, 1:][batch["labels"][:, :-1] == tokenizer.eos_token_id]
    assert len(after_ends) > 50
    assert not after_ends.any()


def test_what_later_windows_skip_is_reported_once(tmp_path, tokenizer, caplog):
    (tmp_path / "a.json").write_text(json.dumps([*ROWS, "", ""]))
    steps = global_batches(load(tmp_path, tokenizer, tmp_path / "a.json", streaming=True).train, 50)
    assert steps[-1][1]["epoch"] == 2
    assert caplog.text.count("skipped empty rows: 2") == 1


def test_too_little_to_stream_is_refused(tmp_path, tokenizer):
    for text, message in [("", "empty"), ("one piece", "too small to stream")]:
        (tmp_path / "a.txt").write_text(text)
        with pytest.raises(UserError, match=message):
            load(tmp_path, tokenizer, tmp_path / "a.txt", streaming=True, evaluate=True)


def test_the_hub_streams_without_a_download_and_seeks(hub, stream, tmp_path, tokenizer):
    local = global_batches(stream().train, 30)
    last = max(n for n, (_, position) in enumerate(local) if position["epoch"] == 0)
    corpus = load(tmp_path, tokenizer, dataset_name="openwebtext", streaming=True)
    assert corpus.description["dataset"] == REPO
    assert global_batches(corpus.train, last + 1) == local[: last + 1]
    hub.downloads.clear()
    assert global_batches(corpus.train, 1, start=last, at=local[last - 1][1]) == [local[last]]
    assert 1 <= len(set(hub.downloads)) <= 2
    assert not list(tmp_path.glob("**/*.parquet"))
    hub.failing = True
    with pytest.raises(RunError, match="same command") as failure:
        global_batches(corpus.train, 1)
    assert failure.value.exit_code == 1


def test_prepare_reads_the_hub_without_a_copy(hub, tmp_path, model_dir, tokenizer):
    words = ["--dataset_name", "openwebtext", "--streaming", "--tokenizer_name", model_dir]
    prepare.main([*map(str, words), "--output_dir", str(tmp_path), "--cache_dir", str(tmp_path)])
    files = [np.fromfile(tmp_path / name, "<u2") for name in ("train.bin", "val.bin")]
    assert np.concatenate(files).tolist() == encode_rows(tokenizer, ROWS)
    assert not list(tmp_path.glob("**/*.parquet"))


def test_the_download_counts_against_the_free_disk(hub, tmp_path, tokenizer, shards, monkeypatch):
    free = sum(path.stat().st_size for path in shards.iterdir())
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    assert load(tmp_path, tokenizer, shards).train
    with pytest.raises(UserError, match="Make room"):
        load(tmp_path, tokenizer, dataset_name=REPO)
    assert not any(name.endswith(".parquet") for name in hub.downloads)


def test_a_hub_data_set_is_downloaded_once_and_then_works_offline(
    hub, tmp_path, tokenizer, monkeypatch
):
    online = load(tmp_path, tokenizer, dataset_name="openwebtext")
    assert flat(online.train.blocks) == encode_rows(tokenizer, ROWS)
    assert not list(tmp_path.glob("**/*.arrow"))
    with pytest.raises(UserError, match="plain_text"):
        load(tmp_path, tokenizer, dataset_name=REPO, dataset_config_name="other")
    with pytest.raises(UserError, match="--dataset_name tester/missing"):
        load(tmp_path, tokenizer, dataset_name="tester/missing")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert load(tmp_path, tokenizer, dataset_name=REPO).fingerprint == online.fingerprint
