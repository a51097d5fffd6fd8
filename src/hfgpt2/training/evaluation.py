"""A task's metrics, with each block counted once over all ranks; and `--do_eval` alone."""

import copy
import gc
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from transformers.integrations import HfDeepSpeedConfig

from hfgpt2.compat.zero_state import narrow_shard
from hfgpt2.data.order.blocks import Examples, MicroBatch
from hfgpt2.data.order.mixture import ValidationPart, ValidationParts
from hfgpt2.data.order.steps import evaluation_batches
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.resolve import Settings
from hfgpt2.tasks.base import Inputs, Task, make_task
from hfgpt2.training.memory import peak_memory_bytes
from hfgpt2.training.preparation import checked_kernels, fast_model
from hfgpt2.training.reporting.results import (
    SOURCE_LOSS,
    Results,
    evaluation_results,
    write_results,
)

logger = logging.getLogger(__name__)


@torch.no_grad()
def evaluate_blocks(
    model: nn.Module,
    task: Task,
    blocks: Examples,
    batch_size: int,
    ranks: Ranks,
    *,
    show_progress: bool,
    between_batches: Callable[[], None] = lambda: None,
    until_failure: Callable[[Iterable[MicroBatch]], Iterable[MicroBatch]] = iter,
) -> Results:
    began = time.perf_counter()
    model.eval()
    parts = blocks.parts if isinstance(blocks, ValidationParts) else ()
    hidden = not (show_progress and ranks.is_first) or None
    totals, steps = [], 0
    for examples in [part.examples for part in parts] or [blocks]:
        batches = evaluation_batches(examples, batch_size, ranks.replica, ranks.replicas)
        sums = torch.zeros((), dtype=torch.float64, device=ranks.device)
        shown = tqdm(batches, "evaluating", leave=False, unit="batch", disable=hidden)
        for batch in until_failure(shown):
            between_batches()
            on_device = {key: value.to(ranks.device) for key, value in batch.items()}
            sums = sums + task.score(model, on_device)
        between_batches()  # a rank whose data has failed meets the others here
        totals.append(ranks.sum(*sums.tolist()))
        steps += len(batches)
    seconds = time.perf_counter() - began
    metrics = [task.metrics(own) for own in totals]
    return (_mixed(metrics, parts) if parts else metrics[0]) | {
        "eval_samples": len(blocks),
        "eval_runtime": seconds,
        "eval_samples_per_second": len(blocks) / seconds,
        "eval_steps_per_second": steps / seconds,
    }


def _mixed(metrics: Sequence[Results], parts: Sequence[ValidationPart]) -> Results:
    """Scores are weighted as the training is, and counts add up."""
    mixed: Results = {}
    for key, first in metrics[0].items():
        pairs = [(own[key], part.share) for own, part in zip(metrics, parts, strict=True)]
        if isinstance(first, int):
            mixed[key] = sum(count for count, _ in pairs)
        elif key == "eval_perplexity":
            mixed[key] = math.prod(score**share for score, share in pairs)
        else:
            mixed[key] = sum(score * share for score, share in pairs)
    losses = zip(parts, (own["eval_loss"] for own in metrics), strict=True)
    return mixed | {SOURCE_LOSS + part.name: loss for part, loss in losses}


def evaluate_only(settings: Settings, inputs: Inputs, ranks: Ranks) -> Results:
    assert inputs.corpus.validation is not None
    kernels = checked_kernels(settings, inputs, ranks, planned_tokens=None)
    model = _cast_model(settings, inputs, kernels, ranks)
    sharding = ", with the weights in ZeRO-3's shards" if settings.engine else ""
    logger.info(
        "Evaluating in %s%s. Kernels: %s.", settings.precision, sharding, kernels.describe()
    )
    metrics = evaluate_blocks(
        model,
        make_task(settings, inputs, kernels),
        inputs.corpus.validation,
        settings.trainer.per_device_eval_batch_size,
        ranks,
        show_progress=not settings.trainer.disable_tqdm,
    )
    return evaluation_results(metrics) | {"peak_memory_bytes": peak_memory_bytes(ranks)}


@contextmanager
def starting_model(
    settings: Settings, inputs: Inputs, kernels: KernelChoice, ranks: Ranks
) -> Iterator[nn.Module]:
    """As the run's first step computes it, with no optimizer. Keep no reference to it."""
    dtype = DTYPES[settings.precision]
    if settings.engine:
        model = _cast_model(settings, inputs, kernels, ranks)
    else:
        model = fast_model(settings, inputs, kernels).to(ranks.device)
    is_mixed = not settings.engine and dtype != torch.float32
    try:
        with (
            torch.autocast(ranks.device.type, dtype, cache_enabled=False)
            if is_mixed
            else nullcontext()
        ):
            model.eval()
            yield model
    finally:
        if end_engine := getattr(model, "destroy", None):
            end_engine()
        del model, end_engine
        gc.collect()  # the fast path's methods refer to their modules
        if ranks.device.type == "cuda":
            torch.cuda.empty_cache()


def _cast_model(
    settings: Settings, inputs: Inputs, kernels: KernelChoice, ranks: Ranks
) -> nn.Module:
    if settings.zero_stage == 3:
        return _sharded_model(settings, inputs, kernels)
    model = fast_model(settings, inputs, kernels)
    for weight in model.parameters():  # not the buffers: rotary frequencies need fp32
        weight.data = weight.data.to(DTYPES[settings.precision])
    return model.to(ranks.device)


def _sharded_model(settings: Settings, inputs: Inputs, kernels: KernelChoice) -> nn.Module:
    """ZeRO-3 with no optimizer: a layer is whole only while it runs."""
    import deepspeed

    config: dict[str, Any] = copy.deepcopy(settings.engine or {})
    for key in ("optimizer", "scheduler", "train_batch_size"):
        config.pop(key, None)
    config["zero_optimization"].pop("offload_optimizer", None)
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    asks_for_shards = HfDeepSpeedConfig(config)  # for as long as it lives
    model = fast_model(settings, inputs, kernels)
    del asks_for_shards
    dtype = DTYPES[settings.precision]
    for weight in model.parameters():
        if not hasattr(weight, "ds_id"):  # an adapter's, which the engine will shard
            weight.data = weight.data.to(dtype)
        elif weight.dtype != dtype:
            narrow_shard(weight, dtype)
    return deepspeed.initialize(model=model, config=config)[0]


def store_evaluation(settings: Settings, results: Results) -> None:
    folder = settings.output_dir
    if any(folder.glob("*_results.json")) and not settings.run.overwrite_output_dir:
        logger.warning(
            "%s keeps its earlier results: --overwrite_output_dir replaces them.", folder
        )
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_results(folder, results)
    except OSError as error:
        logger.warning("the results were not written to %s: %s.", folder, error.strerror)
