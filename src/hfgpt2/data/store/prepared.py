"""The folder that `hfgpt2 prepare` writes: train.bin and val.bin, each with a JSON beside it."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hfgpt2.data.inspection import inspect_sources, show_example
from hfgpt2.data.overlap import warn_of_shared_tokens
from hfgpt2.data.read.sources import SIDECAR, DataFile
from hfgpt2.data.splits import TokenSplit, describe_source, find_all_sources, hold_out, load_split
from hfgpt2.data.store import row_tokens
from hfgpt2.data.store.cache import DataCache, beside, digest, require_space, write_json, writing
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.row_tokens import COMPANIONS
from hfgpt2.data.store.token_files import SIDECAR_VERSION, read_sidecar
from hfgpt2.data.store.tokenizing import progress_bar, text_fingerprint
from hfgpt2.data.store.tokens import TokenFile, Tokens
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings

logger = logging.getLogger(__name__)

NAMES = ("train.bin", "val.bin")
_WORK = ".preparing"
_LISTED_FILES = 100
_SHOWN_TOKENS = 256

Sidecars = dict[str, Any]  # each file's JSON, by the file's name


@dataclass(frozen=True)
class Preparation:
    """What is to be prepared, and the steps that every task's files go through."""

    data: DataSettings
    tokenizer: PreTrainedTokenizerBase
    folder: Path
    overwrite: bool
    save_tokenizer: bool
    cache_dir: str | None
    token: str | None

    @cached_property
    def cache(self) -> DataCache:
        return DataCache.at(self.cache_dir, self.data.overwrite_cache)

    @cached_property
    def sources(self) -> tuple[list[DataFile], list[DataFile]]:
        """The training and the validation files."""
        train, validation = find_all_sources(self.data, self.cache, self.cache_dir, self.token)
        if not train:
            raise UserError("There is no training data. Add --train_file or --dataset_name.")
        return train, validation

    @contextmanager
    def claimed(self, key: str) -> Iterator[DataCache | None]:
        """A place to work in, or None if the folder already holds what `key` stands for."""
        folder, cache = self.folder, self.cache
        with cache.entry(f"prepare-{digest(str(folder.resolve()))}"):
            if not (self.overwrite or _may_write(folder, key)):
                raise UserError(
                    f"{folder}: it holds token files of other data. Choose another --output_dir, "
                    "or add --overwrite_output_dir."
                )
            if self.save_tokenizer and not self.overwrite and _has_other_tokenizer(folder):
                raise UserError(
                    f"{folder}: it holds a tokenizer, which the new one would replace. Choose "
                    "another --output_dir, or add --overwrite_output_dir."
                )
            if _is_done(folder, key) and cache.is_fresh(beside(folder / "train.bin", SIDECAR)):
                logger.info("%s is prepared already.", folder)
                yield None
            else:
                # The tokens grow inside the folder and are then renamed, so they are stored once.
                yield DataCache(folder / _WORK, self.data.overwrite_cache)

    def sidecar(
        self, name: str, tokens: int, documents: int | None, encoder: Encoder, key: str
    ) -> dict[str, Any]:
        train, validation = self.sources
        sources = validation if name == "val.bin" and validation else train
        files = [Path(source.name).name for source in sources[:_LISTED_FILES]]
        origin = describe_source(self.data, sources)
        return {
            "version": SIDECAR_VERSION,
            "dtype": encoder.dtype.name,
            "tokens": tokens,
            "documents": documents,
            "row_length": None,
            "tokenizer": {
                "name": Path(self.tokenizer.name_or_path).name or "learned by --train_tokenizer",
                "size": encoder.size,
                "fingerprint": encoder.vocabulary_fingerprint(encoder.size),
            },
            "source": origin | {"files": files, "file_count": len(sources)},
            "input": key,
        }

    def publish(self, sidecars: Sidecars, work: DataCache) -> None:
        """Give the files in `work` their final names, train.bin last."""
        folder = self.folder
        if self.save_tokenizer:
            self.tokenizer.save_pretrained(folder)
        for name, ending in product(NAMES, ("", SIDECAR, *COMPANIONS)):
            (folder / f"{name}{ending}").unlink(missing_ok=True)
        for name in sorted(sidecars, key=NAMES.index, reverse=True):
            write_json(beside(folder / name, SIDECAR), sidecars[name])
            for ending in (*(COMPANIONS if "rows" in sidecars[name] else ()), ""):
                (work.folder / f"{name}{ending}").replace(folder / f"{name}{ending}")
        shutil.rmtree(work.folder)

    def written(self) -> Sidecars:
        paths = (self.folder / name for name in NAMES)
        return {path.name: read_sidecar(path) for path in paths if path.exists()}


def prepare(
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    *,
    overwrite: bool,
    save_tokenizer: bool,
    cache_dir: str | None,
    token: str | None,
) -> Sidecars:
    job = Preparation(settings, tokenizer, folder, overwrite, save_tokenizer, cache_dir, token)
    return prepare_text(job)


def prepare_text(job: Preparation) -> Sidecars:
    data, encoder = job.data, Encoder(job.tokenizer)
    if data.block_size:
        logger.info("--block_size does not change the token files. Give it to hfgpt2 train.")
    inputs = [text_fingerprint(files, data, job.cache) for files in job.sources]
    key = digest(inputs, encoder.fingerprint, data.validation_split_percentage, data.row_length)
    with job.claimed(key) as work:
        if work is None:
            inspect_sources(job.sources[0], data, encoder, may_download=False)
            return job.written()
        sidecars = {}
        # train.bin comes last, and may then take over the file that both were read from.
        for name, split in _load(*job.sources, data, encoder, work).items():
            tokens = split.tokens
            _stage(tokens, work.folder / name, encoder.dtype, may_consume=name == "train.bin")
            sidecars[name] = job.sidecar(name, len(tokens), split.documents, encoder, key)
            sidecars[name]["row_length"] = tokens.row_length
        job.publish(sidecars, work)
        return job.written()


def _may_write(folder: Path, key: str) -> bool:
    present = [folder / name for name in NAMES if (folder / name).exists()]
    return all((read_sidecar(path) or {}).get("input") == key for path in present)


def _has_other_tokenizer(folder: Path) -> bool:
    is_ours = any((folder / name).exists() for name in (_WORK, *NAMES))
    return not is_ours and any(folder.glob("tokenizer*.json"))


def _is_done(folder: Path, key: str) -> bool:
    """train.bin takes its name last, and says whether val.bin belongs with it."""

    def is_whole(path: Path) -> bool:
        sidecar = read_sidecar(path)
        if not (sidecar and path.exists() and sidecar.get("input") == key):
            return False
        tokens, dtype = sidecar["tokens"], np.dtype(sidecar["dtype"])
        if "rows" in sidecar:
            return row_tokens.is_whole(path, tokens, sidecar["documents"], dtype)
        return path.stat().st_size == tokens * dtype.itemsize

    train, validation = (folder / name for name in NAMES)
    return is_whole(train) and (is_whole(validation) or not beside(validation, SIDECAR).exists())


def _load(
    train_files: Sequence[DataFile],
    validation_files: Sequence[DataFile],
    settings: DataSettings,
    encoder: Encoder,
    work: DataCache,
) -> dict[str, TokenSplit]:
    def load(files: Sequence[DataFile]) -> TokenSplit:
        # The sidecar vouches for the tokenizer, so the ids must suit a pretrained model.
        return load_split(files, settings, encoder, encoder.size, work, pretrained=True)

    splits = {"val.bin": load(validation_files)} if validation_files else {}
    train = load(train_files)
    if not validation_files and settings.validation_split_percentage != 0:
        train, splits["val.bin"] = hold_out(train, settings, encoder.end_id)
    if "val.bin" in splits:
        warn_of_shared_tokens(train.tokens, splits["val.bin"].tokens, encoder.end_id)
    show_example(encoder.decode(train.tokens.read(0, _SHOWN_TOKENS)))
    return splits | {"train.bin": train}


def _stage(tokens: Tokens, target: Path, dtype: np.dtype, may_consume: bool) -> None:
    size = len(tokens) * dtype.itemsize
    first, *others = tokens.parts
    is_ours = isinstance(first, TokenFile) and first.path.match(f"{target.parent.name}/tokens-*")
    if may_consume and is_ours and not others:
        assert isinstance(first, TokenFile)
        first.path.replace(target)
        os.truncate(target, size)
        return
    target.unlink(missing_ok=True)
    require_space(target.parent, size)
    with writing(target, "wb") as file, progress_bar(f"Writing {target.name}", size) as bar:
        for _, ids in tokens.scan():
            bar.update(file.write(ids.astype(dtype, copy=False).data))
