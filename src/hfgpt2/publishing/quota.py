"""Warn where checkpoints keep taking up a storage quota after they are deleted."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

from hfgpt2.settings.hub import HubSettings
from hfgpt2.settings.run import SaveSettings
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

# What a free account gets.
_PRIVATE_HUB_BYTES = 100e9
_DRIVE_BYTES = 15e9
_SQUASH_HOURS = 36
_TRASH_HOURS = 30 * 24
_DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}


@dataclass(frozen=True)
class Saves:
    """The checkpoints that a run has still to write."""

    settings: SaveSettings
    count: int | None  # None where it depends on the run's speed
    most_seconds: float | None

    def excess(self, size: int, quota: float, kept_hours: float) -> str | None:
        """How files of this size, one with each save, come to more than the quota."""
        each = f"at {size / 1e9:.3g} GB each"
        if self.count is not None:
            if (total := self.count * size) <= quota:
                return None
            saves = counted(self.count, f"save {each} comes", f"saves {each} come")
            return f"{saves} to {total / 1e9:,.0f} GB"
        if self.settings.save_strategy != "time":
            return None
        hourly = size * 60 / self.settings.save_minutes
        if hourly * min(kept_hours, (self.most_seconds or math.inf) / 3600) <= quota:
            return None
        return f"saves {each} come to {quota / 1e9:.0f} GB in {quota / hourly:.3g} hours"


def warn_of_hub_quota(
    hub: HubSettings, saves: Saves, checkpoint_bytes: int, model_bytes: int
) -> None:
    """For a private repo."""
    if hub.hub_strategy == "end":
        return
    is_squashed = hub.hub_strategy == "checkpoint"
    size = model_bytes if hub.hub_strategy == "every_save" else checkpoint_bytes
    if excess := saves.excess(size, _PRIVATE_HUB_BYTES, _SQUASH_HOURS if is_squashed else math.inf):
        logger.warning(
            "--hub_strategy %s: %s. A free account has 100 GB of private storage, and %s. Uploads "
            "fail once it is full, so save less often unless you have more.",
            *(hub.hub_strategy, excess),
            "a replaced checkpoint counts for up to 36 hours"
            if is_squashed
            else "all of them stay",
        )


def warn_of_drive_trash(folder: Path, saves: Saves, checkpoint_bytes: int) -> None:
    is_on_drive = not _DRIVE_FOLDERS.isdisjoint(folder.resolve().parts)
    excess = saves.excess(checkpoint_bytes, _DRIVE_BYTES, _TRASH_HOURS)
    if is_on_drive and saves.settings.keep and excess:
        logger.warning(
            "%s is on Google Drive, where deleted checkpoints stay in the trash for 30 days and "
            "count against your storage (15 GB if free): %s. Empty the trash as the run goes, or "
            "save less often.",
            *(folder, excess),
        )
