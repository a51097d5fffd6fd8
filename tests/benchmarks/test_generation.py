import math
import re

import pytest
import torch

from benchmarks.generation import __main__ as benchmark
from benchmarks.generation import gpu, llama_cpp
from benchmarks.generation.bandwidth import Bandwidth
from tests.support import generating, tiny


@pytest.fixture
def model():
    generating.need_decoder()
    return generating.gpt2(n_positions=96).requires_grad_(False)


@pytest.fixture
def tables(model, tmp_path, capsys, monkeypatch):
    """Run the benchmark on a text of so many characters, and return what it prints."""
    monkeypatch.setattr(benchmark, "find_spec", lambda _: None)
    monkeypatch.setattr(benchmark, "Bandwidth", lambda: Bandwidth(1 << 20))
    text, prompts = tmp_path / "text.txt", tmp_path / "prompts.txt"
    prompts.write_text(tiny.prose(4000))

    def run(characters, *, timed=True, flags=()):
        text.write_text(tiny.prose(characters))
        words = ["--model_name_or_path", generating.saved(model, tmp_path / "model"), *flags]
        words += ["--perplexity_file", text, "--windows", 2, "--max_new_tokens", 4, "--rounds", 2]
        benchmark.main([*map(str, words + ["--prompts", prompts] * timed)])
        return capsys.readouterr().out

    return run


def perplexities(printed, side):
    return [float(x) for x in re.findall(rf"\| {side}.*\| ([\d.]+) \([-+][\d.]+%\)", printed)]


def test_the_tables_hold_each_side_to_transformers(tables, model, tokenizer, monkeypatch):
    monkeypatch.setattr(llama_cpp, "PROGRAMS", ["llama-absent"])
    printed = tables(2000)
    assert "llama.cpp is left out: the PATH has no llama-absent." in printed
    same = re.findall(r"hfgpt2, fp32 \|.* (\d+ of \d+) \| \d+%", printed)
    assert same == ["2 of 2", "16 of 16"]
    ids = tokenizer(tiny.prose(2000), return_tensors="pt").input_ids[0, :192].view(2, 96)
    expected = math.exp(model(ids, labels=ids.index_fill(1, torch.arange(49), -100)).loss)
    for side, tolerance in (
        ("Transformers", 1e-4),
        (r"hfgpt2, fp32 (?=\|)", 1e-4),
        ("hfgpt2, int8", 0.01),
    ):
        assert perplexities(printed, side) == pytest.approx([expected] * 2, rel=tolerance)


def test_a_short_text_is_scored_only_in_whole_windows(tables, model, tokenizer):
    with pytest.raises(SystemExit, match="192 are needed"):
        tables(100, timed=False)
    ids = tokenizer(tiny.prose(100), return_tensors="pt").input_ids
    printed = tables(100, timed=False, flags=["--whole_windows"])
    expected = math.exp(model(ids, labels=ids).loss)
    assert perplexities(printed, "Transformers") == pytest.approx([expected], rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(bool(llama_cpp.missing_programs()), reason="llama.cpp is not on the PATH")
def test_llama_cpp_writes_and_scores_the_same_tokens(tables):
    printed = tables(2000)
    assert re.findall(r"llama.cpp, fp32.* (\d+ of \d+) \|", printed) == ["2 of 2", "16 of 16"]
    expected = perplexities(printed, "Transformers")
    assert perplexities(printed, "llama.cpp, fp32") == pytest.approx(expected, rel=2e-3)
    assert perplexities(printed, "llama.cpp, Q8_0") == pytest.approx(expected * 2, rel=0.05)
    assert "it does not say" not in printed


def test_the_gpu_table_needs_no_files(capsys):
    small = "n_layer=1,n_embd=32,n_head=2,vocab_size=300"
    gpu.main(["--config_overrides", small, "--max_new_tokens", "3", "--precisions", "fp32"])
    same = re.findall(r"(\d of \d) \|", capsys.readouterr().out)
    assert same == ["1 of 1", "1 of 1", "8 of 8", "8 of 8"]
