"""Tiny models for GGUF export, and the real llama.cpp and Ollama where they are on the PATH."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from hfgpt2.commands.export import main
from tests.support import chats, families, tiny

TEXTS = [
    "The Quick fox's 12345 tails, DON'T they? (3.14)\n\nNext  line:\tend.",
    "  two spaces,   three \n \n\r\n and at the end  ",
    "Café naïve Straße. Привет, мир! 你好世界。こんにちは 안녕하세요",
    "مرحبا ١٢٣ नमस्ते ४२ \uff21\uff11 ½ x² 🙂👩‍👩‍👧 \u00a0\u2003\u200b",
    "we'll I'M o'clock 'Re a1b22c333 1,000,000.5 __init__(x)=>{y}\n\n\n#",
    f"one{tiny.END} two {tiny.END}\n<|user|>hi <|user|> naïve word, <|use",
]
# A chat template whose own text would end a Modelfile's TEMPLATE, or act in it.
QUOTING = '{% raw %}"""\nSYSTEM {{ .Prompt }} \\ é🙂{% endraw %}' + chats.NO_END
_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_FULL = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
MODELS = {
    "gpt2": {},
    "gpt2_narrow_untied": {"n_inner": 96, "tie_word_embeddings": False, "vocab_size": 320},
    "llama": {},
    "llama_biased": {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "llama_linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500}},
    "llama_3": {"rope_parameters": _ROPE | _LLAMA3},
    "llama_yarn": {"rope_parameters": _ROPE | {"rope_type": "yarn"}},
    "qwen2": _FULL,
    "qwen3": {},
    "qwen3_yarn": {"rope_parameters": _ROPE | {"rope_type": "yarn"}},
}


def model(name, **changes):
    family, options = name.partition("_")[0], MODELS[name] | changes
    if family != "gpt2":
        sizes = {"intermediate_size": 64, "max_position_embeddings": 128}
        return families.build(family, **sizes | json.loads(json.dumps(options))).eval()
    built = tiny.gpt2(**{"n_positions": 128} | options)
    with torch.no_grad():
        for weight in built.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.15)  # so that biases and norms matter
    return built.eval()


@cache
def _learned(rule):
    learner = Tokenizer(models.BPE(ignore_merges=rule == "llama-bpe"))
    steps = [splitters.ByteLevel(add_prefix_space=False, use_regex=rule in ("gpt-2", "smollm"))]
    if rule == "smollm":
        steps.insert(0, splitters.Digits(individual_digits=True))
    elif rule == "qwen2":
        learner.normalizer = normalizers.NFC()
        steps.insert(0, splitters.Split(Regex(PRETOKENIZE_REGEX), "isolated"))
    elif rule == "llama-bpe":
        pattern = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
        steps.insert(0, splitters.Split(Regex(pattern), "isolated"))
        learner.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    # Merges that are learned across the borders of words show wherever a border moves.
    learner.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": [tiny.END, "<s>"], "show_progress": False}
    alphabet = splitters.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, **options)
    learner.train_from_iterator(TEXTS, trainer)
    learner.pre_tokenizer, learner.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    return learner.to_str()


def tokenizer(rule):
    """One that splits text as llama.cpp's pre-tokenizer of this name does."""
    backend = Tokenizer.from_str(_learned(rule))
    begin = "<s>" if rule == "llama-bpe" else None
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=begin, eos_token=tiny.END)


def save(folder, weights=None, tokenizer=None):
    tokenizer = tiny.tokenizer() if tokenizer is None else tokenizer
    (weights or model("gpt2", vocab_size=len(tokenizer))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def export(source, output, *flags):
    main([*map(str, [source, "--output_format", "gguf", "--output_dir", output, *flags])])
    return output / "model.gguf"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def server(file):
    port = free_port()
    words = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", port]
    words += ["-t", 1, "-np", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
    return serving(words, port, "/health", file.with_name("server.log"))


@contextmanager
def serving(words, port, health, log, env=None):
    """Start a server, and yield a function that posts to it."""

    def ask(path, **body):
        with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.load(connection.getresponse())

    def is_ready():
        try:
            return "error" not in ask(health)
        except ConnectionError:
            return False

    with log.open("w") as lines, subprocess.Popen(map(str, words), stderr=lines, env=env) as child:
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                assert child.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield ask
        finally:
            child.terminate()  # Ollama then ends its own children.
