"""The folder that `hfgpt2 prepare` writes: train.bin and val.bin, each with a JSON beside it."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hfgpt2.data.inspection import inspect_sources, show_example
from hfgpt2.data.overlap import warn_of_shared_tokens
from hfgpt2.data.read.sources import SIDECAR, DataFile
from hfgpt2.data.splits import TokenSplit, describe_source, find_all_sources, hold_out, load_split
from hfgpt2.data.store.cache import DataCache, beside, digest, require_space, write_json, writing
from hfgpt2.data.store.encoder import Encoder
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


def prepare(
    settings: DataSettings,
    tokenizer: Any,
    folder: Path,
    *,
    overwrite: bool,
    save_tokenizer: bool,
    cache_dir: str | None,
    token: str | None,
) -> dict[str, Any]:
    """Returns each file's JSON, by the file's name."""
    cache = DataCache.at(cache_dir, settings.overwrite_cache)
    encoder = Encoder(tokenizer)
    train_files, validation_files = find_all_sources(settings, cache, cache_dir, token)
    if not train_files:
        raise UserError("There is no training data. Add --train_file or --dataset_name.")
    inputs = [text_fingerprint(files, settings, cache) for files in (train_files, validation_files)]
    key = digest(
        inputs, encoder.fingerprint, settings.validation_split_percentage, settings.row_length
    )
    with cache.entry(f"prepare-{digest(str(folder.resolve()))}"):
        if not (overwrite or _may_write(folder, key)):
            raise UserError(
                f"{folder}: it holds token files of other data. Choose another --output_dir, or "
                "add --overwrite_output_dir."
            )
        if save_tokenizer and not overwrite and _has_other_tokenizer(folder):
            raise UserError(
                f"{folder}: it holds a tokenizer, which the new one would replace. Choose another "
                "--output_dir, or add --overwrite_output_dir."
            )
        if _is_done(folder, key) and cache.is_fresh(beside(folder / "train.bin", SIDECAR)):
            inspect_sources(train_files, settings, encoder, may_download=False)
            logger.info("%s is prepared already.", folder)
        else:
            # The tokens grow inside the folder and are then renamed, so they are stored once.
            work = DataCache(folder / _WORK, settings.overwrite_cache)
            splits = _load(train_files, validation_files, settings, encoder, work)
            files = {"train.bin": train_files, "val.bin": validation_files or train_files}
            sidecars = {
                name: _sidecar(split, files[name], settings, tokenizer, encoder, key)
                for name, split in splits.items()
            }
            if save_tokenizer:
                tokenizer.save_pretrained(folder)
            _publish(splits, sidecars, folder, work.folder, encoder.dtype)
            shutil.rmtree(work.folder)
        return {name: read_sidecar(folder / name) for name in NAMES if (folder / name).exists()}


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
        return path.stat().st_size == sidecar["tokens"] * np.dtype(sidecar["dtype"]).itemsize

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


def _sidecar(
    split: TokenSplit,
    sources: Sequence[DataFile],
    settings: DataSettings,
    tokenizer: Any,
    encoder: Encoder,
    key: str,
) -> dict[str, Any]:
    files = [Path(source.name).name for source in sources[:_LISTED_FILES]]
    return {
        "version": SIDECAR_VERSION,
        "dtype": encoder.dtype.name,
        "tokens": len(split.tokens),
        "documents": split.documents,
        "row_length": split.tokens.row_length,
        "tokenizer": {
            "name": Path(tokenizer.name_or_path).name or "learned by --train_tokenizer",
            "size": encoder.size,
            "fingerprint": encoder.vocabulary_fingerprint(encoder.size),
        },
        "source": describe_source(settings, sources) | {"files": files, "file_count": len(sources)},
        "input": key,
    }


def _publish(
    splits: dict[str, TokenSplit],
    sidecars: dict[str, Any],
    folder: Path,
    work: Path,
    dtype: np.dtype,
) -> None:
    """Nothing takes its final name until all is on disk. val.bin comes first in `splits`."""
    for name, split in splits.items():
        _stage(split.tokens, work / name, dtype, may_consume=name == "train.bin")
    for name in NAMES:
        (folder / name).unlink(missing_ok=True)
        beside(folder / name, SIDECAR).unlink(missing_ok=True)
    for name in splits:
        write_json(beside(folder / name, SIDECAR), sidecars[name])
        (work / name).replace(folder / name)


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
