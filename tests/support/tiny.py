"""Small stand-ins for models, tokenizers and text."""

from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    GPTNeoConfig,
    GPTNeoForCausalLM,
    PreTrainedTokenizerFast,
)

ROOT = Path(__file__).parents[2]
END = "<|endoftext|>"
VOCAB = 301
IDS = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0}


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not on this machine")
    return path


def prose(characters):
    return "\n".join(topics[name] for name in sorted(topics))[:characters]


@cache
def _byte_pairs():
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator([prose(20_000)], VOCAB, show_progress=False, special_tokens=[END])
    return learner.to_str()


def tokenizer():
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(_byte_pairs())
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END)


def gpt2(dropout=0.0, **overrides):
    torch.manual_seed(0)
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 64}
    rates = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], dropout)
    return GPT2LMHeadModel(GPT2Config(**IDS | shape | rates | overrides))


def gpt_neo(**overrides):
    torch.manual_seed(0)
    shape = {"num_layers": 2, "num_heads": 2, "hidden_size": 32, "max_position_embeddings": 64}
    layers = {"attention_types": [[["global", "local"], 1]], "window_size": 8}
    return GPTNeoForCausalLM(GPTNeoConfig(**IDS | shape | layers | overrides))
