"""The files that flags name: where they are, and of which kind."""

import glob
import json
import logging
import lzma
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, BinaryIO

from hfgpt2.data.cache import (
    Cache,
    digest,
    file_digest,
    has_several_ranks,
    write_json,
    writing_whole,
)
from hfgpt2.errors import RunError, UserError

logger = logging.getLogger(__name__)

_ENDINGS = {
    "text": ".txt .text .md .raw .tokens",
    "csv": ".csv .tsv",
    "json": ".json .jsonl .ndjson",
    "fasta": ".fasta .fa .faa .fas .fna",
    "parquet": ".parquet .pq",
    "arrow": ".arrow",
    "bin": ".bin",
    "map": ".map",
    "npy": ".npy",
}
KINDS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
TOKEN_KINDS = ("bin", "map", "npy")
SIDECAR = ".json"  # train.bin.json describes train.bin
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_ARCHIVES = (".zip", ".tgz", ".7z", ".rar")
_OFFICE_FILES = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf", ".epub")
_REHASH_BELOW_BYTES = 64 << 20

# Pipes can be read only once, so their copies live as long as the process.
_spooled: dict[object, IO[bytes]] = {}


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    path: str
    kind: str
    compression: str
    size: int

    def open(self) -> BinaryIO:
        return Path(self.path).open("rb")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Gives a failure to read this source its message."""
        try:
            yield
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"{self.name}: it is cut off, damaged or not what its ending says ({error}). "
                "Copy it again, or rename it."
            ) from error

    def download_folder(self) -> Path | None:
        """Where reading it would first store a copy."""
        return None

    def digest(self, cache: Cache) -> str:
        """A hash of the content. That of a large file is remembered until the file is touched."""
        if self.size < _REHASH_BELOW_BYTES or self.path.startswith("/dev/"):
            return self._hash
        stat = Path(self.path).stat()
        identity = digest(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        with cache.entry(f"hash-{identity}.json") as memo:
            if not cache.is_fresh(memo):
                write_json(memo, self._hash)
            return json.loads(memo.read_bytes())

    @cached_property
    def _hash(self) -> str:
        with self.open() as file:
            return file_digest(file)


def classify(name: str) -> tuple[str | None, str]:
    """The kind, if the name tells it, and the compression."""
    stem, ending = os.path.splitext(name.lower())  # noqa: PTH122
    if ending not in _COMPRESSIONS:
        return KINDS.get(ending), ""
    # aitextgen's dataset_cache.tar.gz is a gzipped .npy.
    return "npy" if stem.endswith(".tar") else KINDS.get(Path(stem).suffix), ending


def find_sources(
    flag: str, names: Sequence[str], input_format: str, cache: Cache, apart: Sequence[Source] = ()
) -> list[Source]:
    """Files in the order given; globs and folders sorted by name, without those in `apart`."""
    reserved = {Path(source.path).resolve() for source in apart}
    sources = []
    for name in names:
        path = Path(name).expanduser()
        if not name:
            raise UserError(f"{flag}: the name is empty. Give a file, a glob or a folder.")
        if name == "-" or path.is_fifo():
            label = "standard input" if name == "-" else name
            sources.append(local_source(_spool(name, cache), input_format, label))
        elif path.is_file():
            if path.resolve() in reserved:
                logger.warning("%s is in both the training and the validation data.", name)
            sources.append(local_source(path, input_format))
        else:
            found = _expand(flag, path, input_format)
            kept = [file for file in found if file.resolve() not in reserved]
            if len(kept) < len(found):
                logger.info("%s: left out the files that are validation data.", name)
            if not kept:
                raise UserError(f"{flag} {name}: it holds only validation data. Name other files.")
            sources += [local_source(file, input_format) for file in kept]
    return sources


def _expand(flag: str, path: Path, input_format: str) -> list[Path]:
    matches = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files: set[Path] = set()
    for match in matches:
        files.update(_folder_files(match, input_format) if match.is_dir() else [match])
    found = sorted(file for file in files if not file.name.endswith(".bin" + SIDECAR))
    if found:
        return found
    if path.is_dir():
        raise UserError(
            f"{flag} {path}: the folder holds no file of a known kind. For other endings, add "
            "--input_format text."
        )
    raise UserError(f"{flag} {path}: no such file. Check the path; it starts from {Path.cwd()}.")


def _folder_files(folder: Path, input_format: str) -> list[Path]:
    if (folder / f"train.bin{SIDECAR}").exists():
        raise UserError(
            f"{folder}: this folder comes from hfgpt2 prepare. Give it as --dataset_name, or name "
            "its train.bin and val.bin."
        )
    known, unknown = [], []
    for name in glob.glob("**", root_dir=folder, recursive=True):  # noqa: PTH207 (skips hidden ones)
        if (folder / name).is_file():
            if input_format != "auto" or classify(name)[0]:
                known.append(folder / name)
            else:
                unknown.append(name)
    if unknown:
        logger.warning(
            "%s: skipped %d files of unknown kind, such as %s. --input_format text reads them too.",
            *(folder, len(unknown), min(unknown)),
        )
    return known


def local_source(path: Path, input_format: str = "auto", name: str | None = None) -> Source:
    name = name or str(path)
    if path.suffix.lower() in (*_ARCHIVES, ".tar"):
        raise UserError(f"{name}: this is an archive. Unpack it, and name the folder.")
    if path.suffix.lower() in _OFFICE_FILES:
        raise UserError(f"{name}: this format cannot be read. Save it as text or CSV.")
    kind, compression = classify(name)
    if input_format != "auto" and kind not in (*TOKEN_KINDS, "parquet", "arrow"):
        kind = input_format
    try:
        with path.open("rb") as file:
            kind = kind or _unnamed_kind(name, file)
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}. Make the file readable.") from error
    if compression and kind in ("bin", "map", "parquet", "arrow"):
        raise UserError(f"{name}: this kind is read in place. Decompress it first.")
    return Source(name, str(path), kind, compression, path.stat().st_size)


def _unnamed_kind(name: str, file: BinaryIO) -> str:
    """Text, unless it is plainly JSON Lines, which would otherwise be learned braces and all."""
    with suppress(ValueError):
        if isinstance(json.loads(file.readline(16 << 20)), dict):
            logger.info("%s: read as JSON Lines. --input_format text reads it as text.", name)
            return "json"
    return "text"


def _spool(name: str, cache: Cache) -> Path:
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


def sample_source(cache: Cache) -> Source:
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
