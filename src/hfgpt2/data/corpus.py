"""The data of one run, ready to train and evaluate on."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hfgpt2.data.chat_templates import ChatTemplate
from hfgpt2.data.inspection import inspect_sources, reads_sole_column
from hfgpt2.data.order.blocks import Blocks, Concatenated, Examples, RowBlocks
from hfgpt2.data.order.packing import pack_cached, pack_in_memory
from hfgpt2.data.order.steps import IndexedData, TrainData
from hfgpt2.data.order.stream import Stream
from hfgpt2.data.overlap import warn_of_shared_tokens
from hfgpt2.data.read.sources import TOKEN_KINDS, DataFile
from hfgpt2.data.splits import (
    TokenSplit,
    describe_source,
    find_all_sources,
    hold_out,
    load_split,
    summary,
)
from hfgpt2.data.store.cache import DataCache, digest
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.tokenizing import text_fingerprint
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

DEFAULT_BLOCK_SIZE = 1024


@dataclass(frozen=True)
class RowSizes:
    """What a plan can know of rows that differ in length."""

    # In the largest micro-batch of so many rows, the tokens with their padding.
    most_tokens: Callable[[int], int]
    most_targets: Callable[[int], int]
    # Of one row.
    mean_tokens: float
    mean_targets: float


@dataclass(frozen=True)
class MixedSource:
    name: str
    share: float
    examples: int | None  # None for a stream of rows
    is_estimate: bool  # from the sizes of a stream's files


@dataclass(frozen=True)
class Corpus:
    train: TrainData | None
    validation: Examples | None
    block_size: int
    fingerprint: str  # of the training blocks
    description: dict[str, Any]  # safe to publish
    test: Examples | None = None
    first_example: str = ""  # decoded from its tokens
    # Whether a stored run's fingerprint, although it is another, stands for the same blocks.
    is_same_data: Callable[[str], bool] = lambda _: False
    isolated: bool = False  # whether a batch's line holds sequences that must not see each other
    chat_template: ChatTemplate | None = None  # if the examples were written with one
    start_id: int | None = None  # the token that every block of text is made to begin with
    row_sizes: RowSizes | None = None
    mixture: tuple[MixedSource, ...] = ()  # what it trains on, under --data_weights


def load_corpus(
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_positions: int | None,
    vocab_size: int,
    seed: int = 0,
    need_train: bool,
    need_validation: bool,
    cache_dir: str | None,
    token: str | None,
    reserved_tokens: int = 0,
    pretrained: bool = False,
    files: tuple[list[DataFile], list[DataFile]] | None = None,
) -> Corpus:
    """Every rank calls this; one tokenizes while the others wait. The seed does not choose the
    held-out part, so that runs with different seeds can be compared. Blocks leave room for
    `reserved_tokens` more. `files` saves finding them again."""
    block_size = checked_block_size(settings.block_size, max_positions)
    length = block_size - reserved_tokens
    cache = DataCache.at(cache_dir, settings.overwrite_cache)
    train_files, validation_files = files or find_all_sources(settings, cache, cache_dir, token)
    holds_out = need_validation and not validation_files
    if need_train and not train_files:
        raise UserError("There is no training data. Add --train_file, or give --do_eval alone.")
    if holds_out and settings.validation_split_percentage == 0:
        raise UserError(
            "--validation_split_percentage 0 leaves nothing to evaluate on. Give a "
            "--validation_file, or train with --do_train alone."
        )
    if settings.is_sample:
        logger.info(
            "No data was given, so this run uses the built-in sample, Python's language "
            "reference. For your own, add --train_file FILE or --dataset_name openwebtext."
        )
    streams = settings.streaming and not any(file.kind in TOKEN_KINDS for file in train_files)
    if settings.streaming and not streams:
        logger.info("--streaming does not apply: token files are read in place anyway.")

    encoder = Encoder(tokenizer)
    # A task that reserves tokens frames its blocks itself.
    start_id = encoder.start_id if settings.start_token and not reserved_tokens else None
    load = partial(
        load_split,
        settings=settings,
        encoder=encoder,
        vocab_size=vocab_size,
        cache=cache,
        pretrained=pretrained,
    )
    validation = load(validation_files) if need_validation and validation_files else None
    description: dict[str, Any] = {
        **describe_source(settings, train_files or validation_files),
        "block_size": block_size,
        "packing": settings.packing,
        "streaming": streams,
        "held_out": holds_out,
    }

    def blocks_of(name: str, split: TokenSplit, limit: int | None) -> Blocks:
        blocks = _cut(split, settings, length, encoder.end_id, start_id, cache)
        _report(name, split, blocks, limit, block_size)
        blocks.limit(limit)
        counts = {"documents": split.documents, "tokens": len(split.tokens), "blocks": len(blocks)}
        description.update({f"{name}_{what}": count for what, count in counts.items()})
        return blocks

    train: TrainData | None = None
    content = unflagged_content = first_example = ""
    if streams and (need_train or holds_out):
        cut: Any = partial(Concatenated, block_size=length, start_id=start_id)
        if settings.packing == "isolated":
            cut = partial(
                pack_in_memory, block_size=length, end_id=encoder.end_id, start_id=start_id
            )
        train = stream = Stream(train_files, settings, encoder, cut)
        for text in inspect_sources(train_files, settings, encoder, may_download=True)[:1]:
            first_example = encoder.decode(encoder.reference(text)[:length])
        validation = stream.hold_out() if holds_out else validation
        content = text_fingerprint(train_files, settings, cache, stream.start)
        unflagged = replace(settings, text_column=None)
        unflagged_content = text_fingerprint(train_files, unflagged, cache, stream.start)
        if need_train and validation:
            searched = stream.beginning()
            warn_of_shared_tokens(searched, validation.tokens, encoder.end_id, is_whole=False)
        megabytes = sum(file.size for file in train_files) / 1e6
        logger.info(
            "Train data: a stream of %s, %s MB.",
            counted(len(train_files), "file"),
            f"{megabytes:,.1f}",
        )
    elif need_train or holds_out:
        split = load(train_files)
        if holds_out:
            split, validation = hold_out(split, settings, encoder.end_id)
        if need_train:
            blocks = blocks_of("train", split, settings.max_train_samples)
            train, first_example = IndexedData(blocks), encoder.decode(np.concatenate(blocks[0]))
        if need_train and validation:
            warn_of_shared_tokens(split.tokens, validation.tokens, encoder.end_id)
        content = split.fingerprint
    vocabulary = encoder.vocabulary_fingerprint(encoder.size)

    def fingerprint(content: str) -> str:
        return digest(content, vocabulary, block_size, settings.packing, settings.max_train_samples)

    def is_same_data(stored: str) -> bool:
        """A stream's fingerprint includes --text_column, which a stored run may not have needed."""
        is_unflagged = stored == fingerprint(unflagged_content)
        return is_unflagged and reads_sole_column(train_files, settings, encoder)

    return Corpus(
        train if need_train else None,
        blocks_of("validation", validation, settings.max_eval_samples) if validation else None,
        block_size,
        fingerprint(content),
        description,
        first_example=first_example,
        is_same_data=is_same_data,
        isolated=settings.packing == "isolated",
        start_id=start_id,
    )


def checked_block_size(asked: int | None, max_positions: int | None) -> int:
    if asked and max_positions and asked > max_positions:
        raise UserError(
            f"--block_size {asked}: the model has only {max_positions} positions. Give at most "
            "that, or extend the model with --max_positions."
        )
    return asked or min(DEFAULT_BLOCK_SIZE, max_positions or DEFAULT_BLOCK_SIZE)


def _cut(
    split: TokenSplit,
    settings: DataSettings,
    block_size: int,
    end_id: int | None,
    start_id: int | None,
    cache: DataCache,
) -> Blocks:
    if settings.packing == "isolated":
        return pack_cached(split.tokens, block_size, end_id, split.fingerprint, cache, start_id)
    if split.tokens.row_length:
        return RowBlocks(split.tokens, split.tokens.row_length, block_size, start_id)
    return Concatenated(split.tokens, block_size, start_id)


def _report(
    name: str, split: TokenSplit, blocks: Blocks, limit: int | None, block_size: int
) -> None:
    if not len(blocks):
        raise UserError(f"--{name}_file: a single token leaves nothing to predict. Give more text.")
    line = f"{name.capitalize()} data: {summary(split)}, "
    line += f"{counted(len(blocks), 'block')} of {block_size:,}"
    if limit and limit < len(blocks):
        line += f"; using the first {limit:,}"
    if blocks.skipped_tokens:
        skipped = counted(blocks.skipped_tokens, "token")
        line += f"; skipped {skipped} that would be alone in a sequence"
    logger.info("%s.", line)
