"""`--data_weights`: the task loads each source as it would load a run's only one."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus, MixedSource, RowSizes
from hfgpt2.data.order.mixture import ValidationPart, ValidationParts, size_of
from hfgpt2.data.read.finding import warn_of_repeats
from hfgpt2.data.read.sources import SIDECAR, DataFile
from hfgpt2.data.splits import find_all_sources
from hfgpt2.data.store.cache import DataCache, digest
from hfgpt2.data.store.tokenizing import estimated_tokens
from hfgpt2.errors import UserError
from hfgpt2.notes import without_notes
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.resolve import Settings
from hfgpt2.tasks.base import Task

logger = logging.getLogger(__name__)


def split_sources(data: DataSettings) -> list[DataSettings]:
    """The flags of a run on each source alone. Without weights, all the data is one source."""
    if not data.data_weights:
        return [data]
    is_paired, sources = len(data.validation_file) > 1, []
    for number, name in enumerate(data.train_file):
        validation = (data.validation_file[number],) if is_paired else data.validation_file
        own = replace(data, data_weights=(), train_file=(name,), validation_file=validation)
        if (user_path(name) / f"train.bin{SIDECAR}").is_file():  # it brings its val.bin
            own = replace(own, train_file=(), dataset_name=name)
        sources.append(own)
    return sources


def source_names(paths: Sequence[str]) -> list[str]:
    """For logs and results: as little of the paths' ends as tells them apart."""
    words = [
        [re.sub(r"\W+", "_", part.partition(".")[0]).strip("_") for part in Path(path).parts]
        for path in paths
    ]
    for depth in range(1, max(map(len, words)) + 1):
        names = ["_".join([word for word in own if word][-depth:]) for own in words]
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"source{number}" for number in range(1, len(paths) + 1)]


def load_task_data(
    task: type[Task],
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
) -> Corpus:
    data = settings.data
    if not data.data_weights:
        return task.load_data(settings, tokenizer, config)
    sources, names, shares = split_sources(data), source_names(data.train_file), data.shares
    files = _training_files(sources, settings)
    corpora, templates = [], set()
    for number, (source, name) in enumerate(zip(sources, names, strict=True), 1):
        logger.info("Source %d of %d, %s:", number, len(sources), name)
        corpora.append(task.load_data(replace(settings, data=source), tokenizer, config))
        if corpora[-1].chat_template:
            templates.add(str(tokenizer.chat_template))
    _check_forms(corpora, templates)

    mixed = replace(
        corpora[0],
        fingerprint=digest([corpus.fingerprint for corpus in corpora]),
        is_same_data=lambda _: False,
        description=_description(corpora),
        row_sizes=_row_sizes(corpora, shares),
        chat_template=next(filter(None, (corpus.chat_template for corpus in corpora)), None),
    )
    if len(data.validation_file) == 1:  # Each source was given it, and searched for it.
        shared = {k: v for k, v in corpora[0].description.items() if k.startswith("validation_")}
        mixed.description.update(shared)
    elif scored := [corpus.validation for corpus in corpora if corpus.validation]:
        parts = [ValidationPart(*part) for part in zip(names, shares, scored, strict=True)]
        mixed = replace(mixed, validation=ValidationParts(parts))
    if not (trained := [corpus.train for corpus in corpora if corpus.train]):
        return mixed
    listed = []
    for name, share, train, own_files in zip(names, shares, trained, files, strict=True):
        size = known = size_of(train)
        if not (known or task.learns_rows):
            size = math.ceil(estimated_tokens(own_files) / mixed.block_size)
            size = min(size, data.max_train_samples or size)
        listed.append(MixedSource(name, share, size, is_estimate=not known))
    return replace(mixed, train=task.mix(trained, shares), mixture=tuple(listed))


def _training_files(sources: Sequence[DataSettings], settings: Settings) -> list[list[DataFile]]:
    """Of each source. A wrong name in the last one should not surface after hours."""
    model = settings.model
    cache = DataCache.at(model.cache_dir)
    with without_notes():
        found = [find_all_sources(own, cache, model.cache_dir, model.token) for own in sources]
    validation = dict.fromkeys(file for _, files in found for file in files)
    warn_of_repeats([file for files, _ in found for file in files], list(validation))
    return [files for files, _ in found]


def _check_forms(corpora: Sequence[Corpus], templates: set[str]) -> None:
    if len(templates) > 1:
        raise UserError(
            "--data_weights: the sources were tokenized with different chat templates. Prepare "
            "them with one --chat_template, and give the same one here."
        )
    if templates and not all(corpus.chat_template for corpus in corpora):
        logger.warning(
            "some sources are plain prompts and some are conversations, so the model learns two "
            "formats. With --chat_template, all of them are conversations."
        )


def _row_sizes(corpora: Sequence[Corpus], shares: Sequence[float]) -> RowSizes | None:
    sizes = [corpus.row_sizes for corpus in corpora if corpus.row_sizes]
    if len(sizes) < len(corpora):
        return None
    return RowSizes(
        lambda rows: max(own.most_tokens(rows) for own in sizes),
        lambda rows: max(own.most_targets(rows) for own in sizes),
        sum(own.mean_tokens * share for own, share in zip(sizes, shares, strict=True)),
        sum(own.mean_targets * share for own, share in zip(sizes, shares, strict=True)),
    )


def _description(corpora: Sequence[Corpus]) -> dict[str, object]:
    merged: dict[str, object] = {}
    for key in dict.fromkeys(key for corpus in corpora for key in corpus.description):
        values = [corpus.description.get(key) for corpus in corpora]
        known = [value for value in values if value is not None]
        if key.startswith(("train_", "validation_")):
            merged[key] = sum(known) if known == values else None
        elif known and all(isinstance(value, int) for value in known):
            merged[key] = max(known)  # the longest row; whether any is streamed or held out
        else:
            merged[key] = values[0]
    return merged
