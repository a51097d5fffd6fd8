"""Two real DeepSpeed ranks, launched once, that leave checkpoints and loaded weights to inspect."""

import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from hfgpt2.inference.generation import generate_text
from hfgpt2.models.weights.loading import load_config, load_model, load_tokenizer
from hfgpt2.settings.model import ModelSettings
from tests.support import launch, tiny


def results():
    _launch().ok()
    return Path(_home().name)


@cache
def _home():
    return tempfile.TemporaryDirectory(prefix="hfgpt2-zero-")


@cache
def _launch():
    folder = Path(_home().name)
    tiny.gpt2().save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    work = partial(_rank, folder)
    return launch.run("--help", ranks=2, before=work, env={"CUDA_VISIBLE_DEVICES": ""})


def load(folder, case):
    base = str(folder / "base")
    settings = {
        "scratch": ModelSettings(config_name=base),
        "grown": ModelSettings(base, add_tokens=("<|new|>",), max_positions=96),
    }[case]
    torch.manual_seed(3)
    tokenizer = load_tokenizer(settings)
    return load_model(settings, load_config(settings, tokenizer), tokenizer)


def sample(model, synced=False):
    return generate_text(model, tiny.tokenizer(), "The", max_new_tokens=6, seed=1, synced=synced)


def _config(stage, bf16):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, "sub_group_size": 5000},
    }


def _save(value, path):
    if torch.distributed.get_rank() == 0:
        torch.save(value, path)


def _load_sharded(folder):
    import deepspeed
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    zero3 = HfDeepSpeedConfig(_config(3, bf16=True))
    for case in ("scratch", "grown"):
        model = load(folder, case)
        assert all(parameter.numel() == 0 for parameter in model.parameters())
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            _save({name: p.detach() for name, p in model.named_parameters()}, folder / f"{case}.pt")
    assert zero3.config["bf16"] == {"enabled": True}
    engine = deepspeed.initialize(model=model, config=_config(3, bf16=False))[0]
    _save(sample(engine.module, synced=True).text, folder / "sample.pt")


def _masters(model):
    from deepspeed.utils import safe_get_full_fp32_param

    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return {name: safe_get_full_fp32_param(p).clone() for name, p in trained}


def _save_with_engine(folder, stage):
    import deepspeed

    model = tiny.gpt2(n_embd=15, n_head=3)  # Odd sizes need padding to split in two.
    model.transformer.wpe.weight.requires_grad = False
    frozen = {"transformer.wpe.weight": model.transformer.wpe.weight.detach().bfloat16().float()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == dim]} for dim in (2, 1)]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=_config(stage, True))[0]
    tokens = torch.randint(tiny.VOCAB, (2, 16))
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder / f"stage{stage}", client_state={"where": folder})
    _save(_masters(model) | frozen, folder / f"stage{stage}.pt")


def _save_with_trainer(folder):
    from transformers import Trainer, TrainingArguments, default_data_collator

    arguments = TrainingArguments(
        folder / "trainer",
        deepspeed=_config(2, bf16=True),
        bf16=True,
        use_cpu=True,
        per_device_train_batch_size=2,
        max_steps=1,
        report_to=[],
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(tiny.VOCAB, (4, 16))]
    model = tiny.gpt2()
    Trainer(
        model, arguments, default_data_collator, rows, processing_class=tiny.tokenizer()
    ).train()
    _save(_masters(model), folder / "trainer.pt")


def _rank(folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to build.
    deepspeed.init_distributed("gloo")
    _save_with_trainer(folder)
    for stage in (1, 2, 3):
        _save_with_engine(folder, stage)
    _load_sharded(folder)
