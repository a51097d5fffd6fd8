"""`--task mlm`: BERT's masked tokens, in the same blocks that a causal model trains on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus
from hfgpt2.data.order.blocks import Block, Blocks, Examples, MicroBatch
from hfgpt2.data.order.mixture import Mixture
from hfgpt2.data.order.steps import BatchPlan, DrawnData, IndexedData, Step, TrainData, split
from hfgpt2.data.store.encoder import warn_of_unknown_tokens
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.heads import Head
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.task import TaskSettings, refusal
from hfgpt2.settings.trainer import TrainerSettings
from hfgpt2.tasks.base import Card, Count, Inputs, Model, Task
from hfgpt2.tasks.causal import text_corpus
from hfgpt2.tasks.losses import output_at, summed_loss, token_metrics, token_sums

BERT = "google-bert/bert-base-uncased"
FRAME_TOKENS = 2  # [CLS] and [SEP]
# BERT's shares: the chosen tokens that are neither hidden nor replaced stay as they are.
_HIDDEN, _REPLACED = 0.8, 0.1
_SAMPLED_BLOCKS = 64


@dataclass(frozen=True)
class MaskedLM(Task):
    label_smoothing: float = 0.0

    head = Head.MASKED
    card = Card(
        *("Masked language model", "fill-mask", "fill"),
        'fill(f"Once upon a {fill.tokenizer.mask_token}.")',
        "Masked-token accuracy",
        ("mlm_probability",),
    )
    own_flags = identity_flags = ("mlm_probability",)

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        is_named = values.keys() & {"model_name_or_path", "model_type", "config_name"}
        return {"sample_tokens": 0} | ({} if is_named else {"model_name_or_path": BERT})

    @classmethod
    def check(
        cls,
        task: TaskSettings,
        data: DataSettings,
        trainer: TrainerSettings,
        origins: Mapping[str, str],
    ) -> None:
        if data.packing == "isolated":
            raise refusal(task, "packing isolated", "does not pack")
        if data.train_tokenizer:
            raise refusal(task, "train_tokenizer", "needs a BERT vocabulary")
        if data.block_size and data.block_size < 5:
            raise UserError(f"--block_size {data.block_size}: --task mlm needs 5 or more.")

    @classmethod
    def load_data(
        cls, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> Corpus:
        masker = Masker(tokenizer, settings.task.mlm_probability)
        plain = text_corpus(settings, tokenizer, config, FRAME_TOKENS)
        return masked_corpus(plain, masker, tokenizer)

    @classmethod
    def mix(cls, sources: Sequence[TrainData], shares: Sequence[float]) -> TrainData:
        masked = cast(Sequence[MaskedData], sources)
        return MaskedData(Mixture([each.plain for each in masked], shares), masked[0].masker)

    @classmethod
    def for_run(cls, settings: Settings, inputs: Inputs, kernels: KernelChoice) -> Self:
        return cls(settings.trainer.label_smoothing_factor)

    def loss(self, model: Model, batch: MicroBatch, global_targets: Count) -> torch.Tensor:
        logits, targets = _masked_logits(model, batch)
        return summed_loss(logits, targets, self.label_smoothing) / global_targets

    def tokens(self, batch: MicroBatch) -> int:
        return int(batch["attention_mask"][(batch["labels"] != IGNORED).any(1)].sum())

    def score(self, model: Model, batch: MicroBatch) -> torch.Tensor:
        logits, targets = _masked_logits(model, batch)
        return token_sums(summed_loss(logits, targets, 0.0), logits.argmax(-1), targets)

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        return token_metrics(*sums)


def _masked_logits(model: Model, batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
    chosen = batch["labels"] != IGNORED
    chosen[0, 0] = True  # a filler must run the head too, in step with the other ranks
    return output_at(model, batch, chosen).logits[0], batch["labels"][chosen]


class Masker:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, probability: float) -> None:
        names = ("cls", "sep", "pad", "mask")
        ids = [getattr(tokenizer, f"{name}_token_id") for name in names]
        if None in ids:
            raise UserError(
                f"--task mlm: the tokenizer has no {names[ids.index(None)]} token. Give "
                "--tokenizer_name a BERT tokenizer, such as bert-base-uncased, or a vocab.txt."
            )
        self._cls, self._sep, self._pad, self._mask = self._never_chosen = ids
        self._ordinary = np.setdiff1d(
            list(tokenizer.get_vocab().values()), tokenizer.all_special_ids
        )
        self._probability = probability

    def batch(self, runs: Sequence[np.ndarray], keys: Sequence[Sequence[int]]) -> MicroBatch:
        """A row's mask follows from its key alone. No runs give a filler with no targets."""
        rows = [self._framed(run) for run in runs] or [np.array([self._cls, self._sep])]
        ids = np.full((len(rows), max(map(len, rows))), self._pad, np.int64)
        labels, attended = np.full_like(ids, IGNORED), np.zeros_like(ids)
        for at, row in enumerate(rows):
            ids[at, : len(row)], attended[at, : len(row)] = row, 1
        for at, key in enumerate(keys):
            self._mask_row(ids[at, : len(rows[at])], labels[at], key)
        batch = {"input_ids": ids, "attention_mask": attended, "labels": labels}
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _framed(self, run: np.ndarray) -> np.ndarray:
        """A block may begin or end where a document does, with such tokens of its own."""
        text = np.flatnonzero((run != self._cls) & (run != self._sep))
        inside = run[text[0] : text[-1] + 1].tolist() if len(text) else []
        return np.array([self._cls, *inside, self._sep], np.int64)

    def _mask_row(self, ids: np.ndarray, labels: np.ndarray, key: Sequence[int]) -> None:
        places = np.flatnonzero(~np.isin(ids, self._never_chosen))
        # Raw bits, because NumPy may change what its distributions make of them.
        bits = np.random.PCG64(list(key)).random_raw(3 * len(places)).reshape(3, -1)
        count = max(1, round(self._probability * len(places)))
        chosen = np.argsort(bits[0], kind="stable")[:count]
        places, fate = places[chosen], bits[1, chosen] / 2**64
        others = self._ordinary[(bits[2, chosen] % len(self._ordinary)).astype(np.int64)]
        labels[places] = ids[places]
        ids[places] = np.select(
            [fate < _HIDDEN, fate < _HIDDEN + _REPLACED], [self._mask, others], ids[places]
        )


class MaskedData(TrainData):
    """New masks at every step, from the seed, the step and a block's place in the global batch."""

    def __init__(self, plain: DrawnData[Block], masker: Masker) -> None:
        self.plain, self.masker = plain, masker

    def steps_per_epoch(self, plan: BatchPlan) -> int | None:
        return self.plain.steps_per_epoch(plan)

    def steps(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Step]:
        places = split(range(plan.global_batch), plan)
        for number, draw in enumerate(self.plain.draws(plan, start_step, position), start_step):
            batches = []
            for blocks, own in zip(draw.shares, places, strict=True):
                keys = [(1, plan.seed, number, place) for place in own[: len(blocks)]]
                batches.append(self.masker.batch([run for (run,) in blocks], keys))
            targets = sum(int((batch["labels"] != IGNORED).sum()) for batch in batches)
            yield Step(batches, targets, draw.position)


class MaskedBlocks(Blocks):
    """Each block has one mask for good, so that evaluations and runs can be compared."""

    def __init__(self, plain: Examples[Block], masker: Masker) -> None:
        self._plain, self._masker, self.count = plain, masker, len(plain)

    def _read(self, index: int) -> Block:
        return self._plain[index]

    def batch(self, indices: Sequence[int]) -> MicroBatch:
        return self._masker.batch([self[at][0] for at in indices], [(0, at) for at in indices])


def masked_corpus(corpus: Corpus, masker: Masker, tokenizer: PreTrainedTokenizerBase) -> Corpus:
    train, validation = corpus.train, corpus.validation
    if blocks := train.blocks if isinstance(train, IndexedData) else validation:
        spread = range(0, len(blocks), max(1, len(blocks) // _SAMPLED_BLOCKS))
        warn_of_unknown_tokens("The data", [blocks[at][0] for at in spread], tokenizer)
    return replace(
        corpus,
        train=MaskedData(train, masker) if isinstance(train, DrawnData) else None,
        validation=MaskedBlocks(validation, masker) if validation else None,
    )
