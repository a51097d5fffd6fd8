import os
import signal
import tempfile

# Set before the libraries read them at import.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a spinning thread would take the other worker's core
_datasets_cache = tempfile.TemporaryDirectory(prefix="hfgpt2-tests-")
os.environ["HF_DATASETS_CACHE"] = _datasets_cache.name
os.environ["HF_EVALUATE_CACHE"] = f"{_datasets_cache.name}/evaluate"
os.environ["HF_MODULES_CACHE"] = f"{_datasets_cache.name}/modules"

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.support import tiny  # noqa: E402

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")
# A shell starts a background job with Ctrl-C ignored, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Without a card, GPU cases are left out unless they are asked for, so that real skips show."""
    if not (torch.cuda.is_available() or "gpu" in config.option.markexpr):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory, tokenizer):
    """A saved two-layer GPT-2 with its tokenizer, and dropout off."""
    folder = tmp_path_factory.mktemp("tiny-gpt2")
    tiny.gpt2().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def dropout_model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("dropout")
    tiny.gpt2(dropout=0.1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "train.txt"
    path.write_text(tiny.prose(12_000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def pretrained_gpt2():
    """The folder of the real 124M model."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            "openai-community/gpt2",
            allow_patterns=["*.json", "merges.txt", "model.safetensors"],
            ignore_patterns=["onnx/*"],
        )
    except OSError as error:
        pytest.skip(f"cannot download gpt2: {error}")
