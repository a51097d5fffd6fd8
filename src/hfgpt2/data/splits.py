"""From flags to training and validation tokens: the pipeline that train and prepare share."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from hfgpt2.data.read.finding import find_sources, sample_source, warn_of_repeats, without
from hfgpt2.data.read.named_datasets import find_splits, hub_id
from hfgpt2.data.read.sources import TOKEN_KINDS, DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.data.store.cache import DataCache, digest
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.token_files import check_for_character_ids, open_token_file, read_sidecar
from hfgpt2.data.store.tokenizing import estimated_tokens, tokenize
from hfgpt2.data.store.tokens import TokenFile, Tokens
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

HELD_OUT_PERCENTAGE = 5
HELD_OUT_MOST_TOKENS = 4_250_000
_BORDER_REACH_TOKENS = 100_000
_FLAGS_OF_KINDS = {
    "text_column": (("csv", "json", "parquet", "arrow"), "tables and JSON"),
    "line_by_line": (("text",), "text files"),
    "keep_linebreaks": (("text",), "text files"),
    "row_length": (("map",), ".map files"),
}


@dataclass(frozen=True)
class TokenSplit:
    tokens: Tokens
    documents: int | None  # unknown for others' token files
    fingerprint: str
    # Each file with its tokens. Text files that were tokenized together share theirs by size.
    files: Sequence[tuple[DataFile, float]] = ()


def find_all_sources(
    settings: DataSettings, cache: DataCache, cache_dir: str | None, token: str | None
) -> tuple[list[DataFile], list[DataFile]]:
    """The training and the validation files."""
    if settings.is_sample:
        return [sample_source(cache)], []
    kind = settings.input_format
    validation = find_sources("--validation_file", settings.validation_file, kind, cache)
    if settings.dataset_name:
        train, own_validation = find_splits(settings, cache, cache_dir, token)
        if train and not hub_id(settings.dataset_name):
            train = without(train, validation, f"--dataset_name {settings.dataset_name}")
        validation = validation or own_validation
    else:
        train = find_sources("--train_file", settings.train_file, kind, cache, validation)
        warn_of_repeats(train, validation)
    _note_idle_flags(settings, train, validation)
    return train, validation


def _note_idle_flags(
    settings: DataSettings, train: Sequence[DataFile], validation: Sequence[DataFile]
) -> None:
    kinds = {source.kind for source in (*train, *validation)}
    for name, (readers, described) in _FLAGS_OF_KINDS.items():
        if getattr(settings, name) != getattr(DataSettings, name) and kinds.isdisjoint(readers):
            logger.warning("--%s has no effect: it applies to %s only.", name, described)
    if validation and settings.validation_split_percentage is not None:
        logger.info("--validation_split_percentage has no effect: there is validation data.")


def describe_source(settings: DataSettings, sources: Sequence[DataFile]) -> dict[str, str | None]:
    """Safe to publish: no path."""
    repo = hub_id(settings.dataset_name)
    kind = "token files" if all(source.kind in TOKEN_KINDS for source in sources) else "text files"
    return {
        "source": "sample" if settings.is_sample else "hub" if repo else kind,
        "dataset": repo,
        "dataset_config": settings.dataset_config_name,
    }


def names_of(sources: Sequence[DataFile]) -> str:
    return sources[0].name + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")


def load_split(
    sources: Sequence[DataFile],
    settings: DataSettings,
    encoder: Encoder,
    vocab_size: int,
    cache: DataCache,
    pretrained: bool = False,
) -> TokenSplit:
    # Token files are checked at once, before the text's long work.
    opened = {
        source: open_token_file(source, encoder, vocab_size, settings.row_length, cache)
        for source in sources
        if source.kind in TOKEN_KINDS
    }
    for source, token_file in opened.items():
        check_for_character_ids(token_file, source.name, encoder, pretrained)
        if "rows" in (read_sidecar(token_file.path) or {}):
            logger.warning(
                "%s: its prompts and answers are read as plain text, without their loss mask. "
                "`hfgpt2 train --task sft` uses the mask, also with --do_eval alone.",
                source.name,
            )
    widths = {opened[source].row_length if source in opened else None for source in sources}
    if len(widths) > 1:
        raise UserError(
            f"{names_of(sources)}: rows of tokens mix only with rows of the same length. Give "
            "those files alone."
        )
    parts: list[TokenFile] = []
    documents: list[int | None] = []
    files: list[tuple[DataFile, float]] = []
    groups = [list(group) for _, group in groupby(sources, opened.__contains__)]
    for group in groups:
        if group[0] in opened:
            parts += [opened[source] for source in group]
            files += [(source, len(opened[source])) for source in group]
            documents += [(read_sidecar(opened[s].path) or {}).get("documents") for s in group]
        else:
            file, tally = tokenize(group, settings, encoder, cache, group is not groups[-1])
            report_findings(names_of(group), tally)
            if not file.count:
                raise no_text(group)
            parts.append(replace(file, vocab_size=vocab_size))
            documents.append(tally.documents)
            scale = file.count / (estimated_tokens(group) or 1)
            files += [(source, scale * estimated_tokens([source])) for source in group]
    tokens = Tokens(parts, widths.pop())
    known = None if None in documents else sum(filter(None, documents))
    return TokenSplit(tokens, known, digest([part.fingerprint for part in parts]), files)


def no_text(sources: Sequence[DataFile]) -> UserError:
    return UserError(f"{names_of(sources)}: it is empty. Name a file with some text.")


def report_findings(name: str, tally: Tally) -> None:
    tally.report(name)
    for marker, count in tally.markers.most_common(10):
        logger.warning(
            "%s: %s occurs %s, and the tokenizer splits it into several tokens. To make it "
            "one, add --add_tokens %s.",
            *(name, marker, counted(count, "time"), shlex.quote(marker)),
        )


def held_out_size(total: int, settings: DataSettings, most: int) -> int:
    if settings.validation_split_percentage is not None:
        return round(total * settings.validation_split_percentage / 100)
    return min(round(total * HELD_OUT_PERCENTAGE / 100), most)


def hold_out(
    whole: TokenSplit, settings: DataSettings, end_id: int | None
) -> tuple[TokenSplit, TokenSplit]:
    """The end of the data becomes the validation part, from a document's start if one is near."""
    tokens, total = whole.tokens, len(whole.tokens)
    unit, least = (tokens.row_length, 1) if tokens.row_length else (1, 2)
    if total < 2 * least * unit:
        raise UserError(
            f"--train_file: {counted(total, 'token is', 'tokens are')} too few to hold some out. "
            "Give more data or a --validation_file, or train with --do_train alone."
        )
    wanted = held_out_size(total, settings, HELD_OUT_MOST_TOKENS) // unit
    cut = total - unit * min(max(wanted, least), total // unit - least)
    if not tokens.row_length:
        reach = min((total - cut - 1) // 2, (cut - 1) // 2, _BORDER_REACH_TOKENS)
        is_end = tokens.read(cut - reach - 1, cut + reach) == end_id
        borders = cut - reach + np.flatnonzero(is_end)
        cut = int(min(borders, key=lambda border: abs(border - cut), default=cut))

    held = tokens.stretch(cut)
    logger.info("The last %.3g%% of the data is held out for validation.", 100 * len(held) / total)
    sources, stops = [file for file, _ in whole.files], np.cumsum([n for _, n in whole.files])
    note_narrow_hold_out(sources[np.searchsorted(stops, cut, "right") :], sources, settings)
    train_documents = held_documents = None
    if whole.documents:
        ends = sum(int((ids == end_id).sum()) for _, ids in held.stretch(0, -1).scan())
        held_documents = min(ends + 1, whole.documents)
        is_shared = tokens.read(cut - 1, cut)[0] != end_id
        train_documents = max(whole.documents - held_documents + int(is_shared), 1)
    return (
        TokenSplit(tokens.stretch(0, cut), train_documents, digest(whole.fingerprint, 0, cut)),
        TokenSplit(held, held_documents, digest(whole.fingerprint, cut, total)),
    )


def note_narrow_hold_out(
    held: Sequence[DataFile], sources: Sequence[DataFile], settings: DataSettings
) -> None:
    """A Hub data set's files, and mostly those of one folder, are alike."""
    is_narrow = len(held) == 1 or len(settings.train_file) > 1
    if held and len(held) < len(sources) and is_narrow and not hub_id(settings.dataset_name):
        logger.warning(
            "of the %s files, the held-out part comes from %s, so the validation scores say little "
            "about any that differ. Give a --validation_file, or name each source in --train_file "
            "with --data_weights, which holds out a part of each.",
            *(f"{len(sources):,}", names_of(held)),
        )


def summary(split: TokenSplit) -> str:
    documents = "" if split.documents is None else f"{counted(split.documents, 'document')}, "
    return f"{documents}{counted(len(split.tokens), 'token')}"
