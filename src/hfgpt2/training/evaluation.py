"""A task's metrics, with each block counted once over all ranks."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tqdm import tqdm

from hfgpt2.data.order.blocks import Examples
from hfgpt2.data.order.steps import evaluation_batches
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.tasks.base import Task


@torch.no_grad()
def evaluate_blocks(
    model: Any,
    task: Task,
    blocks: Examples,
    batch_size: int,
    ranks: Ranks,
    *,
    show_progress: bool,
    between_batches: Callable[[], None] = lambda: None,
    until_failure: Callable[[Any], Iterable[Any]] = iter,
) -> dict[str, Any]:
    began = time.perf_counter()
    model.eval()
    batches = evaluation_batches(blocks, batch_size, ranks.replica, ranks.replicas)
    sums = torch.zeros((), dtype=torch.float64, device=ranks.device)
    hidden = not (show_progress and ranks.is_first) or None
    shown = tqdm(batches, "evaluating", leave=False, unit="batch", disable=hidden)
    for batch in until_failure(shown):
        between_batches()
        on_device = {key: value.to(ranks.device) for key, value in batch.items()}
        sums = sums + task.score(model, on_device)
    between_batches()  # a rank whose data has failed meets the others here
    totals = ranks.sum(*sums.tolist())
    seconds = time.perf_counter() - began
    return task.metrics(totals) | {
        "eval_samples": len(blocks),
        "eval_runtime": seconds,
        "eval_samples_per_second": len(blocks) / seconds,
        "eval_steps_per_second": len(batches) / seconds,
    }
