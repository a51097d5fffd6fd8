"""From the flags of `hfgpt2 eval` to the windows that it scores, and the method's description."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, takewhile
from typing import NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.conversations import Dialogue
from hfgpt2.data.corpus import checked_block_size, load_corpus
from hfgpt2.data.dialogue_rows import DialogueReader
from hfgpt2.data.order.blocks import Blocks, Concatenated
from hfgpt2.data.order.stream import Stream
from hfgpt2.data.order.windows import (
    Window,
    block_windows,
    document_windows,
    slide,
    started,
    stretches,
    token_documents,
)
from hfgpt2.data.read.columns import matching
from hfgpt2.data.read.sources import TOKEN_KINDS, DataFile
from hfgpt2.data.read.text_files import fasta_ids
from hfgpt2.data.scored_rows import (
    ScoredRow,
    ScoredRows,
    documents_of,
    last_word_windows,
    last_words_of,
)
from hfgpt2.data.splits import TokenSplit, find_all_sources, hold_out, load_split, names_of, summary
from hfgpt2.data.store.cache import DataCache
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.errors import UserError
from hfgpt2.settings.commands.evaluation import EvaluationSettings
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    windows: Iterator[Window]
    items: int | None  # how many blocks or documents there are, if that is known
    block_size: int
    method: str
    paths: tuple[str, ...] = ()  # the files that the documents come from
    ids: Iterator[str] | None = None  # of the documents in turn, where FASTA gives them


class ScoredFiles(NamedTuple):
    train: list[DataFile]
    validation: list[DataFile]

    @classmethod
    def find(cls, data: DataSettings, model: ModelSettings) -> "ScoredFiles":
        if data.is_sample:
            raise UserError("There is no data to score. Add --validation_file or --dataset_name.")
        cache = DataCache.at(model.cache_dir, data.overwrite_cache)
        return cls(*find_all_sources(data, cache, model.cache_dir, model.token))

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(source.path for source in (*self.train, *self.validation))


def load_scored(
    how: EvaluationSettings,
    data: DataSettings,
    model: ModelSettings,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    files: ScoredFiles | None = None,
) -> Scored:
    """Mistakes in the data show here. The windows are then read as they are needed."""
    files = files or ScoredFiles.find(data, model)
    size = window_size(how, data, config)
    vocab_size = config.get_text_config().vocab_size
    if how.last_word:
        scored = _Data(data, model, tokenizer, vocab_size, files).last_words(size)
    elif how.per_document:
        scored = _Data(data, model, tokenizer, vocab_size, files).documents(
            size, how.stride or size - 1
        )
    elif how.stride and how.stride < size:
        scored = _Data(data, model, tokenizer, vocab_size, files).sliding(size, how.stride)
    else:
        scored = _blocks(data, model, tokenizer, vocab_size, size, files)
    if data.start_token and (start_id := Encoder(tokenizer).start_id) is not None:
        method = f"{scored.method}; every sequence begins with {tokenizer.bos_token}"
        scored = replace(scored, windows=started(scored.windows, start_id), method=method)
    limit = data.max_eval_samples
    if not limit or (scored.items and scored.items < limit):
        return scored
    return replace(
        scored,
        windows=takewhile(lambda window: window.item <= limit, scored.windows),
        items=limit,
        method=f"{scored.method}; at most the first {limit:,}",
    )


def holds_answers(reader: DialogueReader, files: ScoredFiles) -> bool:
    """As training decides it, where no flag does."""
    first = (files.validation or files.train)[0]
    if not ((row := reader.first_row(first)) and reader.holds_dialogue(row)):
        return False
    if has_text := matching(list(row.cells), None):
        logger.warning(
            "%s: its column 'text' is scored as plain text. --task sft scores the answers alone.",
            first.name,
        )
    return not has_text


def answer_rows(reader: DialogueReader, files: ScoredFiles, data: DataSettings) -> list[Dialogue]:
    if not files.validation:
        raise UserError(f"{names_of(files.train)}: name the rows to score in --validation_file.")
    read = (row for source in files.validation for row in reader.read(source))
    rows = list(islice(read, data.max_eval_samples))
    if not any(row.answers for row in rows):
        raise UserError(
            f"{names_of(files.validation)}: no row has an answer. Give prompts with their answers."
        )
    logger.info("Validation data: %s.", counted(len(rows), "row"))
    return rows


def window_size(how: EvaluationSettings, data: DataSettings, config: PreTrainedConfig) -> int:
    size = checked_block_size(data.block_size, getattr(config, "max_position_embeddings", None))
    if how.stride and how.stride > size:
        raise UserError(
            f"--stride {how.stride}: it would skip tokens between windows of {size}. Give at most "
            f"{size}."
        )
    return size


def text_windows(
    texts: Sequence[str], how: EvaluationSettings, encoder: Encoder, size: int
) -> Iterator[Window]:
    """As `--per_document` scores the same texts in a file."""
    rows = [
        ScoredRow(index + 1, f"texts[{index}]", text if text.strip() else "")
        for index, text in enumerate(texts)
    ]
    if how.last_word:
        return started(last_words_of(rows, encoder, size), encoder.start_id)
    windows = document_windows(documents_of(rows, encoder), encoder, size, how.stride or size - 1)
    return started(windows, encoder.start_id)


def _blocks(
    data: DataSettings,
    model: ModelSettings,
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    size: int,
    files: ScoredFiles,
) -> Scored:
    blocks = load_corpus(
        replace(data, block_size=size),
        tokenizer,
        max_positions=None,
        vocab_size=vocab_size,
        seed=0,
        need_train=False,
        need_validation=True,
        cache_dir=model.cache_dir,
        token=model.token,
        pretrained=True,
        files=files,
    ).validation
    assert isinstance(blocks, Blocks)
    method = f"blocks of {size:,} tokens with no overlap, each scored after its first token"
    if blocks.isolated:
        method = f"documents apart, in {method}"
    return Scored(block_windows(blocks), len(blocks), size, method)


class _Data:
    def __init__(
        self,
        settings: DataSettings,
        model: ModelSettings,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        files: ScoredFiles,
    ) -> None:
        self.settings, self.tokenizer, self.vocab_size = settings, tokenizer, vocab_size
        self.encoder = Encoder(tokenizer)
        self.cache = DataCache.at(model.cache_dir, settings.overwrite_cache)
        self.train, self.validation, self.paths = files.train, files.validation, files.paths

    def sliding(self, size: int, stride: int) -> Scored:
        tokens = self._split().tokens
        is_isolated = self.settings.packing == "isolated"
        cuts = (
            cut
            for stretch in stretches(tokens, self.encoder.end_id if is_isolated else None)
            for cut in slide(stretch, size, stride, self._lead(stretch) if is_isolated else ())
        )
        windows = (Window(ids, context, number) for number, (ids, context) in enumerate(cuts, 1))
        count = len(range(0, max(len(tokens) - size, 0) + stride, stride))
        method = f"windows of {size:,} tokens that move by {stride:,}, each token scored once"
        if is_isolated or tokens.row_length:
            return Scored(windows, None, size, f"documents apart, in {method}")
        return Scored(windows, count, size, method)

    def _lead(self, document: Tokens) -> list[int]:
        """The start token, as isolated packing gives it to a document that lacks one."""
        start_id = self.encoder.start_id
        if start_id is None or not self.settings.start_token or len(document) < 2:
            return []
        return [] if document.read(0, 1)[0] == start_id else [start_id]

    def documents(self, size: int, stride: int) -> Scored:
        rows = ScoredRows(self.validation, self.settings, self.encoder)
        count: int | None
        if rows.exist:
            count, documents = rows.count(), rows.documents()
        else:
            count = None
            documents = token_documents(self._split().tokens, self.tokenizer, self.encoder)
            first_two = list(islice(documents, 2))
            documents = chain(first_two, documents)
            if len(first_two) == 1:
                logger.warning("this is one document. --line_by_line scores each line of a text.")
        method = (
            f"each document alone after a start token, in windows of {size:,} tokens that move "
            f"by {stride:,}"
        )
        windows = document_windows(documents, self.encoder, size, stride)
        return Scored(windows, count, size, method, self.paths, self._fasta_ids())

    def _fasta_ids(self) -> Iterator[str] | None:
        are_fasta = [source.kind == "fasta" for source in self.validation or self.train]
        if self.validation and all(are_fasta):
            encoding = self.settings.encoding
            return (id_ for source in self.validation for id_ in fasta_ids(source, encoding))
        if any(are_fasta):
            logger.warning("FASTA ids are listed only if --validation_file names FASTA alone.")
        return None

    def last_words(self, size: int) -> Scored:
        rows = ScoredRows(self.validation, replace(self.settings, line_by_line=True), self.encoder)
        if not rows.exist:
            raise UserError(
                "--last_word: it needs rows of text to score. Give a --validation_file that is "
                "JSON Lines, a table, or text with a passage on each line."
            )
        count, windows = last_word_windows(rows, self.encoder, size)
        method = (
            "the last word of each row with its space, right if all its tokens are the first "
            "choice; loss and perplexity are per word"
        )
        return Scored(windows, count, size, method, self.paths)

    def _split(self) -> TokenSplit:
        """The validation tokens that training would take."""
        settings, encoder = self.settings, self.encoder
        load = partial(
            load_split,
            settings=settings,
            encoder=encoder,
            vocab_size=self.vocab_size,
            cache=self.cache,
            pretrained=True,
        )
        if self.validation:
            split = load(self.validation)
        elif settings.validation_split_percentage == 0:
            raise UserError(
                "--validation_split_percentage 0 leaves nothing to score. Give a --validation_file."
            )
        elif settings.streaming and not any(file.kind in TOKEN_KINDS for file in self.train):
            cut = partial(Concatenated, block_size=2)  # only training reads the stream's blocks
            split = Stream(self.train, settings, encoder, cut).hold_out()
        else:
            split = hold_out(load(self.train), settings, encoder.end_id)[1]
        logger.info("Validation data: %s.", summary(split))
        return split
