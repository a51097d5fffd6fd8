"""Models with random weights, and random tokens, for `benchmarks.memory`."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    PreTrainedTokenizerFast,
)

from benchmarks.memory_cases import Case, Shape
from hfgpt2.models.families import FAMILIES

SPECIAL = {f"{name}_token": f"<{name}>" for name in ("eos", "pad", "cls", "sep", "mask")}
POSITIONS, HEAD_SIZE, TOKENS = 2048, 64, 2**17
_FAMILY_SIZES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 2 * HEAD_SIZE},
    "gemma3_text": {"head_dim": 2 * HEAD_SIZE, "sliding_window": 256},
}


def write_config(shape: Shape, scratch: Path) -> Path:
    sizes = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.width // HEAD_SIZE,
        "max_position_embeddings": POSITIONS,
        "vocab_size": shape.vocabulary,
    }
    if shape.kind == "gpt_neo":
        pattern = [[["global", "local"], shape.layers // 2]]
        sizes |= {"num_layers": shape.layers, "attention_types": pattern}
    if family := FAMILIES.get(shape.kind):
        sizes |= _FAMILY_SIZES.get(shape.kind, {})
        if family.block.norm != "layer":
            sizes |= {"num_key_value_heads": 2, "intermediate_size": 3 * shape.width}
        elif not family.positions:
            sizes |= {"intermediate_size": 4 * shape.width}
    if "bert" in shape.kind:
        sizes |= {"intermediate_size": 4 * shape.width, "pad_token_id": 1}
    config = AutoConfig.for_model(shape.kind, bos_token_id=0, eos_token_id=0, **sizes)
    config.save_pretrained(scratch / str(shape))
    return scratch / str(shape)


def write_weights(shape: Shape, scratch: Path) -> None:
    """With the tokenizer and the tokens."""
    folder = write_config(shape, scratch)
    if (folder / "val.bin").exists():
        return
    auto_class = AutoModelForMaskedLM if "bert" in shape.kind else AutoModelForCausalLM
    auto_class.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    words = [*SPECIAL.values(), *(f"w{n}" for n in range(len(SPECIAL), shape.vocabulary))]
    backend = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, SPECIAL["eos_token"]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL).save_pretrained(folder)
    tokens = np.random.default_rng(0).integers(len(SPECIAL), len(words), TOKENS, dtype=np.uint16)
    tokens.tofile(folder / "train.bin")
    tokens[::-1].tofile(folder / "val.bin")


def write_rows(case: Case, scratch: Path) -> None:
    """For a classifier: two steps' worth of texts that fill the block."""
    size = 2 * case.batch * case.ranks, case.length
    for seed, name in enumerate(("train", "val")):
        rows = np.random.default_rng(seed).integers(len(SPECIAL), case.shape.vocabulary, size)
        lines = [f"{n % 2}\t{' '.join(f'w{word}' for word in row)}" for n, row in enumerate(rows)]
        (scratch / str(case.shape) / f"{name}.tsv").write_text("\n".join(["label\ttext", *lines]))


def train_flags(case: Case, scratch: Path, on_cpu: bool = False) -> list[str]:
    """Two steps, with the evaluations, checkpoint, saved model and sample of any other run."""
    folder = scratch / str(case.shape)
    suffix = "tsv" if "classification" in case.flags else "bin"
    flags = [
        *("--config_name" if case.from_scratch else "--model_name_or_path", folder),
        *("--train_file", folder / f"train.{suffix}"),
        *("--validation_file", folder / f"val.{suffix}"),
        *("--per_device_train_batch_size", case.batch, "--block_size", case.length),
        *("--max_steps", 2, "--max_eval_samples", case.batch * case.ranks, "--sample_tokens", 4),
    ]
    if "nvme" in case.flags:
        flags += ["--nvme_path", scratch]
    if on_cpu and "--deepspeed zero" in case.flags and "--precision" not in case.flags:
        # These configs say `auto`, and a recorded run must be the same run on every processor.
        flags += ["--precision", "bf16"]
    return [*map(str, flags), *case.flags.split()]
