"""Train one case in the stock Trainer, with some of our kernels: lever.py CASE INPUTS OUTPUT."""

from dataclasses import replace

import torch
from peer import CUDA, arguments, build_trainer, train

from hfgpt2.kernels.native.pages import recycle_pages
from hfgpt2.models.fast.apply import KernelChoice, apply_kernels, choose_kernels
from hfgpt2.settings.kernels import KernelSettings


def kernels_for(case: dict, model) -> KernelChoice:
    chosen = choose_kernels(
        model.config,
        KernelSettings(),
        device=model.device,
        dtype=torch.bfloat16 if case["precision"] == "bf16" else torch.float32,
        fused_loss=True,
        planned_tokens=None,
    )
    fused = replace(chosen, matmul="torch")
    return {
        "none": KernelChoice("sdpa", stock=True),
        "attention": replace(fused, fused_kernels=False, fused_loss=False),
        "loss": replace(fused, fused_kernels=False),
        "fused": fused,
        "pages": fused,
        "native": replace(fused, matmul="native"),
        "onednn": replace(fused, matmul="onednn"),
        "compiled": replace(fused, compiled=True),
        "selective": replace(fused, checkpointing="selective"),
        "full": replace(fused, checkpointing="full"),
    }[case["side"]]


if __name__ == "__main__":
    case, inputs, output = arguments()
    if case["side"] not in ("none", "attention", "loss", "fused") and not CUDA:
        recycle_pages()
    trainer = build_trainer(case, inputs, output)
    apply_kernels(trainer.model, kernels_for(case, trainer.model))
    train(trainer, output)
