"""An outage is outlasted, a refusal is named, and what is cached needs no network."""

import logging
from types import SimpleNamespace

import pytest

from hfgpt2.data.read.named_datasets import find_splits
from hfgpt2.data.store.cache import DataCache
from hfgpt2.errors import UserError
from hfgpt2.models.sources import Source
from hfgpt2.models.weights.loading import load_config, load_model, load_tokenizer
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.storage import network
from tests.support.dataset_hub import serve_dataset
from tests.support.hub import LoopbackHub, Refusal, Repo

TEXT = b"some text\n" * 100


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Sleeping, ours and the Hub client's, only moves this on."""
    fake = SimpleNamespace(now=0.0)
    fake.monotonic = lambda: fake.now
    fake.sleep = lambda seconds: setattr(fake, "now", fake.now + seconds)
    monkeypatch.setattr(network, "time", fake)
    monkeypatch.setattr("huggingface_hub.utils._http.time", fake)
    monkeypatch.setattr(network, "_probes", {})
    return fake


@pytest.fixture
def data_hub(monkeypatch, tmp_path):
    with serve_dataset("me/data", {"train.txt": TEXT}, monkeypatch, tmp_path) as server:
        yield server


def train_file(tmp_path, **flags):
    settings = DataSettings(dataset_name="me/data", **flags)
    return find_splits(settings, DataCache(tmp_path / "cache"), None, None)[0][0]


@pytest.mark.parametrize("streaming", [True, False])
def test_reading_outlasts_minutes_without_the_hub(data_hub, tmp_path, clock, streaming):
    source = train_file(tmp_path, streaming=streaming)
    data_hub.statuses = [503] * 60
    with source.open() as file:
        assert file.read() == TEXT
    assert clock.now > 5 * 60 and not data_hub.statuses


def test_it_gives_up_in_the_end_or_at_a_stop_or_a_refusal(clock):
    def fail(error):
        raise error

    def seconds_spent(error):
        began = clock.now
        with pytest.raises(type(error)):
            network.patiently(lambda: fail(error), "x")
        return round(clock.now - began)

    assert seconds_spent(ConnectionResetError()) == network.READ_PATIENCE_SECONDS
    assert seconds_spent(ValueError()) == 0
    with network.waits_ended_afterwards():
        network.stop_waiting()
        assert seconds_spent(ConnectionResetError()) == 0
    assert seconds_spent(ConnectionResetError()) == network.READ_PATIENCE_SECONDS


def test_listed_data_starts_after_one_request(data_hub, tmp_path, clock):
    listed = train_file(tmp_path)
    data_hub.statuses, data_hub.requests = [503] * 99, 0
    assert train_file(tmp_path) == listed
    assert (data_hub.requests, clock.now) == (1, 0)


def test_a_tokens_missing_right_to_data_is_named(data_hub, tmp_path):
    data_hub.statuses = [403] * 99
    with pytest.raises(UserError, match="fine-grained token"):
        train_file(tmp_path)


@pytest.fixture
def model_hub(monkeypatch, tmp_path, model_dir):
    with LoopbackHub() as hub:
        hub.patch(monkeypatch, tmp_path)
        files = {path.name: path.read_bytes() for path in model_dir.iterdir()}
        hub.repos["tester/model"] = Repo(branches={"main": files})
        yield hub


def load():
    settings = ModelSettings("tester/model")
    tokenizer = load_tokenizer(settings)
    return load_model(settings, load_config(settings, tokenizer)), tokenizer


@pytest.mark.parametrize("outage", ["errors", "dropped connections"])
def test_a_cached_model_loads_after_one_request(model_hub, clock, caplog, monkeypatch, outage):
    model, tokenizer = load()
    network._probes.clear()
    requests = []

    def answer(*request):
        requests.append(request)
        raise Refusal(503) if outage == "errors" else ConnectionAbortedError

    monkeypatch.setattr(model_hub, "answer", answer)
    with caplog.at_level(logging.WARNING):
        again, same = load()
    assert (len(requests), clock.now) == (1, 0) and "does not answer" in caplog.text
    assert again.lm_head.weight.equal(model.lm_head.weight)
    assert same.get_vocab() == tokenizer.get_vocab()


def test_a_file_that_cannot_be_asked_for_is_not_taken_for_absent(model_hub):
    source = Source.named_by(ModelSettings("tester/model"), "model_name_or_path")
    assert source.file("absent.json") is None
    model_hub.statuses["resolve"] = [503] * 99
    with pytest.raises(UserError, match="cannot be reached"):
        source.file("generation_config.json")


def test_weights_that_were_never_downloaded_are_not_called_missing(model_hub):
    settings = ModelSettings("tester/model")
    config = load_config(settings, load_tokenizer(settings))
    network._probes.clear()
    model_hub.statuses["resolve"] = [503] * 99
    with pytest.raises(UserError, match="cannot be reached"):
        load_model(settings, config)


def test_a_tokens_missing_right_to_a_model_is_named(model_hub):
    model_hub.statuses["resolve"] = [403] * 99
    with pytest.raises(UserError, match="fine-grained token") as caught:
        load()
    assert "no such" not in str(caught.value)
