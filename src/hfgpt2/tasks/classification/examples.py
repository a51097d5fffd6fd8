"""Tokenized rows to classify, and their batches. How they are framed and cut is saved with the
tokenizer and the config, so that stock Transformers gives a classifier the inputs it trained on."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.inspection import require_text_kept
from hfgpt2.data.order import blocks
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.order.steps import BatchPlan, Draw, IndexedData, permutation, split
from hfgpt2.data.read.long_texts import clipped
from hfgpt2.data.store.encoder import Encoder, warn_of_unknown_tokens
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.models.configs import usable_positions
from hfgpt2.tasks.classification.records import Record
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = 1 << 19
_SAMPLED_ROWS, _SAMPLED_LENGTH = 64, 512
_MOST_BATCHES_SORTED_TOGETHER = 50


class LabelledRow(NamedTuple):
    ids: np.ndarray
    segments: np.ndarray
    label: int


class LabelledRows(blocks.Examples[LabelledRow]):
    def __init__(
        self, rows: list[LabelledRow], pad_id: int, has_segments: bool, cut: int = 0
    ) -> None:
        self._rows, self._pad_id, self._has_segments = rows, pad_id, has_segments
        self.count, self.cut = len(rows), cut
        self.lengths = np.array([len(ids) for ids, *_ in rows])

    def _read(self, index: int) -> LabelledRow:
        return self._rows[index]

    def longest_first(self) -> list[int]:
        """The order that needs least padding, and runs out of memory at once if at all."""
        return np.argsort(-self.lengths, kind="stable").tolist()

    def in_order(self, indices: Sequence[int]) -> "LabelledRows":
        rows = [self._rows[index] for index in indices]
        return LabelledRows(rows, self._pad_id, self._has_segments, self.cut)

    def collate(self, examples: Sequence[LabelledRow]) -> MicroBatch:
        """Padded on the right."""
        rows = examples or [LabelledRow(*self._rows[0][:2], IGNORED)]
        ids = np.full((len(rows), max(len(own) for own, *_ in rows)), self._pad_id, np.int64)
        segments, mask = np.zeros_like(ids), np.zeros_like(ids)
        for at, (own, own_segments, _) in enumerate(rows):
            ids[at, : len(own)], segments[at, : len(own)] = own, own_segments
            mask[at, : len(own)] = 1
        labels = np.hstack([label for *_, label in rows]).astype(np.int64)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        if self._has_segments:
            batch["token_type_ids"] = segments
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def count_targets(self, batch: MicroBatch) -> int:
        return int((batch["labels"] != IGNORED).sum())


def encode_records(
    name: str,
    records: Sequence[Record],
    labels: Sequence[int] | None,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    block_size: int,
) -> LabelledRows:
    """As the tokenizer itself frames and cuts them, so that a stock pipeline sees the same."""
    is_pair = records[0].pair is not None
    least = tokenizer.num_special_tokens_to_add(is_pair) + 1 + is_pair
    if block_size < least:
        raise UserError(f"--block_size {block_size} leaves no room for text. Give {least} or more.")
    rows: list[LabelledRow] = []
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
            rows.append(LabelledRow(own, np.array(segments or [0], np.int8), label))
    tokenizer("")  # turns truncation off again, or it would be saved with the tokenizer
    # GPT-2 takes segment ids too, and would add the embeddings of tokens 0 and 1 for them.
    has_segments = getattr(config, "type_vocab_size", 0) > 1
    examples = LabelledRows(rows, config.pad_token_id, has_segments, cut)
    logger.log(
        logging.WARNING if cut else logging.INFO,
        "%s: %s, %s tokens; %s cut to --block_size %s.",
        *(name, counted(len(rows), "row"), f"{examples.lengths.sum():,}", f"{cut:,}", block_size),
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


class LabelledData(IndexedData[LabelledRow]):
    """Grouped, an epoch's shuffle is cut into windows of several global batches. Each window is
    sorted by length and cut into batches, which are shuffled again."""

    def __init__(self, examples: LabelledRows, *, grouped: bool) -> None:
        super().__init__(examples)
        self._examples, self._grouped = examples, grouped

    def draws(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Draw[LabelledRow]]:
        per_epoch = self.steps_per_epoch(plan)
        # Sorting all of a small set would give every epoch the same batches.
        width = min(max(per_epoch // 4, 1), _MOST_BATCHES_SORTED_TOGETHER) if self._grouped else 1
        window_at = lru_cache(maxsize=1)(self._window)
        for step in count(start_step):
            epoch, turn = divmod(step, per_epoch)
            first = turn - turn % width
            batches = window_at(plan, epoch, first, min(first + width, per_epoch))
            shares = split(batches[turn - first], plan)
            yield Draw([[self._examples[at] for at in share] for share in shares])

    def _window(self, plan: BatchPlan, epoch: int, first: int, stop: int) -> list[list[int]]:
        size, total = plan.global_batch, len(self._examples)
        rows = list(map(permutation(total, plan, epoch), range(total)[first * size : stop * size]))
        if self._grouped:
            rows.sort(key=lambda row: -self._examples.lengths[row])
        order = map(permutation(stop - first, plan, epoch, first), range(stop - first))
        return [rows[at * size : (at + 1) * size] for at in order]


def fit_for_rows(
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    *,
    has_pairs: bool,
    block_size: int,
) -> None:
    """GPT-2 has no token to pad with or to part two texts: its end-of-text token does both."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = _end_token(tokenizer)
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    if has_pairs and not tokenizer.num_special_tokens_to_add(pair=True):
        end = _end_token(tokenizer)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single=["$A"],
            pair=["$A", "end", "$B"],
            special_tokens=[{"id": "end", "ids": [tokenizer.eos_token_id], "tokens": [end]}],
        )
    tokenizer.model_max_length = block_size
    config.text_pairs = has_pairs


def require_same_form(config: PreTrainedConfig, has_pairs: bool, flag: str) -> None:
    """A model that reads pairs would classify half of one without complaint."""
    if getattr(config, "text_pairs", has_pairs) == has_pairs:
        return
    if has_pairs:
        raise UserError(
            f"{flag}: it holds pairs of texts, and the model was trained on single texts. Remove "
            "the second text's column."
        )
    raise UserError(
        f"{flag}: the model was trained on pairs of texts, and here is no column text_b. Name the "
        "second text's column with --text_pair_column."
    )


def trained_length(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> int | None:
    """Where the classifier's training cut its texts, if it is known."""
    length = tokenizer.model_max_length
    is_ours = hasattr(config, "text_pairs") and length <= (usable_positions(config) or length)
    return length if is_ours else None


def _end_token(tokenizer: PreTrainedTokenizerBase) -> str:
    if tokenizer.eos_token is None:
        raise UserError(
            "--tokenizer_name: the tokenizer has no end-of-text token to pad or part texts with. "
            "Set eos_token in its tokenizer_config.json."
        )
    return tokenizer.eos_token
