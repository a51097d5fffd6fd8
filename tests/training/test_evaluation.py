"""Validation figures equal the stock model's, whatever the batch, the ranks or the JSON."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import launch, runs, tiny


@pytest.fixture(scope="module")
def validation_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("validation") / "validation.txt"
    path.write_text(tiny.prose(1500))
    return path


@torch.no_grad()
def stock_figures(folder, text_file):
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder)(text_file.read_text(), verbose=False).input_ids
    blocks = torch.tensor(ids).split(runs.BLOCK)
    assert len(blocks[-1]) < runs.BLOCK, "rows must differ in length"
    logits = torch.cat([model(block[None]).logits[0, :-1] for block in blocks])
    targets = torch.cat([block[1:] for block in blocks])
    loss = F.cross_entropy(logits, targets).item()
    accuracy = (logits.argmax(-1) == targets).float().mean().item()
    return {"eval_loss": loss, "perplexity": math.exp(loss), "eval_accuracy": accuracy}


@pytest.mark.parametrize(("ranks", "engine", "batch"), [(None, "baseline", 1), (2, "zero3", 4)])
def test_before_and_after_training_and_alone(
    model_dir, text_file, validation_file, tmp_path, ranks, engine, batch
):
    shared = [
        *("--do_eval", "--validation_file", validation_file, "--deepspeed", engine, "--json"),
        *("--per_device_eval_batch_size", batch, "--block_size", runs.BLOCK, "--precision", "fp32"),
    ]
    out = tmp_path / "out"
    done = launch.run(
        *runs.flags(model_dir, text_file, out, *shared, "--learning_rate", 0.01), ranks=ranks
    ).ok()
    results = json.loads(done.stdout)
    before, after = stock_figures(model_dir, validation_file), stock_figures(out, validation_file)
    assert {key: results[f"initial_{key}"] for key in before} == pytest.approx(before, rel=1e-5)
    assert {key: results[key] for key in after} == pytest.approx(after, rel=1e-5)
    assert after["eval_accuracy"] > 0

    done = launch.run("train", "--model_name_or_path", out, *shared, ranks=ranks, cwd=tmp_path).ok()
    assert {key: json.loads(done.stdout)[key] for key in after} == pytest.approx(after, rel=1e-5)
