import pytest
import torch
from safetensors.torch import save_file

from hfgpt2.compat.rust_errors import os_errors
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
