"""A file of data: its kind, its compression and its content's hash."""

import bz2
import gzip
import io
import json
import logging
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from hfgpt2.data.store.cache import DataCache, digest, file_digest, write_json
from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.paths import refuse_stand_in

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
# In a folder these mostly repeat the files beside them, so they are read only where named.
_NAMED_KINDS = {".npz": "npz", ".feather": "arrow"}
TOKEN_KINDS = ("bin", "map", "npy", "npz")
SIDECAR = ".json"  # train.bin.json describes train.bin
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_ARCHIVES = (".zip", ".tgz", ".7z", ".rar")
_OFFICE_FILES = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf", ".epub")
_PICKLES = (".pkl", ".pickle", ".pt", ".pth")
_REHASH_BELOW_BYTES = 64 << 20
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class DataFile:
    name: str  # for messages
    path: str
    kind: str
    compression: str
    size: int
    modified_ns: int | None = field(default=None, kw_only=True, compare=False)
    _digests: list[str] = field(default_factory=list, init=False, compare=False, repr=False)

    def open(self) -> BinaryIO:
        """A stream opens it again in each epoch, and it must still be the file that was hashed."""
        now = Path(self.path).stat()
        is_touched = (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns)
        if self.modified_ns and is_touched and self._hash() not in self._digests:
            raise RunError(
                f"{self.name}: it was changed while in use. Put it back as it was, and run the "
                "same command again."
            )
        return Path(self.path).open("rb")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Gives a failure to read this source its message."""
        try:
            yield
        except _DAMAGE as error:
            raise UserError(
                f"{self.name}: it is cut off, damaged or not what its ending says ({error}). "
                "Copy it again, or rename it."
            ) from error

    def download_folder(self) -> Path | None:
        """Where reading it would first store a copy."""
        return None

    def digest(self, cache: DataCache) -> str:
        """A hash of the content. That of a large file is remembered until the file is touched."""
        if not self._digests:
            is_quick = self.size < _REHASH_BELOW_BYTES or self.path.startswith("/dev/")
            self._digests.append(self._hash() if is_quick else self._remembered_hash(cache))
        return self._digests[0]

    def _remembered_hash(self, cache: DataCache) -> str:
        stat = Path(self.path).stat()
        identity = digest(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        with cache.entry(f"hash-{identity}.json") as memo:
            if not cache.is_fresh(memo):
                write_json(memo, self._hash())
            return json.loads(memo.read_bytes())

    def _hash(self) -> str:
        with Path(self.path).open("rb") as file:
            return file_digest(file)


def decompressed(raw: BinaryIO, compression: str) -> Any:
    if compression in (".zst", ".zstd"):
        import pyarrow

        # Unlike the zstandard package, Arrow notices a file that is cut off.
        return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
    opener: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}.get(compression)
    return opener(raw) if opener else raw


def classify(name: str) -> tuple[str | None, str]:
    """The kind, if the name tells it, and the compression."""
    stem, ending = os.path.splitext(name.lower())  # noqa: PTH122
    if ending not in _COMPRESSIONS:
        return KINDS.get(ending), ""
    # aitextgen's dataset_cache.tar.gz is a gzipped .npy.
    return "npy" if stem.endswith(".tar") else KINDS.get(Path(stem).suffix), ending


def local_source(path: Path, input_format: str = "auto", name: str | None = None) -> DataFile:
    name = name or str(path)
    if path.suffix.lower() in (*_ARCHIVES, ".tar"):
        raise UserError(f"{name}: this is an archive. Unpack it, and name the folder.")
    if path.suffix.lower() in _OFFICE_FILES:
        raise UserError(f"{name}: this format cannot be read. Save it as text or CSV.")
    if path.suffix.lower() in _PICKLES and input_format == "auto":
        raise UserError(
            f"{name}: this is a pickle, which is never opened, since it can run code. Save text as "
            "JSON Lines, or ids with numpy.save."
        )
    kind, compression = classify(name)
    kind = kind or _NAMED_KINDS.get(path.suffix.lower())
    if input_format != "auto" and kind not in (*TOKEN_KINDS, "parquet", "arrow"):
        kind = input_format
    try:
        refuse_stand_in(path, name)
        with path.open("rb") as file:
            kind = kind or _unnamed_kind(name, file, compression)
    except OSError as error:
        raise UserError(f"{name}: {error.strerror}. Make the file readable.") from error
    if compression and kind in ("bin", "map", "parquet", "arrow"):
        raise UserError(f"{name}: this kind is read in place. Decompress it first.")
    stat = path.stat()
    return DataFile(name, str(path), kind, compression, stat.st_size, modified_ns=stat.st_mtime_ns)


def _unnamed_kind(name: str, file: BinaryIO, compression: str) -> str:
    """Text, unless it is plainly JSON Lines, which would otherwise be learned braces and all."""
    with suppress(*_DAMAGE, RecursionError):  # reading reports it
        if isinstance(json.loads(decompressed(file, compression).readline(16 << 20)), dict):
            logger.info("%s: read as JSON Lines. --input_format text reads it as text.", name)
            return "json"
    return "text"
