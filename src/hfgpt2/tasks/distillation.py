"""`--teacher_name_or_path`: a causal task also learns from a frozen model's distribution."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hfgpt2.data.corpus import DEFAULT_BLOCK_SIZE
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.errors import UserError
from hfgpt2.kernels.distillation import Mix, distillation_loss
from hfgpt2.kernels.loss import next_tokens
from hfgpt2.models.configs import require_causal, usable_positions
from hfgpt2.models.fast.apply import KernelChoice, apply_kernels, choose_kernels
from hfgpt2.models.fast.check import check_against_stock
from hfgpt2.models.fast.forward import (
    BORDERS,
    TARGETS,
    final_hidden,
    reads_without_waiting,
    target_positions,
)
from hfgpt2.models.heads import Head, set_head
from hfgpt2.models.serving import Served, find_served, load_served
from hfgpt2.models.sources import is_replaced_by_run
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands.serving import ServingSettings
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.resolve import Settings
from hfgpt2.tasks.base import Inputs, Model
from hfgpt2.tasks.losses import head_result

logger = logging.getLogger(__name__)

FLAG = "--teacher_name_or_path"


@contextmanager
def about_the_teacher() -> Iterator[None]:
    """It is found and loaded like any model, by code that knows of one flag for that."""
    try:
        yield
    except UserError as error:
        text = str(error).replace("--model_name_or_path", FLAG)
        raise UserError(text if text.startswith(FLAG) else f"{FLAG}: {text}") from error


def find_teacher(settings: Settings) -> Served:
    assert settings.teacher is not None
    with about_the_teacher():
        served = find_served(settings.teacher)
        require_causal(served.config, served.source)
    set_head(served.config, Head.CAUSAL)
    return replace(served, source=replace(served.source, flag=FLAG))


def check_teacher(
    settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> None:
    """Given the student's tokenizer and config, before any data is read."""
    served = find_teacher(settings)
    if is_replaced_by_run(served.source.settings, settings.output_dir):
        raise UserError(
            f"--output_dir {settings.output_dir}: the run would replace its teacher. Choose "
            "another folder."
        )
    own, taught = tokenizer.get_vocab(), served.tokenizer.get_vocab()
    if own != taught:
        token, _ = min(own.items() ^ taught.items(), key=lambda item: item[::-1])
        raise UserError(
            f"{served.source}: its vocabulary of {len(taught):,} tokens differs from the student's "
            f"{len(own):,}, first at {token!r}. Name a teacher with the student's tokenizer, or "
            "make the student from the teacher with `hfgpt2 shrink`."
        )
    block = settings.data.block_size or DEFAULT_BLOCK_SIZE
    _require_positions(served, min(block, usable_positions(config) or block))


def _require_positions(served: Served, block_size: int) -> None:
    if (positions := usable_positions(served.config)) and positions < block_size:
        raise UserError(
            f"{served.source}: it has {positions:,} positions, and the blocks {block_size:,} "
            f"tokens. Give --block_size {positions}, or name another teacher."
        )


@dataclass(frozen=True)
class Teacher:
    model: PreTrainedModel
    kernels: KernelChoice
    mix: Mix

    @classmethod
    def load(cls, settings: Settings, inputs: Inputs, ranks: Ranks) -> "Teacher":
        """Whole on each rank, in the run's precision. Call before ZeRO-3 would shard it."""
        served, dtype = find_teacher(settings), DTYPES[settings.precision]
        _require_positions(served, inputs.corpus.block_size)

        def choose() -> KernelChoice:
            return choose_kernels(
                served.config,
                replace(settings.kernels, checkpointing="off", torch_compile=False),
                device=ranks.device,
                dtype=dtype,
                fused_loss=True,
                planned_tokens=None,
                isolated=inputs.corpus.isolated,
            )

        with about_the_teacher():
            kernels = ranks.on_first(choose)
            check_against_stock(served.config, kernels, device=ranks.device, dtype=dtype)
            serving = ServingSettings(settings.precision)  # type: ignore[arg-type]
            model = load_served(served, serving, ranks, AutoModelForCausalLM)
        apply_kernels(model, kernels)
        logger.info(
            "The teacher has %s parameters. Its kernels: %s.",
            *(f"{model.num_parameters():,}", kernels.describe()),
        )
        task = settings.task
        return cls(model, kernels, Mix(task.distill_temperature, task.distill_weight))

    def chunked_loss(self, student: Model, batch: MicroBatch) -> Tensor:
        """Summed. Both models must have the chunked loss."""
        targets = next_tokens(batch["labels"])
        scored = target_positions(targets) if reads_without_waiting(targets) else batch.get(TARGETS)

        def at_targets(values: Tensor) -> Tensor:
            flat = values.flatten(0, 1)
            return flat if scored is None else flat.index_select(0, scored)

        with torch.no_grad():  # first, so that its activations are gone before the student's come
            given = batch["input_ids"], batch.get("position_ids")
            hidden = final_hidden(self.model, self.kernels, *given, borders=batch.get(BORDERS))
        taught = at_targets(hidden), self.model.get_output_embeddings().weight

        def loss(own: Tensor, weight: Tensor) -> Tensor:
            return distillation_loss(
                at_targets(own), weight, *taught, at_targets(targets), self.mix, self.kernels.matmul
            )

        return head_result(student, batch, loss)
