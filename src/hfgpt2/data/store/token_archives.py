"""Token files that are packed: aitextgen's gzipped .npy and gpt-2-simple's .npz."""

import re
import shutil
import zipfile
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from hfgpt2.data.read.sources import DataFile, decompressed
from hfgpt2.data.store.cache import DataCache, require_space, writing_whole
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError

_JOINED_TYPE = np.dtype("<i4")
_COPIED_BYTES = 1 << 23


def unpacked(source: DataFile, encoder: Encoder, cache: DataCache) -> Path:
    """A .npy in the cache."""
    is_zip = source.kind == "npz"
    ending = f"-{encoder.end_id}.npy" if is_zip else ".npy"
    with cache.entry(f"unpacked-{source.digest(cache)}{ending}") as path:
        if path.exists():
            return path
        with source.reading(), source.open() as raw, writing_whole(path) as file:
            if is_zip:
                _unzip(raw, file, source.name, encoder.end_id, cache.folder)
            else:
                _decompress(raw, file, source)
    return path


def _decompress(raw: BinaryIO, file: BinaryIO, source: DataFile) -> None:
    packed = decompressed(raw, source.compression)
    if packed.peek(6)[:6] != np.lib.format.MAGIC_PREFIX:
        raise UserError(
            f"{source.name}: it holds no .npy array. If it is an archive, unpack it and name the "
            "folder."
        )
    shutil.copyfileobj(packed, file)


def _unzip(raw: BinaryIO, file: BinaryIO, name: str, end_id: int | None, folder: Path) -> None:
    with zipfile.ZipFile(raw) as archive:
        members = archive.infolist()
        require_space(folder, sum(member.file_size for member in members))
        if len(members) == 1:
            with archive.open(members[0]) as array:
                shutil.copyfileobj(array, file)
            return
        if not all(re.fullmatch(r"arr_\d+\.npy", member.filename) for member in members):
            names = ", ".join(repr(m.filename.removesuffix(".npy")[:40]) for m in members[:10])
            raise UserError(
                f"{name}: it holds several named arrays ({names}). Save the one with the ids with "
                "numpy.save."
            )
        _write_header(file, 0)
        count, last = 0, end_id
        for member in members:
            if last != end_id and end_id is not None:  # each array is a text of its own
                count, last = count + 1, end_id
                file.write(np.array([end_id], _JOINED_TYPE).data)
            with archive.open(member) as array:
                dtype = _flat_type(array, f"{name}, {member.filename}")
                while len(ids := np.frombuffer(array.read(_COPIED_BYTES), dtype)):
                    # Clipped, an id that is too large is still refused as such.
                    file.write(ids.astype("<i8").clip(-1, 2**31 - 1).astype(_JOINED_TYPE).data)
                    count, last = count + len(ids), int(ids[-1])
        file.seek(0)
        _write_header(file, count)  # NumPy pads a header, so that its length stays


def _write_header(file: BinaryIO, count: int) -> None:
    header = {"descr": _JOINED_TYPE.str, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(file, header)


def _flat_type(array: IO[bytes], place: str) -> np.dtype:
    np.lib.format.read_magic(array)
    shape, _, dtype = np.lib.format.read_array_header_1_0(array)
    if shape == (0,):  # the ids of an empty file, which NumPy takes for floats
        return _JOINED_TYPE
    if dtype.kind not in "iu" or len(shape) != 1:
        raise UserError(f"{place}: it holds {dtype} in the shape {shape}. Save flat integer ids.")
    return dtype
