"""Stream tensors to and from safetensors shards, named as Transformers names them."""

import errno
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hfgpt2.compat.error_messages import os_errors
from hfgpt2.storage import atomic

SHARD_BYTES = 256 * 2**20

Named = Iterator[tuple[str, torch.Tensor]]


def is_shard_file(name: str, stem: str) -> bool:
    """Whether `write_shards` could have written a file of this name."""
    pattern = rf"{re.escape(stem)}((-\d{{5}}-of-\d{{5}})?\.safetensors|\.safetensors\.index\.json)"
    return re.fullmatch(pattern, name) is not None


def write_shards(
    folder: str | Path,
    stem: str,
    tensors: Iterable[tuple[str, torch.Tensor]],
    shard_bytes: int = SHARD_BYTES,
) -> list[str]:
    """Write `tensors` in place of any earlier shards of this stem, and return the file names.

    Each tensor is copied as it arrives, so the producer may reuse or free its memory.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    parts: list[Path] = []
    part_of: dict[str, int] = {}
    held: dict[str, torch.Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        parts.append(atomic.hidden_sibling(folder / f"{stem}-{len(parts)}"))
        _save(held, parts[-1])
        held.clear()

    try:
        for name, tensor in tensors:
            if name in part_of:
                raise ValueError(f"two tensors are named {name}")
            if held and held_bytes + tensor.nbytes > shard_bytes:
                flush()
                held_bytes = 0
            held[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            part_of[name] = len(parts)
            held_bytes += tensor.nbytes
            total_bytes += tensor.nbytes
            del tensor
        flush()

        for stale in [path for path in folder.iterdir() if is_shard_file(path.name, stem)]:
            stale.unlink()
        if len(parts) == 1:
            return [parts[0].rename(folder / f"{stem}.safetensors").name]
        names = [
            part.rename(folder / f"{stem}-{number:05}-of-{len(parts):05}.safetensors").name
            for number, part in enumerate(parts, 1)
        ]
    finally:
        for part in parts:
            part.unlink(missing_ok=True)
    index = folder / f"{stem}.safetensors.index.json"
    weight_map = {name: names[part] for name, part in part_of.items()}
    atomic.write_json(index, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
    return [*names, index.name]


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    # safetensors writes files that only their owner can read. This one gets the usual mode.
    path.touch()
    mode = path.stat().st_mode
    with os_errors(path.parent):
        save_file(tensors, path, metadata={"format": "pt"})
    with suppress(OSError):  # Mounted buckets have no modes.
        path.chmod(mode)


class ShardReader(Mapping[str, torch.Tensor]):
    """The tensors under one stem. Each is read when asked for, into memory of its own."""

    def __init__(self, folder: str | Path, stem: str) -> None:
        folder = Path(folder)
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if single.exists():
            with _open(single) as file:
                self._files = dict.fromkeys(file.keys(), single)
        elif index.exists():
            weight_map = json.loads(index.read_bytes())["weight_map"]
            self._files = {name: folder / shard for name, shard in weight_map.items()}
        else:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(single))

    def __getitem__(self, name: str) -> torch.Tensor:
        with _open(self._files[name]) as file:
            return file.get_tensor(name)

    def shape(self, name: str) -> tuple[int, ...]:
        with _open(self._files[name]) as file:
            return tuple(file.get_slice(name).get_shape())

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _open(path: Path) -> safe_open:
    # Mapped pages would count towards the process's memory for as long as the tensor lives.
    return safe_open(path, framework="pt", backend="pread")
