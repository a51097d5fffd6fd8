"""Read the weights of DeepSpeed's own checkpoints, one at a time.

Its zero_to_fp32 unpickles without limits, which runs whatever a file says, and at stages 1 and 2
it joins the whole model in memory.
"""

import math
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from hfgpt2.errors import UserError
from hfgpt2.wording import counted


class _Inert:
    """Stands in for each class or function that a file names, such as DeepSpeed's loss scaler."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def load_tensors_only(path: Path) -> Any:
    try:
        with safe_globals([(_Inert, name) for name in get_unsafe_globals_in_checkpoint(path)]):
            return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path}: it cannot be read without running code from it. If you trust it, convert "
            "the checkpoint with DeepSpeed's zero_to_fp32.py."
        ) from error
    except (RuntimeError, ValueError, OSError, EOFError) as error:
        raise UserError(
            f"{path}: the file is cut off or damaged. Use another checkpoint."
        ) from error


def find_tag(folder: Path) -> Path | None:
    """The folder with the ranks' files: this one, the one that `latest` names, or the only one."""
    if any(folder.glob("*_model_states.pt")):
        return folder
    if (folder / "latest").is_file():
        named = folder / (folder / "latest").read_text().strip()
        # Users delete it to save space, and keep the 16-bit model.
        return named if named.is_dir() else None
    tags = {path.parent for path in folder.glob("*/*_model_states.pt")}
    if len(tags) > 1:
        raise UserError(f"{folder}: it holds several checkpoints. Name one, such as {max(tags)}.")
    return tags.pop() if tags else None


def has_master_weights(tag: Path) -> bool:
    return any(tag.glob("*_optim_states.pt"))


def read_weights(tag: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Buffers, frozen parameters, and the float32 master copy of the others."""
    if any(tag.glob("*mp_rank_01*")) or any(tag.glob("layer_*")):
        raise UserError(
            f"{tag}: it is split by tensor or pipeline parallelism, and only ZeRO's split can be "
            "joined. Convert it with the program that wrote it."
        )
    models = [load_tensors_only(path) for path in _by_rank(tag, "*_model_states.pt")]
    try:
        if has_master_weights(tag):
            yield from _read_zero(tag, models)
        elif any(tag.glob("zero_pp_rank_*")):
            raise UserError(f"{tag}: ZeRO-3 keeps the weights in *_optim_states.pt. Restore those.")
        else:
            yield from models[0]["module"].items()
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(
            f"{tag}: its files do not form one ZeRO checkpoint ({error!r}). Use another."
        ) from error


def _by_rank(tag: Path, pattern: str) -> list[Path]:
    return sorted(tag.glob(pattern), key=lambda path: [*map(int, re.findall(r"\d+", path.name))])


def _read_zero(tag: Path, models: list[dict[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
    ranks = [
        load_tensors_only(path)["optimizer_state_dict"]
        for path in _by_rank(tag, "*_optim_states.pt")
    ]
    count = ranks[0]["partition_count"]
    if len(ranks) != (count := max(count) if isinstance(count, list) else count):
        raise UserError(
            f"{tag}: {counted(count, 'rank')} saved it, but it has {len(ranks)} *_optim_states.pt. "
            "Copy the files of all nodes into this folder."
        )
    model, groups = models[0], models[0]["param_shapes"]
    if "fp32_flat_groups" not in ranks[0]:
        elsewhere = {*model.get("shared_params", ()), *(name for group in groups for name in group)}
        yield from (item for item in model["module"].items() if item[0] not in elsewhere)
        yield from _join_stage_2(groups, ranks)
        return
    yield from (item for item in model["module"].items() if item[0] in model["buffer_names"])
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        pieces = [rank["frozen_param_fragments"][name].flatten() for rank in models]
        yield name, _span(pieces, 0, math.prod(shape)).view(shape)
    yield from _join_stage_3(groups, ranks)


def _join_stage_2(
    groups: list[dict[str, torch.Size]], ranks: list[dict[str, Any]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each group is one flat vector, cut into one piece per rank."""
    paddings = ranks[0].get("param_alignment_paddings") or [[0] * len(group) for group in groups]
    for number, group in enumerate(groups):
        pieces = [rank["single_partition_of_fp32_groups"][number] for rank in ranks]
        start = 0
        for (name, shape), padding in zip(group.items(), paddings[number], strict=True):
            yield name, _span(pieces, start, math.prod(shape)).view(shape)
            start += math.prod(shape) + padding
        if sum(map(len, pieces)) - start >= 2 * len(ranks):
            raise ValueError("the ranks hold more values than the parameters")


def _join_stage_3(
    groups: list[dict[str, torch.Size]], ranks: list[dict[str, Any]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter is padded and cut into one piece per rank; a rank strings its pieces."""
    start = 0
    for name, shape in (item for group in groups for item in group.items()):
        size = math.prod(shape)
        share = -(-size // len(ranks))
        pieces = [_span(rank["fp32_flat_groups"], start, share) for rank in ranks]
        yield name, _span(pieces, 0, size).view(shape)
        start += share
    if sum(map(len, ranks[0]["fp32_flat_groups"])) != start:
        raise ValueError("the ranks hold more values than the parameters")


def _span(pieces: list[torch.Tensor], start: int, size: int) -> torch.Tensor:
    """`torch.cat(pieces)[start : start + size]`, touching only what is in it."""
    parts, stop = [], start + size
    for piece in pieces:
        if start < len(piece) and stop > 0:
            parts.append(piece.detach()[max(start, 0) : stop])
        start, stop = start - len(piece), stop - len(piece)
    if sum(map(len, parts)) != size:
        raise ValueError("the ranks hold fewer values than the parameters")
    return parts[0] if len(parts) == 1 else torch.cat(parts)
