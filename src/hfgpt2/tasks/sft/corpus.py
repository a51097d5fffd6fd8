"""The data of a run that learns answers."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.conversations import Dialogue
from hfgpt2.data.corpus import Corpus, checked_block_size
from hfgpt2.data.order.blocks import count_next_tokens
from hfgpt2.data.order.steps import Draw, Step, TrainData
from hfgpt2.data.order.stream import WindowedStream
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.data.splits import describe_source, find_all_sources, names_of
from hfgpt2.data.store.cache import DataCache, digest
from hfgpt2.data.store.row_tokens import MaskedRow, RowTokens
from hfgpt2.errors import UserError
from hfgpt2.models.configs import usable_positions
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.tasks.sft.batches import AnswerData, AnswerRows, Layout
from hfgpt2.tasks.sft.rows import (
    RowLoader,
    group_of,
    hold_out,
    no_answers,
    prepared_rows,
    warn_of_shared_prompts,
)
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

WINDOW_CHARACTERS = 1 << 22


class AnswerStream(WindowedStream[Dialogue, MaskedRow]):
    def __init__(
        self, sources: Sequence[DataFile], settings: DataSettings, loader: RowLoader, layout: Layout
    ) -> None:
        super().__init__(sources, settings, WINDOW_CHARACTERS)
        self._loader, self._layout = loader, layout
        self.held_groups: frozenset[int] = frozenset()
        self._has_cut = False
        loader.check(sources)

    def beginning(self) -> RowTokens:
        """The first window, in the files' own order."""
        dialogues, size = [], 0
        for _, dialogue in self._from_start():
            dialogues.append(dialogue)
            if (size := size + self._characters(dialogue)) >= WINDOW_CHARACTERS:
                break
        if not dialogues:
            raise no_answers(self._sources)
        self._loader.require_text_kept(names_of(self._sources), dialogues)
        return self._loader.encode(dialogues)

    def largest_batch(self, micro_batch: int, block_size: int) -> tuple[int, int]:
        return self._layout.largest([block_size] * micro_batch)

    def _read(self, source: DataFile, tally: Tally) -> Iterator[Dialogue]:
        for dialogue in self._loader.dialogues(source, tally):
            if group_of(dialogue) in self.held_groups:
                tally.skipped["rows whose prompt is held out for validation"] += 1
            else:
                yield dialogue

    def _characters(self, piece: Dialogue) -> int:
        prompt = piece.prompt
        asked = len(prompt) if isinstance(prompt, str) else sum(len(m.content) for m in prompt)
        return sum(asked + len(answer) for answer in piece.answers)

    def _examples(self, pieces: list[Dialogue]) -> AnswerRows:
        rows = self._loader.encode(pieces)
        if not self._has_cut:
            name = f"A window of {counted(len(rows), 'row')} of the stream"
            self._has_cut = bool(self._loader.warn_of_cuts(name, rows))
        return AnswerRows(rows, self._layout)

    def _step(self, draw: Draw[MaskedRow]) -> Step:
        batches = list(map(self._layout.collate, draw.shares))
        return Step(batches, sum(map(count_next_tokens, batches)), draw.position)


def answer_corpus(
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    loader_type: type[RowLoader] = RowLoader,
    rows_type: type[AnswerRows] = AnswerRows,
) -> Corpus:
    data, model, trainer = settings.data, settings.model, settings.trainer
    block_size = checked_block_size(data.block_size, usable_positions(config))
    cache = DataCache.at(model.cache_dir, data.overwrite_cache)
    train_files, validation_files = find_all_sources(data, cache, model.cache_dir, model.token)
    if trainer.do_train and not train_files:
        raise UserError("There is no training data. Add --train_file, or give --do_eval alone.")
    holds_out = trainer.do_eval and not validation_files
    streams = data.streaming and not any(map(prepared_rows, train_files))
    if data.streaming and not streams:
        logger.info("--streaming does not apply: token files are read in place anyway.")
    loader = loader_type(settings.task, data, tokenizer, block_size)
    layout = Layout.suiting(settings, config)
    description: dict[str, object] = {**describe_source(data, train_files or validation_files)}
    description |= {"block_size": block_size, "streaming": streams, "held_out": holds_out}
    records = []

    def examples(name: str, rows: RowTokens, limit: int | None) -> AnswerRows:
        of_all = f" (the first of {len(rows):,})" if limit and limit < len(rows) else ""
        rows = rows.select(slice(limit))
        counts = loader.report(f"{name.capitalize()} data{of_all}", rows)
        description.update({f"{name}_{what}": count for what, count in counts.items()})
        records.append(rows.records)
        return rows_type(rows, layout)

    validation = stream = None
    if trainer.do_eval and validation_files:
        validation = loader.load(validation_files, cache, config.vocab_size)
    if trainer.do_train or holds_out:
        stream = AnswerStream(train_files, data, loader, layout) if streams else None
        rows = stream.beginning() if stream else loader.load(train_files, cache, config.vocab_size)
        if holds_out:
            rows, validation = hold_out(rows, data, names_of(train_files))
        elif validation:
            warn_of_shared_prompts(rows, validation)

    train: TrainData | None = None
    content = first_example = ""
    if trainer.do_train and stream:
        if validation and holds_out:
            stream.held_groups = frozenset(validation.records["group"].tolist())
        train = stream
        content = digest(loader.fingerprint(train_files, cache), sorted(stream.held_groups))
        megabytes = f"{sum(file.size for file in train_files) / 1e6:,.1f}"
        logger.info(
            "Train data: a stream of %s, %s MB.", counted(len(train_files), "file"), megabytes
        )
    elif trainer.do_train:
        chosen = examples("train", rows, data.max_train_samples)
        train, content = AnswerData(chosen), chosen.rows.fingerprint
        description["train_blocks"] = len(chosen)
    if train:
        first_example = loader.show_example(rows[0])
    scored = examples("validation", validation, data.max_eval_samples) if validation else None
    known = None if streams else np.concatenate(records)
    longest = block_size if known is None else min(block_size, int(known["length"].max()))
    return Corpus(
        train,
        scored,
        block_size,
        digest(content, loader.encoder.vocabulary_fingerprint(loader.encoder.size)),
        description | {"longest_row": longest, "chat": loader.template is not None},
        first_example=first_example,
        isolated=layout.packs,
        chat_template=loader.template,
        row_sizes=None if known is None else rows_type.sizes(known, layout),
    )
