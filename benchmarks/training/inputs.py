"""Write a model with random weights, a tokenizer and random tokens: inputs.py SHAPE FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|endoftext|>"
TOKENS = 2**23


def write_inputs(shape: dict, folder: Path) -> None:
    torch.manual_seed(0)
    llama = shape.get("inner") and {
        "intermediate_size": shape["inner"],
        "num_key_value_heads": shape["key_value_heads"],
        "tie_word_embeddings": True,
    }
    config = AutoConfig.for_model(
        "llama" if llama else "gpt2",
        num_hidden_layers=shape["layers"],
        hidden_size=shape["width"],
        num_attention_heads=shape["heads"],
        max_position_embeddings=shape["positions"],
        vocab_size=shape["vocabulary"],
        bos_token_id=0,
        eos_token_id=0,
        **llama or {},
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = {END: 0} | {f"w{number}": number for number in range(1, config.vocab_size)}
    backend = Tokenizer(models.WordLevel(words, unk_token=END))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END).save_pretrained(folder)
    tokens = np.random.default_rng(0).integers(1, config.vocab_size, TOKENS, dtype=np.uint16)
    tokens.tofile(folder / "train.bin")


if __name__ == "__main__":
    write_inputs(json.loads(sys.argv[1]), Path(sys.argv[2]))
