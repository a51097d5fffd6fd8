"""Train one case on a peer, and write the figures that `hfgpt2 train` writes.

peer.py CASE INPUTS OUTPUT. It imports nothing from hfgpt2.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

CUDA = torch.cuda.is_available()
DROPOUT_RATES = ("attn_pdrop", "resid_pdrop", "embd_pdrop", "attention_dropout")
ZERO2 = {
    "zero_optimization": {"stage": 2},
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "initial_scale_power": 12},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


class Meter(TrainerCallback):
    def __init__(self):
        self.log = []
        self.start = None
        self.marks = []

    def on_step_begin(self, *args, **kwargs):
        if self.start is None:
            # As in hfgpt2, count from the launcher, which is a rank's grandparent.
            first = psutil.Process().parents()[1] if "RANK" in os.environ else psutil.Process()
            self.startup_seconds = time.time() - first.create_time()
            self.start = time.perf_counter()
            self.mark()

    def mark(self):
        """A card notes the time itself, since waiting for it would slow the peer down."""
        if CUDA:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()

    def on_step_end(self, *args, **kwargs):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if CUDA:
            self.mark()
            peak = torch.cuda.max_memory_allocated()
        seconds = time.perf_counter() - self.start
        self.log.append({"train_seconds": seconds, "peak_memory_bytes": peak})

    def on_train_end(self, *args, **kwargs):
        if CUDA:
            torch.cuda.synchronize()
            for entry, mark in zip(self.log, self.marks[1:], strict=True):
                entry["train_seconds"] = self.marks[0].elapsed_time(mark) / 1e3

    def write(self, output: Path) -> None:
        (output / "trainer_state.json").write_text(json.dumps({"log_history": self.log}))
        results = {"startup_seconds": self.startup_seconds}
        (output / "all_results.json").write_text(json.dumps(results))


def load(case: dict, inputs: Path):
    """The stock model, and the token ids of every step."""
    config = json.loads((inputs / "config.json").read_text())
    rates = {name: case["dropout"] for name in config if name in DROPOUT_RATES}
    # Its kernels from the Hub cannot be fetched offline.
    options = {"attn_implementation": "sdpa", "use_kernels": False}
    model = AutoModelForCausalLM.from_pretrained(inputs, **options, **rates)
    return model, read_ids(case, inputs)


def read_ids(case: dict, inputs: Path) -> np.ndarray:
    rows = (case["steps"] + 1) * case["batch"] * case["accumulation"]
    tokens = np.fromfile(inputs / "train.bin", np.uint16, rows * case["length"])
    return np.resize(tokens, (rows, case["length"])).astype(np.int64)


def build_trainer(case: dict, inputs: Path, output: Path) -> Trainer:
    model, ids = load(case, inputs)
    data = Dataset.from_dict({"input_ids": ids, "labels": ids})
    tokenizer = AutoTokenizer.from_pretrained(inputs)
    options = {
        "output_dir": output,
        "max_steps": case["steps"] + 1,
        "per_device_train_batch_size": case["batch"],
        "gradient_accumulation_steps": case["accumulation"],
        "optim": "adamw_torch_fused",
        "torch_compile": case["side"].endswith("_compiled"),
        "use_cpu": not CUDA,
        "logging_steps": 500 if CUDA else 1,
        "logging_nan_inf_filter": case["side"] == "stock",  # it waits for the card
        "save_strategy": "no",
        "report_to": "none",
        # trl turns bf16 and checkpointing on by default, and compiling turns TF32 on.
        "bf16": case["precision"] == "bf16",
        "fp16": case["precision"] == "fp16",
        "gradient_checkpointing": False,
        "tf32": False,
    }
    if case["side"].startswith("trl"):
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(
            **options, max_length=None, dataset_kwargs={"skip_prepare_dataset": True}
        )
        return SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    if case["side"] == "stock":
        import deepspeed

        # One rank has no use for this op. Building it would add minutes to stock's start-up.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        options["deepspeed"] = ZERO2
    if CUDA:  # Making tensors of Python's lists would keep a fast card waiting.
        data = [{"input_ids": row, "labels": row} for row in torch.from_numpy(ids)]
    if CUDA and case["side"] != "stock":
        options["accelerator_config"] = {"non_blocking": True}
    return Trainer(model, TrainingArguments(**options), train_dataset=data)


def arguments() -> tuple[dict, Path, Path]:
    case, inputs, output = sys.argv[-3:]  # the launcher puts --local_rank first
    return json.loads(case), Path(inputs), Path(output)


def train(trainer: Trainer, output: Path) -> None:
    trainer.add_callback(meter := Meter())
    trainer.train()
    meter.write(output)


if __name__ == "__main__":
    case, inputs, output = arguments()
    train(build_trainer(case, inputs, output), output)
