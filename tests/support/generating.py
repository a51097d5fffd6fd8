"""Tiny models whose greedy text depends on the whole context, and plain loops to hold them to."""

import sys

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration
from transformers.pytorch_utils import Conv1D

from hfgpt2.inference.generation import Generator, choose_engine
from hfgpt2.kernels.native.decoding import library
from hfgpt2.settings.commands.generation import DecodingSettings, SamplingSettings
from tests.support import tiny

PROMPTS = ["The value of an expression is", "a", "If the object", "The value of an expression is"]


def need_decoder():
    if reason := library.obstacle():
        pytest.skip(reason)


@torch.no_grad()
def lively(model):
    """Fresh biases are 0 and gains 1, which would hide their loss."""
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def gpt2(**overrides):
    return lively(tiny.gpt2(**overrides))


def gpt_neo(**overrides):
    return lively(tiny.gpt_neo(**overrides))


def t5():
    torch.manual_seed(0)
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    ids = {"vocab_size": tiny.VOCAB, "eos_token_id": 0, "decoder_start_token_id": 1}
    return T5ForConditionalGeneration(T5Config(**shape | ids, initializer_factor=4.0)).eval()


@torch.no_grad()
def round_to_int8(model, outliers):
    """Give a stock model the weights that --quantize int8 reads, as floats."""

    def rounded(weight, limit):
        groups = []
        for group in weight.split(128, dim=1):
            fraction, exponent = torch.frexp(group.abs().amax(1, keepdim=True) / limit + 1e-30)
            unit = torch.ldexp((fraction * 256).ceil() / 256, exponent)  # up to a bf16
            groups.append((group / unit).round() * unit)
        return torch.cat(groups, dim=1)

    for layer in model.transformer.h.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(rounded(weight, 511))
    head, mean = model.lm_head.weight, model.lm_head.weight.mean(0)
    coarse = rounded((head - mean).index_fill(1, outliers, 0), 127) + mean
    model.lm_head.weight = torch.nn.Parameter(coarse.index_copy(1, outliers, head[:, outliers]))
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def write(model, prompts=PROMPTS, *, engine=None, decoding=None, **sampling):
    """The finished rows, greedy unless told otherwise."""
    engine = engine or choose_engine(model, DecodingSettings(**decoding or {}))
    settings = SamplingSettings(**{"temperature": 0, "max_new_tokens": 12} | sampling)
    generator = Generator(engine, model, tiny.tokenizer(), settings)
    rows = [generator.start(prompt, number) for number, prompt in enumerate(prompts)]
    generator.run(rows)
    return rows


def written_ids(*args, **options):
    return [row.ids for row in write(*args, **options)]


def stock_ids(model, prompt, **options):
    """What Transformers' greedy `generate` adds to one prompt."""
    ids = tiny.tokenizer()(prompt, return_tensors="pt").input_ids.to(model.device)
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0} | options
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return whole[1 if model.config.is_encoder_decoder else ids.shape[1] :]


def stock_text(model, prompt, **options):
    ids = stock_ids(model, prompt, **options)
    return tiny.tokenizer().decode(ids, skip_special_tokens=True)


def read_from(path):
    """For `before`: all ranks share one standard input, as they do under a launcher."""
    sys.stdin = path.open()
