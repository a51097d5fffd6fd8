"""Tokenized rows to classify, and their batches."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np
import torch

from hfgpt2.data.inspection import require_text_kept
from hfgpt2.data.order.blocks import Block, Blocks, MicroBatch
from hfgpt2.data.order.steps import BatchPlan, IndexedData, Step, permutation, split
from hfgpt2.data.read.long_texts import clipped
from hfgpt2.data.read.records import Record
from hfgpt2.data.store.encoder import Encoder, warn_of_unknown_tokens
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = 1 << 19
_SAMPLED_ROWS, _SAMPLED_LENGTH = 64, 512
_MOST_BATCHES_SORTED_TOGETHER = 50


class Examples(Blocks):
    """A block is a row's ids, its segment ids, and its label."""

    def __init__(self, rows: list[Block], pad_id: int, has_segments: bool, cut: int = 0) -> None:
        self._rows, self._pad_id, self._has_segments = rows, pad_id, has_segments
        self.count, self.cut = len(rows), cut
        self.lengths = np.array([len(ids) for ids, *_ in rows])

    def _read(self, index: int) -> Block:
        return self._rows[index]

    def longest_first(self) -> list[int]:
        """The order that needs least padding, and runs out of memory at once if at all."""
        return np.argsort(-self.lengths, kind="stable").tolist()

    def in_order(self, indices: Sequence[int]) -> "Examples":
        rows = [self._rows[index] for index in indices]
        return Examples(rows, self._pad_id, self._has_segments, self.cut)

    def batch(self, indices: Sequence[int]) -> MicroBatch:
        """Padded on the right. No rows give a filler, so that every rank takes part."""
        rows = [self._rows[at] for at in indices] or [[*self._rows[0][:2], np.array([IGNORED])]]
        ids = np.full((len(rows), max(len(row[0]) for row in rows)), self._pad_id, np.int64)
        segments, mask = np.zeros_like(ids), np.zeros_like(ids)
        for at, (own, own_segments, _) in enumerate(rows):
            ids[at, : len(own)], segments[at, : len(own)] = own, own_segments
            mask[at, : len(own)] = 1
        labels = np.concatenate([row[2] for row in rows]).astype(np.int64)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        if self._has_segments:
            batch["token_type_ids"] = segments
        return {name: torch.from_numpy(values) for name, values in batch.items()}


def encode_records(
    name: str,
    records: Sequence[Record],
    labels: Sequence[int] | None,
    tokenizer: Any,
    config: Any,
    block_size: int,
) -> Examples:
    """As the tokenizer itself frames and cuts them, so that a stock pipeline sees the same."""
    is_pair = records[0].pair is not None
    least = tokenizer.num_special_tokens_to_add(is_pair) + 1 + is_pair
    if block_size < least:
        raise UserError(f"--block_size {block_size} leaves no room for text. Give {least} or more.")
    rows: list[Block] = []
    cut = 0
    encoder = Encoder(tokenizer)
    spread = records[:: -(-len(records) // _SAMPLED_ROWS)]
    sample = [
        f"{row.text[:_SAMPLED_LENGTH]} {(row.pair or '')[:_SAMPLED_LENGTH]}" for row in spread
    ]
    require_text_kept(name, sample, encoder, may_refuse=labels is not None)
    keeps_end = tokenizer.truncation_side == "left"
    clip = partial(clipped, tokens=block_size, encode=encoder.reference, end=keeps_end)
    for some in _in_groups(records, clip):
        texts = [[record.text for record in some]]
        if is_pair:
            texts.append([record.pair or "" for record in some])
        # With room for one more token, exactly the rows that are too long fill it.
        longer = tokenizer(*texts, truncation=True, max_length=block_size + 1)["input_ids"]
        cut += sum(len(ids) > block_size for ids in longer)
        encoded = tokenizer(
            *texts, truncation=True, max_length=block_size, return_token_type_ids=True
        )
        for ids, segments in zip(encoded["input_ids"], encoded["token_type_ids"], strict=True):
            label = IGNORED if labels is None else labels[len(rows)]
            # GPT-2 makes no token of an empty text, and a model needs one.
            own = np.array(ids or [config.pad_token_id], np.int32)
            rows.append([own, np.array(segments or [0], np.int8), np.array([label])])
    tokenizer("")  # turns truncation off again, or it would be saved with the tokenizer
    # GPT-2 takes segment ids too, and would add the embeddings of tokens 0 and 1 for them.
    has_segments = getattr(config, "type_vocab_size", 0) > 1
    examples = Examples(rows, config.pad_token_id, has_segments, cut)
    logger.log(
        logging.WARNING if cut else logging.INFO,
        "%s: %s rows, %s tokens; %s cut to --block_size %s.",
        *(name, f"{len(rows):,}", f"{examples.lengths.sum():,}", f"{cut:,}", block_size),
    )
    warn_of_unknown_tokens(name, [ids for ids, *_ in rows[:_ROWS_AT_ONCE]], tokenizer)
    return examples


def _in_groups(records: Sequence[Record], clip: Callable[[str], str]) -> Iterator[list[Record]]:
    """Small enough to tokenize at once, and without the text that would be cut off anyway."""
    group, size = [], 0
    for record in records:
        text, pair = clip(record.text), record.pair and clip(record.pair)
        group.append(record._replace(text=text, pair=pair))
        size += len(text) + len(pair or "")
        if len(group) == _ROWS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


class ExampleData(IndexedData):
    """Grouped, an epoch's shuffle is cut into windows of several global batches. Each window is
    sorted by length and cut into batches, which are shuffled again."""

    def __init__(self, examples: Examples, *, grouped: bool) -> None:
        super().__init__(examples)
        self._examples, self._grouped = examples, grouped

    def steps(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Step]:
        per_epoch = self.steps_per_epoch(plan)
        # Sorting all of a small set would give every epoch the same batches.
        width = min(max(per_epoch // 4, 1), _MOST_BATCHES_SORTED_TOGETHER) if self._grouped else 1
        window_at = lru_cache(maxsize=1)(self._window)
        for step in count(start_step):
            epoch, turn = divmod(step, per_epoch)
            first = turn - turn % width
            batches = window_at(plan, epoch, first, min(first + width, per_epoch))
            shares = split(batches[turn - first], plan)
            yield Step([self._examples.batch(share) for share in shares], sum(map(len, shares)))

    def _window(self, plan: BatchPlan, epoch: int, first: int, stop: int) -> list[list[int]]:
        size, total = plan.global_batch, len(self._examples)
        rows = list(map(permutation(total, plan, epoch), range(total)[first * size : stop * size]))
        if self._grouped:
            rows.sort(key=lambda row: -self._examples.lengths[row])
        order = map(permutation(stop - first, plan, epoch, first), range(stop - first))
        return [rows[at * size : (at + 1) * size] for at in order]
