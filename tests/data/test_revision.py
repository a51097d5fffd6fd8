import pytest

from hfgpt2.errors import UserError
from tests.support import dataset_hub
from tests.support.corpora import encode_rows, tokens_of


def test_a_data_sets_revision(tmp_path, tokenizer, monkeypatch):
    versions = {
        "main": {"train.jsonl": b'{"text": "new"}'},
        "v1": {"train.jsonl": b'{"text": "old"}'},
    }
    commits, respond = {"main": "a" * 40, "v1": "b" * 40}, dataset_hub._Handler.respond

    def by_revision(handler):
        name = "v1" if "/v1" in handler.path or commits["v1"] in handler.path else "main"
        monkeypatch.setattr(dataset_hub, "COMMIT", commits[name])
        handler.server.files = versions[name]
        respond(handler)

    for method in ("do_GET", "do_HEAD", "do_POST"):
        monkeypatch.setattr(dataset_hub._Handler, method, by_revision)
    with dataset_hub.serve_dataset("some/rows", {}, monkeypatch, tmp_path):
        for revision, text in ((None, "new"), ("v1", "old")):
            ids = tokens_of(
                tmp_path, tokenizer, dataset_name="some/rows", dataset_revision=revision
            )
            assert ids == encode_rows(tokenizer, [text])
    with pytest.raises(UserError, match="is a local folder"):
        tokens_of(tmp_path, tokenizer, dataset_name=str(tmp_path), dataset_revision="v1")
