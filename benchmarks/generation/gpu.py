"""python -m benchmarks.generation.gpu

The GPU decoder beside Transformers' `generate`, on GPT-2 124M with random weights. It needs no
downloads, and prints each row of its Markdown table when it has it.
"""

import argparse
import statistics

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from benchmarks.generation.sides import PROMPT_TOKENS, Ours, Transformers
from hfgpt2.models.sources import quiet
from hfgpt2.settings import hardware


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    add = parser.add_argument
    add("--precisions", nargs="+", choices=hardware.DTYPES, help="by default fp32 and 16 bits")
    add("--batch_sizes", nargs="+", type=int, default=[1, 8])
    add("--max_new_tokens", type=int, default=128)
    add("--runs", type=int, default=2, help="how many are timed after the first")
    add("--torch_compile", action="store_true", help="add a row for the compiled step")
    add("--config_overrides", default="", help="such as n_layer=24,n_embd=1024,n_head=16")
    return parser.parse_args(argv)


def word_tokenizer(size: int) -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0", pad_token="w0")


def random_prompts(count: int, vocabulary: int) -> list[str]:
    random = np.random.default_rng(0)
    rows = (random.integers(1, vocabulary, size) for size in np.resize(PROMPT_TOKENS, count))
    return [" ".join(f"w{word}" for word in row) for row in rows]


def compare(options: argparse.Namespace, model, tokenizer, precision: str, size: int) -> None:
    prompts, count = random_prompts(size, model.config.vocab_size), options.max_new_tokens
    sides = [Transformers(model, tokenizer)]
    for compiles in (False, True)[: 1 + options.torch_compile]:
        sides.append(
            Ours(model, tokenizer, per_device_eval_batch_size=size, torch_compile=compiles)
        )
    stock = None
    for side in sides:
        first, *later = (side(prompts, count) for _ in range(1 + options.runs))
        timing = later[-1]._replace(seconds=statistics.median(run.seconds for run in later))
        assert all(len(ids) == count for ids in timing.ids), "another number of tokens"
        stock = stock or timing
        name = side.generator(count).engine.name if isinstance(side, Ours) else "Transformers"
        same = sum(own == other for own, other in zip(timing.ids, stock.ids, strict=True))
        print(
            f"| {precision} | {size} | {name} | {first.seconds:.2f} "
            f"| {size * count / timing.seconds:,.0f} | {stock.seconds / timing.seconds:.1f} "
            f"| {same} of {size} |",
            flush=True,
        )


def main(argv: list[str] | None = None) -> None:
    options, device = parse(argv), torch.device(hardware.device_type(use_cpu=False))
    config = GPT2Config(bos_token_id=0, eos_token_id=0)
    if options.config_overrides:
        config.update_from_string(options.config_overrides)
    tokenizer = word_tokenizer(config.vocab_size)
    print(f"{hardware.describe(device)}, torch {torch.__version__}\n")
    print("| Precision | Batch | Engine | First run, s | Tokens/s | Times stock | Same tokens |")
    print("|---|--:|---|--:|--:|--:|--:|")
    usual = dict.fromkeys(["fp32", hardware.usable_precision("auto", device.type, set())])
    for precision in options.precisions or usual:
        torch.manual_seed(0)
        with device:
            model = GPT2LMHeadModel(config).eval().requires_grad_(False)
        for size in options.batch_sizes:
            compare(options, model.to(hardware.DTYPES[precision]), tokenizer, precision, size)


if __name__ == "__main__":
    with quiet():
        main()
