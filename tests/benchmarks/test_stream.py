import json

from benchmarks import stream
from hfgpt2.data.order.steps import BatchPlan
from tests.support import tiny


def test_each_kind_of_file_gets_its_rates(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_SIZE", 32)
    monkeypatch.setattr(stream, "PLAN", BatchPlan(0, 2, accumulation=1, rank=0, world_size=2))
    source = tmp_path / "documents.jsonl"
    source.write_text(json.dumps({"text": tiny.prose(2000)}))
    rates = [stream.measure(file, tokenizer) for file in stream.write_files(source, 0.05, tmp_path)]
    assert [[rate > 0 for rate in own] for own in rates] == [[True] * 3] * 3
