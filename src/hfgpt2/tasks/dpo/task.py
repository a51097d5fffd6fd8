"""Direct preference optimization (Rafailov et al., 2023), with no second model in memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.pairs import PairReader, has_pairs
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.store.prepared import Preparation, Sidecars
from hfgpt2.errors import UserError
from hfgpt2.kernels.log_probs import head_log_probs
from hfgpt2.kernels.loss import next_tokens
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.heads import Head
from hfgpt2.models.sources import is_replaced_by_run
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.task import TaskSettings, refusal
from hfgpt2.settings.trainer import TrainerSettings
from hfgpt2.tasks.base import Card, Count, Inputs, Model, Preliminaries, Recognition, Task
from hfgpt2.tasks.dpo.pairs import ANSWER_BORDERS, REFERENCE, SCORED, PairLoader, PairRows
from hfgpt2.tasks.dpo.reference import fill_references
from hfgpt2.tasks.losses import (
    balancing_loss,
    finite_loss,
    head_result,
    model_output,
    trunk_inputs,
    unwrapped,
)
from hfgpt2.tasks.sft.batches import AnswerData, count_tokens
from hfgpt2.tasks.sft.corpus import answer_corpus
from hfgpt2.tasks.sft.task import SupervisedTuning, refuse_flags_for_text


@dataclass(frozen=True)
class PreferenceTuning(Task):
    beta: float
    kernels: KernelChoice

    head = Head.CAUSAL
    card = SupervisedTuning.card._replace(
        title="Preference-tuned language model", accuracy="Pairs ranked rightly", flags=("beta",)
    )
    own_flags = ("prompt_column", "chat_template", "beta")
    identity_flags = ("beta",)
    best_model_metrics = ("loss", "accuracy")
    learns_rows = True
    sequences_in_a_row = 2
    has_dropout = False

    @classmethod
    def defaults(cls, values: Mapping[str, object]) -> dict[str, object]:
        return SupervisedTuning.defaults(values)

    @classmethod
    def check(
        cls,
        task: TaskSettings,
        data: DataSettings,
        trainer: TrainerSettings,
        origins: Mapping[str, str],
    ) -> None:
        if data.is_sample:
            raise UserError(
                "--task dpo needs pairs of answers. Give --train_file a JSONL, CSV or Parquet file "
                "with the columns prompt, chosen and rejected."
            )
        if not trainer.do_train:
            raise UserError(
                "--task dpo measures a model against the one that it started from, so --do_eval "
                "alone would find no difference. Add --do_train."
            )
        refuse_flags_for_text(task, data, origins)
        for flag, is_set, reason in (
            ("streaming", data.streaming, "scores its pairs before it trains"),
            ("data_weights", data.data_weights, "learns from one set of pairs"),
            ("label_smoothing_factor", trainer.label_smoothing_factor, "has no labels to smooth"),
            ("neftune_noise_alpha", trainer.get("neftune_noise_alpha"), "trains without noise"),
        ):
            if is_set:
                raise refusal(task, flag, reason)

    @classmethod
    def recognizes(cls, source: DataFile, data: DataSettings) -> Recognition | None:
        row = PairReader(data.encoding).first_row(source)
        if not row or not has_pairs(list(row.cells)):
            return None
        return Recognition.unless_text(
            row.cells,
            "its rows hold a chosen and a rejected answer",
            "Add --task dpo to learn from 'chosen' and 'rejected'",
        )

    @classmethod
    def fit_tokenizer(cls, task: TaskSettings, tokenizer: PreTrainedTokenizerBase) -> None:
        SupervisedTuning.fit_tokenizer(task, tokenizer)

    @classmethod
    def prepare(cls, task: TaskSettings, job: Preparation) -> Sidecars:
        raise UserError(
            "--task dpo has no prepared files. Give the pairs to `hfgpt2 train`, which caches them."
        )

    @classmethod
    def card_for(cls, data: Mapping[str, object]) -> Card:
        return cls.card._replace(call=SupervisedTuning.card_for(data).call)

    @classmethod
    def load_data(
        cls, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> Corpus:
        _check_settings(settings)
        return answer_corpus(settings, tokenizer, config, PairLoader, PairRows)

    @classmethod
    def for_run(cls, settings: Settings, inputs: Inputs, kernels: KernelChoice) -> Self:
        return cls(settings.task.beta, kernels)

    def made_ready(self, settings: Settings, inputs: Inputs, given: Preliminaries) -> Self:
        train, validation = inputs.corpus.train, inputs.corpus.validation
        assert isinstance(train, AnswerData) and isinstance(train.blocks, PairRows)
        assert isinstance(validation, PairRows | None)

        def score(model: Model, batch: MicroBatch) -> Tensor:
            return self._log_probs(model, batch)[0]

        fill_references(train.blocks, validation, score, settings, given)
        return self

    def loss(self, model: Model, batch: MicroBatch, global_targets: Count) -> Tensor:
        log_probs, balancing = self._log_probs(model, batch)
        chosen, rejected = self._rewards(log_probs, batch)
        return (balancing - F.logsigmoid(chosen - rejected)).sum() / global_targets

    def tokens(self, batch: MicroBatch) -> int:
        return count_tokens(batch)

    def score(self, model: Model, batch: MicroBatch) -> Tensor:
        chosen, rejected = self._rewards(self._log_probs(model, batch)[0], batch)
        margin = chosen - rejected
        right = (margin.sign() + 1) / 2  # a tie, as at the start, is as good as a guess
        figures = (-F.logsigmoid(margin), right, chosen, rejected, torch.ones_like(margin))
        return torch.stack(figures).double().sum(1)

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        loss, right, chosen, rejected = (each / sums[-1] for each in sums[:-1])
        return {
            "eval_loss": finite_loss(loss),
            "eval_accuracy": right,
            "eval_chosen_reward": chosen,
            "eval_rejected_reward": rejected,
        }

    def _rewards(self, log_probs: Tensor, batch: MicroBatch) -> tuple[Tensor, ...]:
        return (self.beta * (log_probs - batch[REFERENCE].view(torch.float32))).unbind(1)

    def _log_probs(self, model: Model, batch: MicroBatch) -> tuple[Tensor, Tensor | float]:
        """Of each pair's two answers, and what a mixture of experts adds to its loss."""
        scored = batch[SCORED]
        balancing: Tensor | float = 0.0
        targets = next_tokens(batch["labels"]).flatten()[scored].clamp(min=0)  # a filler has none

        def at_targets(hidden: Tensor) -> Tensor:
            return hidden.flatten(0, 1).index_select(0, scored)

        def chunked(hidden: Tensor, weight: Tensor) -> Tensor:
            return head_log_probs(at_targets(hidden), weight, targets, self.kernels.matmul)

        if self.kernels.fused_loss:
            each = head_result(model, batch, chunked)
        else:
            head = unwrapped(model).get_output_embeddings()
            with head.register_forward_pre_hook(lambda _, given: (at_targets(given[0])[None],)):
                output = model_output(model, trunk_inputs(batch))
            each = -F.cross_entropy(output.logits[0].float(), targets, reduction="none")
            balancing = balancing_loss(model, output)
        # Unlike adding by index, this has no atomic sums on a card, so a run repeats exactly.
        running = F.pad(each.double().cumsum(0), (1, 0))
        return running[batch[ANSWER_BORDERS]].diff().view(-1, 2).float(), balancing


def _check_settings(settings: Settings) -> None:
    task, kernels = settings.task, settings.kernels
    if settings.model.from_scratch:
        raise UserError(
            "--task dpo refines a trained model, and this one would start from random weights. "
            "Name one with --model_name_or_path."
        )
    if is_replaced_by_run(settings.model, settings.output_dir):
        raise UserError(
            f"--output_dir {settings.output_dir}: the run would replace its starting model, which "
            "--task dpo measures against. Choose another folder."
        )
    for flag, is_set, reason in (
        ("lora_dropout", settings.lora.lora_dropout, "trains without dropout"),
        ("torch_compile", kernels.torch_compile, "has batches of many shapes"),
        ("cuda_graphs", kernels.cuda_graphs, "has batches of many shapes"),
    ):
        if is_set:
            raise refusal(task, flag, reason)
