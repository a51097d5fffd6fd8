"""Find the weights that a folder stands for."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError

from hfgpt2.compat import zero_checkpoint
from hfgpt2.errors import UserError
from hfgpt2.settings.paths import refuse_stand_in
from hfgpt2.storage import manifest
from hfgpt2.storage.record import read_record
from hfgpt2.storage.shards import ShardReader

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_STEM = "adapter_model"
# Beside a config.json, Transformers would look for the base model's weights in the same folder.
ADAPTED_MODEL_CONFIG = "model_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, f"{ADAPTER_STEM}.safetensors", ADAPTED_MODEL_CONFIG)


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    """Where the config and tokenizer are, if there are any."""
    zero_tag: Path | None = None
    """DeepSpeed's own files, where those hold the best copy of the weights."""

    @property
    def is_adapter(self) -> bool:
        """Whether its weights are only a peft adapter's, which need their base model."""
        return (self.folder / ADAPTER_CONFIG).exists()

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self.zero_tag:
            yield from zero_checkpoint.read_weights(self.zero_tag)
            return
        try:
            yield from read_weights(self.folder).items()
        except (OSError, SafetensorError, ValueError) as error:
            raise self._unreadable(error) from error

    def check_readable(self) -> None:
        if error := self.weights_fault():
            raise self._unreadable(error) from error

    def weights_fault(self) -> Exception | None:
        """Find a missing or cut shard, or an empty matrix, from the headers alone."""
        try:
            reader = read_weights(self.folder)
            for name in reader:
                if 0 in reader.shape(name):
                    return ValueError(f"{name} is empty")
        except (OSError, SafetensorError, ValueError) as error:
            return error
        return None

    def _unreadable(self, error: Exception) -> UserError:
        for file in sorted(self.folder.glob("*.safetensors*")):
            refuse_stand_in(file)
        return UserError(f"{self.folder}: its weights are damaged ({error}). Use another copy.")


def read_weights(folder: Path) -> ShardReader:
    """The adapter's, where the folder has one, or else the model's."""
    is_adapter = (folder / f"{ADAPTER_STEM}.safetensors").exists()
    return ShardReader(folder, ADAPTER_STEM if is_adapter else "model")


def find_model(folder: Path) -> StoredModel:
    """The folder itself, or the newest whole checkpoint of a run that has not finished."""
    if not folder.is_dir():
        cause = "this is a file. Name its folder" if folder.exists() else "no such folder"
        raise UserError(f"{folder}: {cause}.")
    checkpoints = sorted(
        (path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)),
        key=lambda path: -int(path.name.removeprefix("checkpoint-")),
    )
    # A model beside an unfinished run is what an earlier run left.
    is_unfinished = not _is_checkpoint(folder) and read_record(folder).get("status") == "running"
    if not (is_unfinished and checkpoints):
        if problem := _damage(folder):
            raise UserError(f"{folder}: {problem}. Use another checkpoint.")
        if model := _model_in(folder):
            if is_unfinished:
                raise UserError(
                    f"{folder}: its run has not finished or saved a checkpoint, so the model here "
                    "may be an earlier run's. Finish the run, or remove run.json to export it."
                )
            return model
    for checkpoint in checkpoints:
        model = None if (problem := _damage(checkpoint)) else _model_in(checkpoint)
        if model:
            log.info("The run has not finished: taking %s.", checkpoint)
            return model
        log.warning("Skipping %s: %s.", checkpoint, problem or "it has no weights")
    raise UserError(
        f"{folder}: it holds no safetensors model and no whole checkpoint. Name a folder that "
        "hfgpt2, Trainer or DeepSpeed has saved."
    )


def _is_checkpoint(folder: Path) -> bool:
    """Whether this is, or was to become, one of our checkpoints."""
    return (folder / manifest.NAME).exists() or (folder / "run_state.json").exists()


def _damage(folder: Path) -> str | None:
    return manifest.damage(folder) if _is_checkpoint(folder) else None


def _model_in(folder: Path) -> StoredModel | None:
    if (folder / ADAPTER_CONFIG).exists():
        return StoredModel(folder)
    has_safetensors = any(folder.glob("model.safetensors*"))
    tag = zero_checkpoint.find_tag(folder)
    # Beside ZeRO's float32 master weights, Trainer's safetensors are the rounded copy.
    if tag and (zero_checkpoint.has_master_weights(tag) or not has_safetensors):
        is_inside = tag == folder and not (folder / "config.json").exists()
        return StoredModel(folder.resolve().parent if is_inside else folder, tag)
    return StoredModel(folder) if has_safetensors else None
