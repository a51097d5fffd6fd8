"""The files that a flag names: paths, globs, folders and pipes."""

import json
import logging
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import xxhash

from hfgpt2.data.read.folders import matches, walk
from hfgpt2.data.read.sources import SIDECAR, DataFile, classify, local_source
from hfgpt2.data.store.cache import DataCache, beside, digest, has_several_ranks, writing_whole
from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.paths import refuse_stand_in, user_path
from hfgpt2.storage.run_files import without_run_files
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_NAMED_FILES = 5
_COMPARED_BYTES = 1 << 16
_EVALUATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])", re.I)

# Pipes can be read only once, so their copies live as long as the process.
_spooled: dict[object, IO[bytes]] = {}


def find_sources(
    flag: str,
    names: Sequence[str],
    input_format: str,
    cache: DataCache,
    apart: Sequence[DataFile] = (),
) -> list[DataFile]:
    """Files in the order given; globs and folders sorted by name, without those in `apart`."""
    sources = []
    for name in names:
        path = user_path(name)
        if not name:
            raise UserError(f"{flag}: the name is empty. Give a file, a glob or a folder.")
        if name == "-" or path.is_fifo():
            label = "standard input" if name == "-" else name
            sources.append(local_source(_spool(name, cache), input_format, label))
            if input_format == "auto" and sources[-1].kind == "text":
                logger.info("%s: read as text. --input_format names another format.", label)
        elif path.is_file():
            sources.append(local_source(path, input_format))
        else:
            files = _expand(flag, path, input_format, cache)
            found = without([local_source(f, input_format) for f in files], apart, f"{flag} {name}")
            _list(flag, name, [Path(source.path).name for source in found])
            sources += found
    return sources


def without(
    sources: Sequence[DataFile], validation: Sequence[DataFile], name: str
) -> list[DataFile]:
    reserved = set(map(_place, validation))
    kept = [source for source in sources if _place(source) not in reserved]
    if not kept:
        raise UserError(f"{name}: it holds only validation data. Name other files.")
    if len(kept) < len(sources):
        logger.info("%s: left out the files that are validation data.", name)
    return kept


def warn_of_repeats(train: Sequence[DataFile], validation: Sequence[DataFile]) -> None:
    """Files named one by one are read as named, since a repeat may be meant."""
    reserved = set(map(_place, validation))
    for place, count in Counter(map(_place, train)).items():
        if place in reserved:
            logger.warning("%s is in both the training and the validation data.", place)
        if count > 1:
            logger.warning("%s is in the training data %d times.", place, count)
    _warn_of_copies(train, validation)


def _warn_of_copies(train: Sequence[DataFile], validation: Sequence[DataFile]) -> None:
    """By their size and both ends, which is quick for any file."""
    sizes = Counter(source.size for source in (*train, *validation))
    first: dict[tuple[int, str], DataFile] = {}
    copies = []
    for source in (*train, *validation):
        if source.size and sizes[source.size] > 1:
            original = first.setdefault((source.size, _ends_digest(source)), source)
            if _place(original) != _place(source):
                copies.append((source.name, original.name))
    if copies:
        logger.warning(
            "files that seem to repeat another: %d, such as %s, a copy of %s. Text that is both "
            "trained on and scored makes a model look better than it is.",
            *(len(copies), *copies[-1]),
        )


def _ends_digest(source: DataFile) -> str:
    with source.open() as file:
        start = file.read(_COMPARED_BYTES)
        file.seek(max(source.size - _COMPARED_BYTES, len(start)))
        return xxhash.xxh3_128_hexdigest(start + file.read())


def _place(source: DataFile) -> Path:
    return Path(source.path).resolve()


def _list(flag: str, name: str, files: Sequence[str]) -> None:
    more = f" and {len(files) - _NAMED_FILES:,} more" if len(files) > _NAMED_FILES else ""
    logger.info("%s %s: %s%s.", flag, name, ", ".join(files[:_NAMED_FILES]), more)
    suspect = next(filter(_EVALUATION_NAME.search, files), None)
    if suspect and flag == "--train_file":
        logger.warning(
            "%s: %s is trained on too. To keep it apart, give it as --validation_file.",
            *(name, suspect),
        )


def _expand(flag: str, path: Path, input_format: str, cache: DataCache) -> list[Path]:
    if path.is_symlink():
        refuse_stand_in(path)
    files: set[Path] = set()
    unknown: set[Path] = set()
    for match in [path] if path.is_dir() else matches(path):
        for file in folder_files(match, cache) if match.is_dir() else [match]:
            is_known = file is match or input_format != "auto" or classify(file.name)[0]
            (files if is_known else unknown).add(file)
    kept = set(without_run_files(files | unknown))
    files, unknown = files & kept, unknown & kept
    if unknown := unknown - files:
        logger.warning(
            "%s: skipped %s of unknown kind, such as %s. --input_format text reads them too.",
            *(path, counted(len(unknown), "file"), min(unknown).name),
        )
    if found := _without_ours(path, sorted(files), cache):
        return found
    if path.is_dir():
        raise UserError(
            f"{flag} {path}: the folder holds no file of a known kind. For other endings, add "
            "--input_format text."
        )
    raise UserError(f"{flag} {path}: no such file. Check the path; it starts from {Path.cwd()}.")


def folder_files(folder: Path, cache: DataCache) -> list[Path]:
    """At any depth, without hidden files and the cache."""
    paths = [path for _, files in walk(folder) for path in files if not _is_cached(path, cache)]
    for path in paths:
        # With no ending, it may have led to a folder.
        if not path.exists() and (classify(path.name)[0] or not path.suffix):
            refuse_stand_in(path)
    return [path for path in paths if path.is_file() or not path.exists()]


def _is_cached(file: Path, cache: DataCache) -> bool:
    return file.parent.samefile(cache.folder)


def _without_ours(path: Path, files: Sequence[Path], cache: DataCache) -> list[Path]:
    """Tokens that were made from the text beside them would give that text twice."""
    files = [f for f in files if not (f.name.endswith(".bin" + SIDECAR) or _is_cached(f, cache))]
    others = [file for file in files if not _is_prepared(file)]
    if not others and (path / f"train.bin{SIDECAR}").exists():
        raise UserError(
            f"{path}: this folder comes from hfgpt2 prepare. Give it as --dataset_name, or name "
            "its train.bin and val.bin."
        )
    if not others:
        return [file for file in files if file.suffix == ".bin"]
    if len(others) < len(files):
        logger.warning("%s: left out what hfgpt2 prepare wrote. To add a .bin, name it.", path)
    return others


def _is_prepared(file: Path) -> bool:
    if file.match("tokenizer*.json"):
        file = file.with_name("train.bin")
    return file.suffix == ".bin" and beside(file, SIDECAR).exists()


def _spool(name: str, cache: DataCache) -> Path:
    if has_several_ranks():
        raise UserError(
            f"{name}: several ranks cannot share a pipe. Run hfgpt2 prepare on it first."
        )
    key = sys.stdin if name == "-" else name
    if key not in _spooled:
        copy = tempfile.TemporaryFile(dir=cache.folder)  # noqa: SIM115
        try:
            with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
            copy.flush()
        except OSError as error:
            raise RunError(
                f"{cache.folder}: cannot keep a copy of the piped input ({error.strerror}). Choose "
                "another --cache_dir."
            ) from error
        _spooled[key] = copy
    return Path(f"/dev/fd/{_spooled[key].fileno()}")


def sample_source(cache: DataCache) -> DataFile:
    """Python's language reference, a topic a document."""
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put training text in the held-out part.
    seen: set[str] = set()
    rows = []
    for _, text in sorted(topics.items()):
        paragraphs = [part for part in text.split("\n\n") if part not in seen]
        seen.update(part for part in paragraphs if len(part) > 40)
        if sum(map(len, paragraphs)) > len(text) / 2:
            rows.append(json.dumps({"text": "\n\n".join(paragraphs).strip()}) + "\n")
    with cache.entry(f"sample-{digest(rows)}.jsonl") as path:
        if not path.exists():
            with writing_whole(path) as file:
                file.write("".join(rows).encode())
    return local_source(path, name="sample.jsonl")
