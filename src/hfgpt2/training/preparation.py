"""Load the model, choose its kernels, check them and apply them."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, set_seed

from hfgpt2.kernels import trial
from hfgpt2.models.dropout import turn_off_dropout
from hfgpt2.models.fast.apply import KernelChoice, apply_kernels, choose_kernels
from hfgpt2.models.fast.check import check_against_stock
from hfgpt2.models.fast.compile_check import require_sound_compiling
from hfgpt2.models.lora import load_with_adapter
from hfgpt2.models.weights.loading import load_model
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.tasks.base import Inputs, task_named
from hfgpt2.training.engine.feed import BatchFormat
from hfgpt2.training.resume.start import Start

logger = logging.getLogger(__name__)


def checked_kernels(
    settings: Settings,
    inputs: Inputs,
    ranks: Ranks,
    planned_tokens: int | None,
    start: Start | None = None,
) -> KernelChoice:
    """Call before TrainingArguments, after which ZeRO-3 would shard the check's small model."""
    where: dict[str, Any] = {"device": ranks.device, "dtype": DTYPES[settings.precision]}

    def choose() -> KernelChoice:
        if start and (earlier := _earlier_choice(settings, start)):
            if earlier.usable_on(**where):
                return earlier
            logger.warning("the run's kernels do not work on this machine: choosing again.")
        needs_logits = settings.trainer.label_smoothing_factor > 0
        if needs_logits and settings.kernels.fused_kernels:
            logger.warning("--label_smoothing_factor needs full logits: using the stock loss.")
        return choose_kernels(
            inputs.config,
            settings.kernels,
            fused_loss=not needs_logits,
            # ZeRO-3's hooks would split compiled blocks.
            planned_tokens=None if settings.zero_stage == 3 else planned_tokens,
            isolated=inputs.corpus.isolated,
            **where,
        )

    choice = ranks.on_first(choose)
    check_against_stock(inputs.config, choice, **where)
    return choice


def checked_compiling(
    settings: Settings,
    model: PreTrainedModel,
    choice: KernelChoice,
    ranks: Ranks,
    shape: tuple[int, int],
    start: Start,
) -> KernelChoice:
    """On a GPU, go on without compiling if on any rank it fails, differs or is slower."""
    if not choice.compiled or ranks.device.type != "cuda" or settings.zero_stage == 3:
        return choice
    is_autocast = settings.engine is None and settings.precision != "fp32"

    def compare() -> None:
        require_sound_compiling(
            *(model, choice, shape),
            device=ranks.device,
            dtype=DTYPES[settings.precision],
            autocast=is_autocast,
            must_pay=not (settings.kernels.torch_compile or _earlier_choice(settings, start)),
        )

    if reason := next(filter(None, ranks.on_each(lambda: trial.objection(compare))), None):
        trial.step_aside("compiling", reason)
        choice = dataclasses.replace(choice, compiled=False)
        apply_kernels(model, choice)
    return choice


def batch_format(choice: KernelChoice, device: torch.device, shape: tuple[int, int]) -> BatchFormat:
    if device.type != "cuda":
        return BatchFormat()
    is_fixed = choice.compiled or choice.graphed
    return BatchFormat(shape if is_fixed else None, with_borders=not choice.stock, pinned=True)


def _earlier_choice(settings: Settings, start: Start) -> KernelChoice | None:
    """Some choices are measured, so only the stored one repeats a run bit for bit."""
    asked = dataclasses.asdict(settings.kernels)
    stored = dataclasses.asdict(KernelSettings()) | start.record.get("settings", {})
    if start.state.kernels and asked.items() <= stored.items():
        return KernelChoice(**start.state.kernels)
    return None


def fast_model(
    settings: Settings, inputs: Inputs, kernels: KernelChoice, checkpoint: Path | None = None
) -> PreTrainedModel:
    source = settings.model
    set_seed(settings.trainer.seed)
    if settings.lora.lora_rank and settings.trainer.do_train:
        dtype = DTYPES[settings.precision]
        model = load_with_adapter(source, settings.lora, inputs.config, dtype, checkpoint)
    else:
        if checkpoint:
            name = str(checkpoint)
            source = dataclasses.replace(source, model_name_or_path=name, config_name=None)
        model = load_model(source, inputs.config, inputs.tokenizer)
    if not task_named(settings.task.task).has_dropout:
        turn_off_dropout(model)
    apply_kernels(model, kernels)
    return model
