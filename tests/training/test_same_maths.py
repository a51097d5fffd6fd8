"""Ten steps of the real command follow a plain PyTorch loop on the stock model."""

import itertools

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support import launch, runs, tiny

IN_ORDER = ("--train_sampling_strategy", "sequential")
ENGINES = ["none", "baseline", "zero1", "zero2", "zero3"]
MODES = list(itertools.product(["flash", "sdpa", "eager"], ["off", "selective", "full"]))
# Every engine, rank count and accumulation together, taking the kernel modes in turn.
CASES = [
    (*layout, *MODES[number % len(MODES)])
    for number, layout in enumerate(itertools.product(ENGINES, [1, 2], [1, 2]))
] + [
    ("zero2_offload", 2, 2, "flash", "selective"),
    ("zero3_offload", 2, 2, "flash", "selective"),
]


def train(model, text, out, engine, ranks=1, accumulation=1, *more, before=None):
    words = [
        *runs.flags(model, text, out, *IN_ORDER),
        *(() if engine == "none" else ("--deepspeed", engine)),
        *("--gradient_accumulation_steps", accumulation),
        *("--per_device_train_batch_size", runs.GLOBAL_BATCH // ranks // accumulation),
        *more,
    ]
    return launch.run(*words, ranks=ranks, before=before).ok()


@pytest.mark.parametrize(("engine", "ranks", "accumulation", "attention", "checkpointing"), CASES)
def test_follows_a_plain_loop(
    model_dir, text_file, tmp_path, engine, ranks, accumulation, attention, checkpointing
):
    kernels = ("--attention", attention, "--checkpointing", checkpointing)
    train(model_dir, text_file, tmp_path, engine, ranks, accumulation, *kernels)
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)
    record = launch.read_json(tmp_path / "run.json")
    stage = {"none": None, "baseline": 0}.get(engine, engine[4:5])
    assert str(record["zero_stage"]) == str(stage)
    assert (record["world_size"], record["kernels"]["checkpointing"]) == (ranks, checkpointing)


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "checkpointing"), MODES)
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("engine", ENGINES[1:])
def test_every_combination_follows_a_plain_loop(
    model_dir, text_file, tmp_path, engine, ranks, accumulation, attention, checkpointing
):
    kernels = ("--attention", attention, "--checkpointing", checkpointing, "--save_strategy", "no")
    train(model_dir, text_file, tmp_path, engine, ranks, accumulation, *kernels)
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)


def scale_gradients_by_accumulation_again():
    from hfgpt2.training.trainer import TaskTrainer

    right = TaskTrainer.compute_loss

    def wrong(self, *args, **kwargs):
        return right(self, *args, **kwargs) / self.args.gradient_accumulation_steps

    TaskTrainer.compute_loss = wrong


def test_a_wrong_accumulation_scale_fails_the_comparison(model_dir, text_file, tmp_path):
    train(
        model_dir, text_file, tmp_path, "zero2", 1, 2, before=scale_gradients_by_accumulation_again
    )
    with pytest.raises(AssertionError, match=r"norms|losses"):
        runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)


@pytest.mark.parametrize("engine", ["none", "zero2", "zero3"])
def test_an_epochs_short_last_batch_counts_each_token_once(model_dir, text_file, tmp_path, engine):
    train(model_dir, text_file, tmp_path, engine, 2, 2, "--max_train_samples", 9)
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file, blocks=9)
    assert runs.history(tmp_path, "epoch")[2] == 1.0


def test_label_smoothing_takes_the_stock_loss_and_says_so(model_dir, text_file, tmp_path):
    done = train(model_dir, text_file, tmp_path, "zero2", 1, 2, "--label_smoothing_factor", 0.1)
    assert "needs full logits" in done.stderr
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file, smoothing=0.1)


def test_a_jsons_optimizer_decays_every_parameter_as_deepspeed_does(model_dir, text_file, tmp_path):
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW", "params": {}}}
    out = tmp_path / "out"
    train(model_dir, text_file, out, runs.write_json(tmp_path / "ds.json", config))
    runs.assert_follows_plain_loop(out, model_dir, text_file, decay_all=True)


def test_neftune_adds_its_noise_on_the_fast_path(model_dir, text_file, tmp_path):
    for name, kernels in {"fast": "zero2", "stock": "baseline"}.items():
        train(model_dir, text_file, tmp_path / name, kernels, 1, 1, "--neftune_noise_alpha", 5)
    fast, stock = (runs.history(tmp_path / name, "loss") for name in ("fast", "stock"))
    assert fast == pytest.approx(stock, abs=1e-4)
    assert fast != pytest.approx(runs.plain_loop(model_dir, text_file).losses, abs=1e-4)


def llama():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **shape, **tiny.IDS))


@pytest.mark.parametrize("build", [tiny.gpt_neo, llama])
def test_other_architectures(tokenizer, text_file, tmp_path, build):
    model, out = tmp_path / "model", tmp_path / "out"
    build().save_pretrained(model)
    tokenizer.save_pretrained(model)
    done = train(model, text_file, out, "zero3", 2)
    runs.assert_follows_plain_loop(out, model, text_file)
    assert "chunked loss" in done.stderr and "goes without" not in done.stderr


@pytest.mark.slow
def test_weights_that_zero_has_reordered_are_saved_under_their_own_names(
    model_dir, text_file, tmp_path
):
    config = '{"zero_optimization": {"stage": 2, "round_robin_gradients": true}}'
    train(model_dir, text_file, tmp_path, config, 2)
    runs.assert_follows_plain_loop(tmp_path, model_dir, text_file)
