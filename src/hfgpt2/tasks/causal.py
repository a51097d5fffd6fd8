"""`--task clm`: the next token of a text."""

import logging
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from hfgpt2.data.corpus import Corpus, load_corpus
from hfgpt2.data.inspection import show_example
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.kernels.distillation import plain_divergence
from hfgpt2.kernels.loss import IGNORED, next_tokens
from hfgpt2.models.configs import usable_positions
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.fast.forward import BORDERS, TARGETS
from hfgpt2.models.heads import Head
from hfgpt2.settings.resolve import SAMPLE_ORIGIN, Settings
from hfgpt2.settings.task import DISTILL_FLAGS
from hfgpt2.tasks.base import Card, Count, Inputs, Model, Preliminaries, Task
from hfgpt2.tasks.distillation import Teacher
from hfgpt2.tasks.losses import balancing_loss, model_output, summed_loss, token_metrics, token_sums

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CausalLM(Task):
    """Next-token prediction. The loss is computed here or in our own kernel, because Trainer
    divides GPT-2's by the count of labels rather than of targets, which is one fewer a row."""

    fused_loss: bool
    label_smoothing: float = 0.0
    teacher: Teacher | None = None

    head = Head.CAUSAL
    card = Card(
        *("Causal language model", "text-generation", "generate"),
        'generate("Once upon a time", max_new_tokens=40)[0]["generated_text"]',
        "Next-token accuracy",
    )
    own_flags: ClassVar[tuple[str, ...]] = ("teacher_name_or_path", *DISTILL_FLAGS)
    fits_pipeline = True

    @classmethod
    def load_data(
        cls, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> Corpus:
        return text_corpus(settings, tokenizer, config)

    @classmethod
    def for_run(cls, settings: Settings, inputs: Inputs, kernels: KernelChoice) -> Self:
        return cls(kernels.fused_loss, settings.trainer.label_smoothing_factor)

    def made_ready(self, settings: Settings, inputs: Inputs, given: Preliminaries) -> Self:
        if not settings.teacher:
            return self
        teacher = Teacher.load(settings, inputs, given.ranks)
        if not (self.fused_loss and teacher.kernels.fused_loss):
            logger.warning(
                "without the chunked loss on both, student and teacher make full logits."
            )
        return replace(self, teacher=teacher)

    def loss(self, model: Model, batch: MicroBatch, global_targets: Count) -> torch.Tensor:
        teacher = self.teacher
        if self.fused_loss and teacher and teacher.kernels.fused_loss:
            return teacher.chunked_loss(model, batch) / global_targets
        if self.fused_loss and not teacher:
            return model(**batch, use_cache=False, num_items_in_batch=global_targets).loss
        output, targets = self._logits(model, batch)
        total = summed_loss(output.logits, targets, self.label_smoothing)
        if teacher:
            # Not the student's borders and positions of targets, which a stock model may refuse.
            plain = {name: x for name, x in batch.items() if name not in (BORDERS, TARGETS)}
            with torch.no_grad():
                taught = self._logits(teacher.model, plain)[0].logits
            soft = plain_divergence(output.logits, taught, targets, teacher.mix)
            total = (1 - teacher.mix.weight) * total + soft
        return (total + balancing_loss(model, output) * (targets != IGNORED).sum()) / global_targets

    def tokens(self, batch: MicroBatch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def score(self, model: Model, batch: MicroBatch) -> torch.Tensor:
        if self.fused_loss:
            output = model(**batch, use_cache=False, num_items_in_batch=1)
            return token_sums(output.loss, output.predictions, next_tokens(batch["labels"]))
        output, targets = self._logits(model, batch)
        total = summed_loss(output.logits, targets, 0.0)
        return token_sums(total, output.logits.argmax(-1), targets)

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        return token_metrics(*sums)

    def _logits(self, model: Model, batch: MicroBatch) -> tuple[ModelOutput, torch.Tensor]:
        """With the target of each."""
        return model_output(model, batch), next_tokens(batch["labels"])


def text_corpus(
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    reserved_tokens: int = 0,
) -> Corpus:
    model, data, positions = settings.model, settings.data, usable_positions(config)
    if settings.origins.get("block_size") == SAMPLE_ORIGIN and positions and data.block_size:
        data = replace(data, block_size=min(data.block_size, positions))
    corpus = load_corpus(
        data,
        tokenizer,
        max_positions=positions,
        vocab_size=config.vocab_size,
        need_train=settings.trainer.do_train,
        need_validation=settings.trainer.do_eval,
        cache_dir=model.cache_dir,
        token=model.token,
        reserved_tokens=reserved_tokens,
        pretrained=not model.from_scratch,
    )
    if corpus.train:
        show_example(corpus.first_example)
    return corpus
