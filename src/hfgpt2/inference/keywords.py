"""The flags of `generate`, `chat` and `eval` as typed keywords, for editors to show."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict


class LoadKeywords(TypedDict, total=False):
    tokenizer_name: str | os.PathLike[str] | None
    config_name: str | os.PathLike[str] | None
    model_type: str | None
    cache_dir: str | os.PathLike[str] | None
    model_revision: str
    token: str | None
    trust_remote_code: bool
    precision: Literal["auto", "bf16", "fp16", "fp32"]
    use_cpu: bool


class ChatKeywords(TypedDict, total=False):
    system_prompt: str | None
    chat_template: str | os.PathLike[str] | None
    max_new_tokens: int
    min_new_tokens: int
    temperature: float | None
    do_sample: bool | None
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    no_repeat_ngram_size: int
    stop_strings: str | Sequence[str]
    seed: int | None
    num_beams: int
    length_penalty: float
    early_stopping: bool
    quantize: Literal["none", "int8"]
    prompt_lookup_num_tokens: int
    fused_kernels: bool
    torch_compile: bool | None


class GenerateKeywords(ChatKeywords, total=False):
    chat: bool | None
    num_return_sequences: int
    per_device_eval_batch_size: int


class ScoreKeywords(TypedDict, total=False):
    block_size: int | None
    stride: int | None
    last_word: bool
    per_device_eval_batch_size: int | None
    fused_kernels: bool


class Score(TypedDict):
    """A figure is None for a text with nothing to score."""

    loss: float | None
    perplexity: float | None
    bits_per_byte: float | None
    accuracy: float | None
    tokens: int
    bytes: int
