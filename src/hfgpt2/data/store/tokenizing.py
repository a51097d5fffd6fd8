"""Pieces become one flat file of ids: in parallel, in bounded memory, continuing after a kill."""

import json
import logging
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from hfgpt2.data.inspection import inspect_sources
from hfgpt2.data.read.documents import Reader, needs_end, read_pieces
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.data.store.cache import (
    DataCache,
    beside,
    digest,
    file_digest,
    flush,
    require_space,
    write_json,
    writing,
)
from hfgpt2.data.store.encoder import Encoder, Piece
from hfgpt2.data.store.tokens import TokenFile
from hfgpt2.settings.data import DataSettings
from hfgpt2.storage import atomic

logger = logging.getLogger(__name__)

CHUNK_CHARACTERS = 1 << 21
SAVE_EVERY_SECONDS = 2.0
_PIECE_OVERHEAD = 32  # in characters, so that a chunk of short lines is no larger in memory


def text_fingerprint(
    sources: Sequence[DataFile], settings: DataSettings, cache: DataCache, *others: object
) -> str:
    contents = [(source.kind, source.digest(cache)) for source in sources]
    reading = (settings.text_column, settings.line_by_line, settings.keep_linebreaks)
    return digest(contents, reading, settings.encoding, others)


def estimated_tokens(sources: Sequence[DataFile]) -> float:
    """As in English: 4.4 bytes a token, or 2.7 compressed."""
    return sum(s.size / (2.7 if s.compression or s.kind == "parquet" else 4.4) for s in sources)


def in_chunks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    chunk, size = [], 0
    for piece in pieces:
        chunk.append(piece)
        size += len(piece.text) + _PIECE_OVERHEAD
        if size >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encode_chunks(
    chunks: Iterable[list[Piece]], encoder: Encoder, workers: int | None
) -> Iterator[np.ndarray]:
    """Each chunk's ids, in order. The workers are threads, since the tokenizers release the GIL:
    nothing is pickled, and a kill leaves no process behind."""
    workers = workers or _usable_cores()
    pending: deque[Future[np.ndarray]] = deque()
    with _without_map_bars(), ThreadPoolExecutor(workers) as pool:
        for chunk in chunks:
            pending.append(pool.submit(_map_chunk, chunk, encoder))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _without_map_bars() -> Iterator[None]:
    import datasets

    were_shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            datasets.enable_progress_bars()


def _map_chunk(chunk: list[Piece], encoder: Encoder) -> np.ndarray:
    import pyarrow as pa
    from datasets import Dataset

    def encode(rows: dict[str, list[Any]]) -> pa.Table:
        pieces = list(map(Piece, *(rows[field] for field in Piece._fields)))
        return pa.table({"id": encoder.encode(pieces)})

    table = pa.table(dict(zip(Piece._fields, zip(*chunk, strict=True), strict=True)))
    # Giving the fingerprints spares `datasets` from hashing the text and the tokenizer.
    mapped = Dataset(table, fingerprint="pieces").map(
        encode,
        batched=True,
        batch_size=None,
        remove_columns=table.column_names,
        keep_in_memory=True,
        new_fingerprint="ids",
    )
    return mapped.data.column("id").to_numpy()


def tokenize(
    sources: Sequence[DataFile],
    settings: DataSettings,
    encoder: Encoder,
    cache: DataCache,
    more_follows: bool,
) -> tuple[TokenFile, Tally]:
    """The sources' tokens, from the cache if they are there."""
    key = text_fingerprint(sources, settings, cache, encoder.fingerprint, more_follows)
    with cache.entry(f"tokens-{key}.bin") as path:
        record = beside(path, ".json")
        if _is_whole(path, record) and cache.is_fresh(record) and _is_checked(record, sources):
            inspect_sources(sources, settings, encoder, may_download=False)
            logger.info("Using the cached tokens in %s.", path)
        else:
            tally = _write_tokens(path, sources, settings, encoder, more_follows)
            with path.open("rb") as file:
                facts = {"bytes": path.stat().st_size, "digest": file_digest(file)}
            # Text has no shapes, and older releases that share this cache do not know the key.
            found = {name: count for name, count in vars(tally).items() if name != "shapes"}
            write_json(record, facts | {"tally": found, "checked": True})
        stored = json.loads(record.read_bytes())
    counts = stored["tally"]
    tally = Tally(counts.pop("documents"), **{name: Counter(c) for name, c in counts.items()})
    count = stored["bytes"] // encoder.dtype.itemsize
    return TokenFile(path, encoder.dtype, 0, count, stored["digest"]), tally


def _is_whole(path: Path, record: Path) -> bool:
    if not (path.exists() and record.exists()):
        return False
    return json.loads(record.read_bytes())["bytes"] == path.stat().st_size


def _is_checked(record: Path, sources: Sequence[DataFile]) -> bool:
    """An entry without the mark may come from a wrongly guessed column, or from stray characters
    in FASTA. It is made again, which gives the same tokens if it was right."""
    stored = json.loads(record.read_bytes())
    may_be_wrong = stored["tally"]["columns"] or any(source.kind == "fasta" for source in sources)
    return stored.get("checked", not may_be_wrong)


def _write_tokens(
    path: Path,
    sources: Sequence[DataFile],
    settings: DataSettings,
    encoder: Encoder,
    more_follows: bool,
) -> Tally:
    partial, marker = beside(path, ".partial"), beside(path, ".progress")
    done_chunks, done_bytes = 0, 0
    if partial.exists() and marker.exists():
        chunks_then, bytes_then = json.loads(marker.read_bytes())
        if bytes_then <= partial.stat().st_size:
            done_chunks, done_bytes = chunks_then, bytes_then
            logger.info("Continuing after %s tokens.", f"{done_bytes // encoder.dtype.itemsize:,}")
    if not done_chunks:
        marker.unlink(missing_ok=True)
    _check_space(
        sources, path.parent, estimated_tokens(sources) * encoder.dtype.itemsize - done_bytes
    )
    inspect_sources(sources, settings, encoder, may_download=True)

    total_bytes = sum(source.size for source in sources)
    encoder.expect(int(estimated_tokens(sources) * 4.4))
    reader = Reader(settings, encoder.end_text)
    pieces = (
        piece
        for source, ends in zip(sources, [*map(needs_end, sources[1:]), more_follows], strict=True)
        for piece in read_pieces(reader, source, encoder, more_follows=ends)
    )
    # What is done is read again, for the tally, but not tokenized again.
    chunks = islice(in_chunks(pieces), done_chunks, None)
    encoded: Any = encode_chunks(chunks, encoder, settings.preprocessing_num_workers)
    with (
        writing(partial, "ab") as file,
        progress_bar("Tokenizing", total_bytes) as bar,
        closing(encoded),
    ):
        file.truncate(done_bytes)
        saved_at = time.monotonic()
        for ids in encoded:
            file.write(ids.data)
            done_chunks, done_bytes = done_chunks + 1, done_bytes + ids.nbytes
            bar.update(max(reader.bytes_read - bar.n, 0))
            if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                flush(file)
                write_json(marker, [done_chunks, done_bytes])
                saved_at = time.monotonic()
    atomic.put_in_place(partial, path)
    marker.unlink(missing_ok=True)
    return reader.tally


def _check_space(sources: Sequence[DataFile], folder: Path, token_bytes: float) -> None:
    needs = {folder: token_bytes}
    for source in sources:
        if downloads := source.download_folder():
            downloads.mkdir(parents=True, exist_ok=True)
            disk = folder if downloads.stat().st_dev == folder.stat().st_dev else downloads
            needs[disk] = needs.get(disk, 0) + source.size
    for disk, needed_bytes in needs.items():
        require_space(disk, needed_bytes)


def progress_bar(label: str, total_bytes: int) -> tqdm:
    seconds = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        desc=label, total=total_bytes, unit="B", unit_scale=True, delay=1, mininterval=seconds
    )
