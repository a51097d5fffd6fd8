"""What a training run says about itself, in run.json."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from hfgpt2.errors import UserError
from hfgpt2.settings.paths import user_path

if TYPE_CHECKING:
    from hfgpt2.settings.resolve import Settings

VERSION = 1


class RunRecord(TypedDict, total=False):
    """Empty where there is no run. A run writes all but the last two keys before it starts."""

    version: int
    status: Literal["running", "finished"]
    libraries: dict[str, str]  # their versions
    settings: dict[str, Any]  # by flag, without the tokens
    origins: dict[str, str]  # where each value that is not a default came from
    teacher: str | None  # named as the base model is
    base_model: str | None
    data: dict[str, Any]  # the corpus's description
    kernels: dict[str, Any]  # the fields of a KernelChoice
    hardware: str
    world_size: int
    global_batch: int
    zero_stage: int | None
    precision: str
    schedule: str
    identity: dict[str, Any]  # what a command must share with this run to go on with it
    validation: str | None  # tells validation sets apart
    step_limit: int | None  # None where the time budget alone decides
    budget_seconds: float | None
    steps: int  # taken so far
    files: list[str]  # those in the folder that a later run may replace
    results: dict[str, Any]  # once it has finished
    merged: bool  # for the model card alone: its adapter is now part of the model


def earlier_record(settings: "Settings") -> RunRecord:
    """A first look at the run that these settings would go on with. Resuming reports faults."""
    if settings.save.restart or not settings.trainer.do_train:
        return {}
    folder, named = settings.output_dir, settings.save.named_checkpoint
    for each in [user_path(named)] if named else [folder, *folder.glob("checkpoint-*")]:
        with suppress(UserError, OSError):
            if "identity" in (record := read_record(each)):
                return record
    return {}


def read_record(folder: Path) -> RunRecord:
    """The folder's run.json; empty for a folder that hfgpt2 did not train."""
    path = folder / "run.json"
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        version = int(record["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: this is no record of a run. Move it out of the way.") from error
    if version > VERSION:
        raise UserError(
            f"{path}: its format is version {version}, and this hfgpt2 reads up to {VERSION}. "
            "Upgrade hfgpt2."
        )
    return record
