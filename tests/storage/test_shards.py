import errno
import resource
from pathlib import Path

import pytest
import torch

from hfgpt2.storage.shards import ShardReader, write_shards


def test_round_trip_of_awkward_tensors(tmp_path):
    flat = torch.arange(24.0, requires_grad=True)
    tensors = {
        "view": flat[:12],
        "overlapping": flat[6:].view(3, 6).T,
        "step": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "half": torch.ones(5, dtype=torch.bfloat16),
    }
    assert write_shards(tmp_path, "state", tensors.items()) == ["state.safetensors"]
    torch.testing.assert_close(dict(ShardReader(tmp_path, "state")), tensors, rtol=0, atol=0)
    (tmp_path / "plain").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_it_streams_and_the_producer_may_reuse_its_buffer(tmp_path):
    written = []

    def produce():
        buffer = torch.empty(100)
        for number in range(5):
            written.append(len(list(tmp_path.iterdir())))
            yield str(number), buffer.fill_(number)

    names = write_shards(tmp_path, "model", produce(), shard_bytes=800)
    assert written == [0, 0, 0, 1, 1]
    assert names[-2:] == ["model-00003-of-00003.safetensors", "model.safetensors.index.json"]
    reader = ShardReader(tmp_path, "model")
    assert [reader[name].mean() for name in reader] == [0, 1, 2, 3, 4]
    assert "5" not in reader


def test_a_tensor_that_was_read_keeps_no_file_mapped(tmp_path):
    write_shards(tmp_path, "model", [("a", torch.ones(10_000))])
    tensor = ShardReader(tmp_path, "model")["a"]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert tensor.sum() == 10_000


def test_a_full_disk_is_an_os_error_and_costs_nothing(tmp_path):
    write_shards(tmp_path, "model", [("old", torch.ones(1))])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write_shards(tmp_path, "model", [("new", torch.ones(1_000_000))])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    assert list(ShardReader(tmp_path, "model")) == ["old"]
