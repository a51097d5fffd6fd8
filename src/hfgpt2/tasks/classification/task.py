"""A classifier's defaults, checks, data and loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus, checked_block_size
from hfgpt2.data.inspection import show_example
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.store.prepared import Preparation, Sidecars
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.models.configs import stored_config, usable_positions
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.heads import Head, labels_of, set_labels
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.task import TaskSettings, refusal
from hfgpt2.settings.trainer import TrainerSettings
from hfgpt2.tasks.base import Card, Count, Inputs, Model, Task
from hfgpt2.tasks.classification.corpus import labelled_corpus, read_labelled
from hfgpt2.tasks.classification.examples import fit_for_rows, require_same_form, trained_length
from hfgpt2.tasks.classification.labels import label_metrics
from hfgpt2.tasks.losses import model_output, summed_loss


@dataclass(frozen=True)
class Classification(Task):
    labels: list[str]
    label_smoothing: float = 0.0

    head = Head.CLASSIFIER
    card = Card(
        *("Text classifier", "text-classification", "classify"),
        'classify("A text to classify.", truncation=True)',
        "Accuracy",
    )
    own_flags = ("test_file", "label_column", "text_pair_column")
    best_model_metrics = ("loss", "accuracy", "f1")
    groups_by_length = learns_rows = True

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {"sample_tokens": 0}
        # A stream is refused for its own sake, and not for having no epochs.
        if values.get("streaming") or not values.get("do_train", not values.get("do_eval")):
            return defaults
        defaults |= {"train_sampling_strategy": "group_by_length", "save_strategy": "epoch"}
        defaults["save_total_limit"] = 2
        evaluates = values.get("do_eval", "validation_file" in values or not values.get("do_train"))
        strategy = values.get(
            "eval_strategy", "steps" if "eval_steps" in values else "epoch" if evaluates else "no"
        )
        if strategy != "no":
            defaults |= {"eval_strategy": strategy, "metric_for_best_model": "accuracy"}
            # Keeping the best takes a checkpoint.
            defaults["load_best_model_at_end"] = values.get("save_strategy") != "no"
        return defaults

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
                "--task classification needs labelled rows. Give --train_file a TSV, CSV or JSONL "
                "file with the columns label and text."
            )
        if data.streaming:
            raise refusal(task, "streaming", "reads all rows first, to find the labels")
        if data.data_weights:
            raise refusal(task, "data_weights", "finds its labels in all the rows together")
        if data.packing == "isolated":
            raise refusal(task, "packing isolated", "does not pack")
        if task.test_file and not trainer.do_train:
            raise UserError(
                "--test_file is scored after training. Here, give it as --validation_file."
            )

    @classmethod
    def load_data(
        cls, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> Corpus:
        """The labels and the form of the rows go into the config and the tokenizer."""
        model, trainer = settings.model, settings.trainer
        known = [] if model.from_scratch else labels_of(stored_config(model))
        if not (known or trainer.do_train):
            raise UserError(
                f"--model_name_or_path {model.base_model}: this is no classifier yet, so there "
                "is nothing to evaluate. Add --do_train, or name a trained one."
            )
        asked = settings.data.block_size or trained_length(tokenizer, config)
        block_size = checked_block_size(asked, usable_positions(config))
        data = read_labelled(
            *(settings.data, settings.task, known),
            need_train=trainer.do_train,
            need_validation=trainer.do_eval,
            cache_dir=model.cache_dir,
            token=model.token,
        )
        if not trainer.do_train:
            require_same_form(config, data.has_pairs, "--validation_file")
        set_labels(config, data.labels)
        fit_for_rows(tokenizer, config, has_pairs=data.has_pairs, block_size=block_size)
        grouped = trainer.train_sampling_strategy not in ("random", "sequential")
        corpus = labelled_corpus(data, tokenizer, config, block_size, grouped=grouped)
        if corpus.train:
            show_example(corpus.first_example, data.parts["train"][0].label)
        return corpus

    @classmethod
    def prepare(cls, task: TaskSettings, job: Preparation) -> Sidecars:
        raise UserError(
            "--task classification: labelled rows need no preparing. Give them to hfgpt2 train."
        )

    @classmethod
    def for_run(cls, settings: Settings, inputs: Inputs, kernels: KernelChoice) -> Self:
        return cls(labels_of(inputs.config), settings.trainer.label_smoothing_factor)

    def loss(self, model: Model, batch: MicroBatch, global_targets: Count) -> torch.Tensor:
        logits = model_output(model, batch).logits
        return summed_loss(logits, batch["labels"], self.label_smoothing) / global_targets

    def tokens(self, batch: MicroBatch) -> int:
        return int(batch["attention_mask"][batch["labels"] != IGNORED].sum())

    def score(self, model: Model, batch: MicroBatch) -> torch.Tensor:
        """The summed loss, and then the confusion matrix row by row."""
        logits, targets, size = model_output(model, batch).logits, batch["labels"], len(self.labels)
        cells = (targets * size + logits.argmax(-1))[targets != IGNORED]
        total = summed_loss(logits, targets, 0.0).double()
        return torch.cat([total[None], cells.bincount(minlength=size**2).double()])

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        return label_metrics(sums[0], sums[1:], self.labels)
