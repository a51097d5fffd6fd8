"""List the tensors in a model's or an adapter's files, to be read one at a time."""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from hfgpt2.errors import UserError
from hfgpt2.models.sources import Source
from hfgpt2.settings.paths import refuse_stand_in


@dataclass(frozen=True, eq=False)
class StoredTensor:
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    """As float32, if it is a float."""


Stored = dict[str, StoredTensor]


def list_tensors(source: Source, *file_names: str) -> Stored | None:
    """From the first of these files that the source has, whole or in shards. None if it has none,
    or none that can be read in parts."""
    for name in file_names:
        if paths := _shards(source, name):
            for path in paths:
                refuse_stand_in(path)
            with source.reading("weights"):
                if name.endswith(".safetensors"):
                    shapes, read = _safetensors_shapes, _read_safetensors
                elif all(map(zipfile.is_zipfile, paths)):
                    shapes, read = _pickled_shapes, _read_pickled
                else:
                    return None
                return {
                    unwrapped(key): StoredTensor(shape, partial(_read, source, read, path, key))
                    for path in paths
                    for key, shape in shapes(path).items()
                }
    return None


def unwrapped(name: str) -> str:
    """Without what torch.compile and DistributedDataParallel add to a weight's name."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def held(tensors: dict[str, torch.Tensor]) -> Stored:
    """Tensors that are in memory already, and in float32. They are not copied."""
    return {
        name: StoredTensor(tuple(tensor.shape), tensor.detach) for name, tensor in tensors.items()
    }


def _shards(source: Source, name: str) -> list[Path]:
    if single := source.file(name):
        return [single]
    if not (index := source.file(f"{name}.index.json")):
        return []
    refuse_stand_in(index)
    with source.reading("weights"):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    paths = []
    for shard in names:
        if not (path := source.file(shard)):
            refuse_stand_in(Path(source.name, shard))
            raise UserError(f"{source}: cannot get its file {shard}. Copy or download it again.")
        paths.append(path)
    return paths


def _read(
    source: Source, read: Callable[[Path, str], torch.Tensor], path: Path, key: str
) -> torch.Tensor:
    with source.reading("weights"):
        return _own_copy(read(path, key))


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)


def _safetensors_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, framework="pt", backend="pread") as file:
        return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118


def _read_safetensors(path: Path, key: str) -> torch.Tensor:
    with safe_open(path, framework="pt", backend="pread") as file:
        return file.get_tensor(key)


def _mapped(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def _pickled_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    return {key: tuple(tensor.shape) for key, tensor in _mapped(path).items()}


def _read_pickled(path: Path, key: str) -> torch.Tensor:
    # Mapped anew each time: the pages that were read count as memory until the mapping ends.
    return _mapped(path)[key]
