"""Files that hold ids already: ours, nanoGPT's, llm.c's, GPT-Neo rows, .npy and .npz."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hfgpt2.data.read.sources import SIDECAR, DataFile
from hfgpt2.data.store.cache import DataCache, beside
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.token_archives import unpacked
from hfgpt2.data.store.tokens import SAMPLE_TOKENS, TokenFile, stamp_of
from hfgpt2.errors import UserError
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

SIDECAR_VERSION = 1
ROWS_SIDECAR_VERSION = 2  # with a loss mask and row borders, which version 1 would overlook
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_NEO_ROW_LENGTHS = (2048, 2049)
_BYTE_VALUES = 256


def open_token_file(
    source: DataFile, encoder: Encoder, vocab_size: int, row_length: int | None, cache: DataCache
) -> TokenFile:
    is_packed = source.compression or source.kind == "npz"
    path = unpacked(source, encoder, cache) if is_packed else Path(source.path)
    stamp = stamp_of(path)
    if source.kind in ("npy", "npz"):
        file = _open_npy(path, source.name)
    elif source.kind == "map":
        file = _open_rows(path, row_length)
    elif sidecar := read_sidecar(path):
        file = _open_prepared(path, sidecar, encoder)
    else:
        file = _open_llmc(path) or _open_headerless(path, encoder)
    if not file.count:
        raise UserError(f"{source.name}: it holds no tokens. Name a file that has some.")
    # Reading checks the ids. Those of a large file that are not sampled are checked when used.
    file = replace(file, vocab_size=vocab_size)
    return replace(file, fingerprint=file.content_digest(), stamps={stamp})


def _sized(path: Path, dtype: Any, header_bytes: int = 0, count: int | None = None) -> TokenFile:
    dtype = np.dtype(dtype)
    held, rest = divmod(path.stat().st_size - header_bytes, dtype.itemsize)
    if rest or count not in (None, held):
        cause = "it ends inside a token" if rest else f"it holds {held:,} of {count:,} tokens"
        raise UserError(f"{path}: {cause}, so it is cut off or altered. Copy or make it again.")
    return TokenFile(path, dtype, header_bytes, held)


def read_sidecar(path: Path) -> dict[str, Any] | None:
    record = beside(path, SIDECAR)
    if not record.exists():
        return None
    try:
        sidecar = json.loads(record.read_bytes())
        if sidecar["version"] > ROWS_SIDECAR_VERSION:
            raise UserError(f"{record}: a newer hfgpt2 wrote it. Upgrade hfgpt2.")
        for key in ("dtype", "tokens", "row_length", "tokenizer", "documents"):
            sidecar[key]
        if sidecar["version"] == ROWS_SIDECAR_VERSION:
            sidecar["rows"]["chat_template"], sidecar["rows"]["train_on_prompt"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{record}: it is damaged ({error!r}). Remove it, or run hfgpt2 prepare again."
        ) from error
    return sidecar


def _open_prepared(path: Path, sidecar: dict[str, Any], encoder: Encoder) -> TokenFile:
    theirs = sidecar["tokenizer"]
    if encoder.vocabulary_fingerprint(theirs["size"]) != theirs["fingerprint"]:
        raise UserError(
            f"{path}: it was made with another tokenizer ({theirs['name']}, {theirs['size']:,} "
            "tokens). Give that one as --tokenizer_name, or run hfgpt2 prepare with this one."
        )
    file = _sized(path, sidecar["dtype"], count=sidecar["tokens"])
    return replace(file, row_length=sidecar["row_length"])


def _open_llmc(path: Path) -> TokenFile | None:
    header = np.fromfile(path, "<i4", 3).tolist()
    if len(header) < 3 or header[0] not in (magic for magic, _ in _LLMC_TYPES):
        return None
    magic, version, count = header
    if (magic, version) not in _LLMC_TYPES:
        raise UserError(f"{path}: llm.c's version {version} is unknown. Prepare the text instead.")
    return _sized(path, _LLMC_TYPES[magic, version], _LLMC_HEADER_BYTES, count)


def _open_headerless(path: Path, encoder: Encoder) -> TokenFile:
    # Read in 16 bits, 32-bit ids would pass as valid ones with a 0 after each.
    head = np.fromfile(path, "<u2", 4096)
    if len(head) >= 64 and head[::2].any() and not head[1::2].any():
        dtype = "<u4" if head[2::4].any() else "<i8"
        logger.info("%s: its ids are %s.", path, np.dtype(dtype).name)
        return _sized(path, dtype)
    return _sized(path, encoder.dtype)


def _open_rows(path: Path, row_length: int | None) -> TokenFile:
    file = _sized(path, "<u2")
    widths = (row_length,) if row_length else _NEO_ROW_LENGTHS
    fitting = [width for width in widths if file.count % width == 0]
    if not fitting:
        raise UserError(
            f"{path}: its {counted(file.count, 'token does', 'tokens do')} not fill rows of "
            f"{' or '.join(map(str, widths))}. If it is not cut off, give its --row_length."
        )
    if len(fitting) > 1 and file.count:
        raise UserError(f"{path}: its rows may hold 2048 or 2049 tokens. Give its --row_length.")
    logger.info("%s: %s of %d tokens.", path, counted(file.count // fitting[0], "row"), fitting[0])
    return replace(file, row_length=fitting[0])


def _open_npy(path: Path, name: str) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, "r")  # which never unpickles
    except ValueError as error:
        raise UserError(
            f"{name}: it is cut off, or not an array of ids ({error}). Save the ids again with "
            "numpy.save. If it is an archive, unpack it."
        ) from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise UserError(
            f"{name}: it holds {array.dtype} in the shape {array.shape}. Save integer ids, flat or "
            "in rows, in C order."
        )
    has_rows = array.ndim == 2 and min(array.shape) > 1
    row_length = array.shape[1] if has_rows else None
    return TokenFile(path, array.dtype, array.offset, array.size, row_length=row_length)


def check_for_character_ids(file: TokenFile, name: str, encoder: Encoder, pretrained: bool) -> None:
    """nanoGPT numbers a text's characters, and keeps that table in meta.pkl. Some of its forks
    write one beside real tokens too, but those reach all over the vocabulary."""
    if beside(file.path, SIDECAR).exists():
        return
    if (highest := int(file[:SAMPLE_TOKENS].max())) >= encoder.size / 2:
        return
    if not file.path.with_name("meta.pkl").exists():
        if pretrained and highest < min(_BYTE_VALUES, encoder.size / 20):
            logger.warning(
                "%s: its ids end at %d, so they may number characters or bytes, and not this "
                "tokenizer's tokens. If so, give the text itself.",
                *(name, highest),
            )
        return
    cause = (
        f"{name}: meta.pkl lies beside it and its ids end at {highest:,}, so they are nanoGPT's "
        "character ids, not this tokenizer's"
    )
    if pretrained:
        raise UserError(
            f"{cause}. Give the text itself, or train from scratch with --model_type gpt2. If the "
            "model was trained on these ids, move meta.pkl away."
        )
    logger.warning("%s. A new model learns them, but its text is decoded wrongly.", cause)
