import math
import re

import pytest
import torch

from benchmarks.generation import __main__ as benchmark
from benchmarks.generation import gpu
from benchmarks.generation.bandwidth import Bandwidth
from tests.support import generating, tiny


@torch.no_grad()
def test_the_tables_hold_each_side_to_transformers(tmp_path, tokenizer, capsys, monkeypatch):
    generating.need_decoder()
    model, text = generating.gpt2(n_positions=96), tmp_path / "text.txt"
    text.write_text(tiny.prose(100))
    prompts = tmp_path / "prompts.txt"
    prompts.write_text(tiny.prose(2000))
    monkeypatch.setattr(benchmark, "find_spec", lambda _: None)
    monkeypatch.setattr(benchmark, "Bandwidth", lambda: Bandwidth(1 << 20))
    words = "--model_name_or_path", generating.saved(model, tmp_path / "model")
    words += "--prompts", prompts, "--perplexity_file", text
    benchmark.main([*map(str, (*words, "--max_new_tokens", 4, "--singles", 2, "--batches", 1))])

    tables = capsys.readouterr().out
    assert re.findall(r"hfgpt2, fp32 \|.* (\d of \d) \| \d+%", tables) == ["2 of 2", "8 of 8"]
    ids = tokenizer(text.read_text(), return_tensors="pt").input_ids
    printed = float(re.search(r"Transformers, fp32 \| ([\d.]+) \|", tables)[1])
    assert printed == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-4)


def test_the_gpu_table_needs_no_files(capsys):
    small = "n_layer=1,n_embd=32,n_head=2,vocab_size=300"
    gpu.main(["--config_overrides", small, "--max_new_tokens", "3", "--precisions", "fp32"])
    same = re.findall(r"(\d of \d) \|", capsys.readouterr().out)
    assert same == ["1 of 1", "1 of 1", "8 of 8", "8 of 8"]
