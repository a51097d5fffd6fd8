"""`--do_eval` with no training."""

import logging

import torch

from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.evaluation import evaluate_blocks
from hfgpt2.training.inputs import Inputs
from hfgpt2.training.memory import peak_memory_bytes
from hfgpt2.training.preparation import checked_kernels, fast_model
from hfgpt2.training.results import Results, evaluation_results, write_results
from hfgpt2.training.task import CausalLM

logger = logging.getLogger(__name__)


def evaluate_only(settings: Settings, inputs: Inputs, ranks: Ranks) -> Results:
    assert inputs.corpus.validation is not None
    kernels = checked_kernels(settings, inputs, ranks, planned_tokens=None)
    model = fast_model(settings, inputs, kernels).to(ranks.device)
    logger.info("Evaluating in %s. Kernels: %s.", settings.precision, kernels.describe())
    dtype = DTYPES[settings.precision]
    with torch.autocast(ranks.device.type, dtype, enabled=dtype != torch.float32):
        metrics = evaluate_blocks(
            model,
            CausalLM(kernels.fused_loss),
            inputs.corpus.validation,
            settings.trainer["per_device_eval_batch_size"],
            ranks,
            show_progress=not settings.trainer["disable_tqdm"],
        )
    return evaluation_results(metrics) | {"peak_memory_bytes": peak_memory_bytes(ranks)}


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
