"""Time `hfgpt2 eval` beside a stock Transformers loop, taking turns.

    python benchmarks/evaluation.py wikitext2_test.txt lambada_test.jsonl

Both sides have the same weights, precision and threads, and are timed from ids to the loss. The
stock loop gets sdpa, no cache, its best batch size and, for last words, rows of equal length and
logits at their ends only. It is spared the accuracy, which ours also computes.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from hfgpt2.data.order.windows import Window
from hfgpt2.data.scored import load_scored
from hfgpt2.inference.scoring import prepare_scoring, score_windows
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.models.serving import find_served, load_served
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings import hardware
from hfgpt2.settings.commands.evaluation import EvaluationSettings
from hfgpt2.settings.commands.serving import ServingSettings
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.model import ModelSettings, full_name

Loop = Callable[[list[Window], int], float]  # windows and a batch size, to the summed loss
DEVICE = torch.device(hardware.device_type(use_cpu=False))


@cache
def stock(name: str, precision: str) -> Loop:
    dtype = hardware.DTYPES[precision]
    model = AutoModelForCausalLM.from_pretrained(full_name(name), dtype=dtype).to(DEVICE)

    @torch.inference_mode()
    def loop(windows: list[Window], batch_size: int) -> float:
        total = 0.0
        for first in range(0, len(windows), batch_size):
            batch = windows[first : first + batch_size]
            ids = torch.from_numpy(np.stack([w.ids for w in batch]).astype(np.int64)).to(DEVICE)
            kept = max(len(window.targets) for window in batch)
            targets = ids[:, -kept:].clone()
            for row, window in zip(targets, batch, strict=True):
                row[: kept - len(window.targets)] = IGNORED
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=kept).logits.flatten(0, 1)
            total += F.cross_entropy(logits.float(), targets.flatten(), reduction="sum").item()
        return total

    return loop


@cache
def ours(name: str, precision: str) -> Loop:
    ranks, serving = Ranks(0, 1, DEVICE), ServingSettings(precision)  # type: ignore[arg-type]
    model = load_served(find_served(ModelSettings(name)), serving, ranks, AutoModelForCausalLM)
    kernels = prepare_scoring(model, KernelSettings(), ranks)

    def loop(windows: list[Window], batch_tokens: int) -> float:
        return sum(s.loss for s in score_windows(model, kernels, windows, batch_tokens, ranks))

    return loop


def timed(
    side: Callable[[str, str], Loop], name: str, precision: str, windows: list[Window], batch: int
) -> tuple[float, float]:
    loop = side(name, precision)
    began = time.perf_counter()
    loss = loop(windows, batch)
    return time.perf_counter() - began, loss


def cases(options: argparse.Namespace) -> dict[str, tuple[list[Window], int, list[int]]]:
    """The windows, our default batch in tokens, and the batch sizes that the stock loop tries."""
    named = ModelSettings(options.model)
    served = find_served(named)
    text, rows = (
        load_scored(
            how, DataSettings(validation_file=(file,)), named, served.tokenizer, served.config
        )
        for how, file in (
            (EvaluationSettings(), options.text),
            (EvaluationSettings(last_word=True), options.last_words),
        )
    )
    batch_tokens = EvaluationSettings().batch_size(DEVICE.type) * text.block_size
    passages = list(rows.windows)
    usual = statistics.mode(len(window.ids) for window in passages)
    equal = [window for window in passages if len(window.ids) == usual][: options.rows]
    blocks = list(islice(text.windows, options.blocks))
    return {
        "blocks": (blocks, batch_tokens, sorted({1, min(2, len(blocks)), len(blocks)})),
        "last words": (equal, batch_tokens, sorted({max(len(equal) // n, 1) for n in (1, 2, 4)})),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text of more than --blocks blocks")
    parser.add_argument("last_words", help="a file for --last_word")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--precision", default="fp32", choices=hardware.DTYPES)
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen = cases(options)
    print(f"{options.model} in {options.precision} on {hardware.describe(DEVICE)}\n")
    print("| Input tokens/s | Stock | Its batch | hfgpt2 | Ratio | Losses differ by |")
    print("|---|--:|--:|--:|--:|--:|")
    # A process for each side, since ours changes how tensors are allocated.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as theirs, ProcessPoolExecutor(1, context) as own:

        def run(
            side: Callable[..., Loop], windows: list[Window], batch: int
        ) -> tuple[float, float]:
            pool = own if side is ours else theirs
            return pool.submit(
                timed, side, options.model, options.precision, windows, batch
            ).result()

        for side in (stock, ours):
            run(side, chosen["last words"][0][:2], 1)  # loads the model
        for name, (windows, batch_tokens, sizes) in chosen.items():
            best = min(sizes, key=lambda size, windows=windows: run(stock, windows, size)[0])
            rounds = [
                (*run(stock, windows, best), *run(ours, windows, batch_tokens))
                for _ in range(options.rounds)
            ]
            slow, expected, fast, loss = map(statistics.median, zip(*rounds, strict=True))
            tokens = sum(len(window.ids) for window in windows)
            print(
                f"| {name.capitalize()} | {tokens / slow:,.0f} | {best} | {tokens / fast:,.0f} "
                f"| {slow / fast:.2f} | {abs(loss / expected - 1):.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
