"""The data of a run that trains or scores a classifier."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus
from hfgpt2.data.read.finding import find_sources
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.splits import describe_source, find_all_sources, held_out_size
from hfgpt2.data.store.cache import DataCache, digest
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.task import TaskSettings
from hfgpt2.tasks.classification.examples import LabelledData, LabelledRows, encode_records
from hfgpt2.tasks.classification.labels import find_labels, label_ids, label_of, listed
from hfgpt2.tasks.classification.records import Columns, Record, Unlabelled, read_records
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_MOST_HELD_OUT_ROWS = 10_000


@dataclass(frozen=True)
class Labelled:
    """The rows of "train", "validation" and "test", as far as the run has them."""

    parts: dict[str, list[Record]]
    labels: list[str]
    description: dict[str, Any]

    @property
    def has_pairs(self) -> bool:
        return next(iter(self.parts.values()))[0].pair is not None


def read_labelled(
    settings: DataSettings,
    task: TaskSettings,
    known_labels: Sequence[str],
    *,
    need_train: bool,
    need_validation: bool,
    cache_dir: str | None,
    token: str | None,
) -> Labelled:
    """`known_labels` are those of the starting model, if it is a classifier already."""
    cache = DataCache.at(cache_dir)
    train_files, validation_files = find_all_sources(settings, cache, cache_dir, token)
    test_files = find_sources("--test_file", task.test_file, settings.input_format, cache)
    holds_out = need_validation and not validation_files
    if need_train and not train_files:
        raise UserError("There is no training data. Add --train_file, or give --do_eval alone.")
    columns = Columns(settings.text_column, task.text_pair_column, task.label_column)

    def read(files: Sequence[DataFile]) -> list[Record]:
        return read_records(files, columns, settings.encoding, labelled=True)

    parts, labels = {}, list(known_labels)
    if need_train or holds_out:
        rows = read(train_files)
        labels = find_labels(rows, labels) if need_train else labels
        if holds_out:
            rows, parts["validation"] = _hold_out(rows, settings)
        if need_train:
            parts = {"train": _first(rows, settings.max_train_samples, "train")} | parts
            _check_coverage(parts["train"], labels)
    if need_validation:
        rows = parts["validation"] if holds_out else read(validation_files)
        label_ids(rows, labels)
        parts["validation"] = _first(rows, settings.max_eval_samples, "eval")
    if test_files:
        try:
            parts["test"] = read(test_files)
        except Unlabelled as error:
            raise UserError(
                f"{error} For a file with no labels, leave --test_file out here, and give it to "
                "`hfgpt2 predict` after training."
            ) from None
    if len({rows[0].pair is None for rows in parts.values()}) > 1:
        with_pairs = next(name for name, rows in parts.items() if rows[0].pair is not None)
        raise UserError(
            f"--{with_pairs}_file holds pairs of texts, and another file single texts. Give files "
            "with the same columns."
        )
    for name in ("validation", "test"):
        warn_of_shared_rows(name, parts.get("train", []), parts.get(name, []))
    logger.info("Labels: %s.", listed(labels))
    source = describe_source(settings, train_files or validation_files)
    return Labelled(parts, labels, source | {"held_out": holds_out, "labels": len(labels)})


def labelled_corpus(
    data: Labelled,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    block_size: int,
    *,
    grouped: bool,
) -> Corpus:
    ids = {name: label_ids(rows, data.labels) for name, rows in data.parts.items()}
    description = data.description | {"block_size": block_size}
    parts: dict[str, LabelledRows] = {}
    for name, rows in data.parts.items():
        title = f"{name.capitalize()} data"
        part = encode_records(title, rows, ids[name], tokenizer, config, block_size)
        parts[name] = part if name == "train" else part.in_order(part.longest_first())
        counts = {"rows": len(part), "tokens": int(part.lengths.sum()), "rows_cut": part.cut}
        description |= {f"{name}_{what}": count for what, count in counts.items()}
    description["longest_row"] = max(int(part.lengths.max()) for part in parts.values())
    if "test" in parts:
        description["test_digest"] = _digest(parts["test"])
    train = parts.get("train")
    return Corpus(
        LabelledData(train, grouped=grouped) if train else None,
        parts.get("validation"),
        block_size,
        digest(train and _digest(train), data.labels),
        description | {"train_blocks": description.get("train_rows")},
        parts.get("test"),
        tokenizer.decode(train[0].ids.tolist(), clean_up_tokenization_spaces=False)
        if train
        else "",
    )


def _digest(examples: LabelledRows) -> str:
    content = xxhash.xxh3_128()
    for index in range(len(examples)):
        content.update(repr([np.ravel(part).tolist() for part in examples[index]]).encode())
    return content.hexdigest()


def _hold_out(rows: list[Record], settings: DataSettings) -> tuple[list[Record], list[Record]]:
    """The same share of each label, and the same rows for every seed."""
    if len(rows) < 3 or settings.validation_split_percentage == 0:
        raise UserError(
            f"--train_file: of its {counted(len(rows), 'row')}, none can be held out to evaluate "
            "on. Give a --validation_file, or train with --do_train alone."
        )
    size = min(max(held_out_size(len(rows), settings, _MOST_HELD_OUT_ROWS), 1), len(rows) - 2)
    lots = [xxhash.xxh64_intdigest(str(at).encode()) for at in range(len(rows))]
    by_label = sorted(range(len(rows)), key=lambda at: (label_of(rows[at]), lots[at]))
    held = [by_label[(2 * turn + 1) * len(rows) // (2 * size)] for turn in range(size)]
    held.sort(key=lots.__getitem__)  # --max_eval_samples takes the first
    logger.info("Validation takes %s of the %s rows.", f"{size:,}", f"{len(rows):,}")
    taken = set(held)
    return [row for at, row in enumerate(rows) if at not in taken], [rows[at] for at in held]


def _first(rows: list[Record], limit: int | None, flag: str) -> list[Record]:
    if limit and limit < len(rows):
        logger.info(
            "--max_%s_samples: using the first %s of %s rows.", flag, f"{limit:,}", f"{len(rows):,}"
        )
    return rows[:limit]


def _check_coverage(rows: list[Record], labels: list[str]) -> None:
    present = set(label_ids(rows, labels))
    if len(present) < 2:
        raise UserError(
            f"--train_file: every row to train on has the label "
            f"{listed([labels[present.pop()]])}. Give rows of two or more; if the file is sorted "
            "by label, shuffle it or raise --max_train_samples."
        )
    if absent := [label for at, label in enumerate(labels) if at not in present]:
        logger.warning("no row to train on has these labels: %s.", listed(absent))


def warn_of_shared_rows(name: str, train: Sequence[Record], held: Sequence[Record]) -> None:
    seen = {(row.text, row.pair) for row in train}
    if shared := [row for row in held if (row.text, row.pair) in seen]:
        logger.warning(
            "%s of the %s also %s in the training data, such as %s. The model is "
            "scored on what it has seen; remove the repeats.",
            *(f"{len(shared):,}", counted(len(held), f"{name} row")),
            *("stands" if len(shared) == 1 else "stand", shared[0].place),
        )
