import csv
import json
import re
import socket
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from huggingface_hub import get_session
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config

from hfgpt2.compat import error_messages
from hfgpt2.compat.error_messages import os_errors
from tests.support import tiny


@pytest.mark.parametrize(
    "write",
    [
        lambda path: save_file({"a": torch.ones(1)}, path),
        lambda path: tiny.tokenizer().backend_tokenizer.save(str(path)),
    ],
)
def test_the_libraries_still_hide_their_os_errors(tmp_path, write):
    with pytest.raises(FileNotFoundError) as caught, os_errors(tmp_path):
        write(tmp_path / "absent" / "file")
    assert not isinstance(caught.value.__cause__, OSError | None)


def raised(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value


def test_the_cpu_allocator_still_raises_a_plain_error():
    error = raised(lambda: torch.empty(2**60, dtype=torch.uint8))
    assert type(error) is RuntimeError and error_messages.is_out_of_memory(error)
    assert not error_messages.is_out_of_memory(raised(lambda: torch.empty(-1)))


def test_a_port_in_use_and_a_lost_store_are_named_as_they_were():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        error = raised(lambda: dist.TCPStore("127.0.0.1", port, is_master=True))
    assert error_messages.is_port_in_use(error)
    client = dist.TCPStore("127.0.0.1", store.port, timeout=timedelta(seconds=5))
    del store
    assert error_messages.LOST_PEER.search(str(raised(lambda: client.get("key"))))


@pytest.mark.gpu
def test_nccl_names_a_shared_gpu_as_it_did():
    libraries = [Path(m.path) for m in psutil.Process().memory_maps() if "libnccl.so" in m.path]
    if not libraries:
        pytest.skip("this PyTorch has no NCCL library of its own")
    texts = re.findall(rb"(?:Duplicate|Multiple Ranks)[ -~]+", libraries[0].read_bytes())
    assert any(error_messages.is_shared_gpu(RuntimeError(text.decode())) for text in texts)


def test_transformers_names_missing_weights_and_untrusted_code_as_it_did(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    missing = raised(lambda: AutoModelForCausalLM.from_pretrained(tmp_path))
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    untrusted = raised(lambda: AutoConfig.from_pretrained(tmp_path, trust_remote_code=False))
    assert [error_messages.is_missing_file(e) for e in (missing, untrusted)] == [True, False]
    assert [error_messages.asks_for_trust(e) for e in (missing, untrusted)] == [False, True]


def test_csv_and_json_name_their_faults_as_they_did():
    def fault(line):
        return raised(lambda: list(csv.reader([line], strict=True)))

    limit = csv.field_size_limit(4)
    faults = [fault(line) for line in ("too long", '"a"b', '"a')]
    csv.field_size_limit(limit)
    assert [error_messages.is_cell_too_long(e) for e in faults] == [True, False, False]
    assert [error_messages.is_misplaced_quotation(e) for e in faults] == [False, True, True]
    assert [error_messages.ends_inside_cell(e) for e in faults] == [False, False, True]
    assert error_messages.ends_inside_string(raised(lambda: json.loads('["a')))
    assert not error_messages.ends_inside_string(raised(lambda: json.loads("[a]")))


def test_the_hubs_client_names_a_lost_connection_as_it_did():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert error_messages.is_lost_connection(
            raised(lambda: get_session().get(url, timeout=0.05))
        )
