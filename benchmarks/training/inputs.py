"""Write a model with random weights, a tokenizer and random tokens: inputs.py SHAPE FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

END = "<|endoftext|>"
TOKENS = 2**23


def write_inputs(shape: dict, folder: Path) -> None:
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=shape["layers"],
        n_embd=shape["width"],
        n_head=shape["heads"],
        n_positions=shape["positions"],
        vocab_size=shape["vocabulary"],
        bos_token_id=0,
        eos_token_id=0,
    )
    GPT2LMHeadModel(config).save_pretrained(folder)
    words = {END: 0} | {f"w{number}": number for number in range(1, config.vocab_size)}
    backend = Tokenizer(models.WordLevel(words, unk_token=END))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END).save_pretrained(folder)
    tokens = np.random.default_rng(0).integers(1, config.vocab_size, TOKENS, dtype=np.uint16)
    tokens.tofile(folder / "train.bin")


if __name__ == "__main__":
    write_inputs(json.loads(sys.argv[1]), Path(sys.argv[2]))
