"""Masked-language-model batches, made from the same blocks that a causal model trains on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hfgpt2.data.corpus import Corpus
from hfgpt2.data.order.blocks import Block, Blocks, MicroBatch
from hfgpt2.data.order.steps import BatchPlan, IndexedData, Step, TrainData, split
from hfgpt2.data.store.encoder import warn_of_unknown_tokens
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED

FRAME_TOKENS = 2  # [CLS] and [SEP]
# BERT's shares: the chosen tokens that are neither hidden nor replaced stay as they are.
_HIDDEN, _REPLACED = 0.8, 0.1
_SAMPLED_BLOCKS = 64


class Masker:
    def __init__(self, tokenizer: Any, probability: float) -> None:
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

    def __init__(self, plain: TrainData, masker: Masker) -> None:
        self._plain, self._masker = plain, masker

    def steps_per_epoch(self, plan: BatchPlan) -> int | None:
        return self._plain.steps_per_epoch(plan)

    def steps(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Step]:
        shares = split(range(plan.global_batch), plan)
        for number, step in enumerate(self._plain.steps(plan, start_step, position), start_step):
            batches = []
            for plain, places in zip(step.batches, shares, strict=True):
                runs = [run for row in plain["labels"].numpy() if len(run := row[row != IGNORED])]
                keys = [(1, plan.seed, number, place) for place in places[: len(runs)]]
                batches.append(self._masker.batch(runs, keys))
            targets = sum(int((batch["labels"] != IGNORED).sum()) for batch in batches)
            yield Step(batches, targets, step.position)


class MaskedBlocks(Blocks):
    """Each block has one mask for good, so that evaluations and runs can be compared."""

    def __init__(self, plain: Blocks, masker: Masker) -> None:
        self._plain, self._masker, self.count = plain, masker, len(plain)

    def _read(self, index: int) -> Block:
        return self._plain[index]

    def batch(self, indices: Sequence[int]) -> MicroBatch:
        return self._masker.batch([self[at][0] for at in indices], [(0, at) for at in indices])


def masked_corpus(corpus: Corpus, masker: Masker, tokenizer: Any) -> Corpus:
    train, validation = corpus.train, corpus.validation
    if blocks := train.blocks if isinstance(train, IndexedData) else validation:
        spread = range(0, len(blocks), max(1, len(blocks) // _SAMPLED_BLOCKS))
        warn_of_unknown_tokens("The data", [blocks[at][0] for at in spread], tokenizer)
    return replace(
        corpus,
        train=MaskedData(train, masker) if train else None,
        validation=MaskedBlocks(validation, masker) if validation else None,
    )
