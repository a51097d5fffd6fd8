from pathlib import Path

import pytest

from hfgpt2.publishing.quota import Saves, warn_of_drive_trash, warn_of_hub_quota
from hfgpt2.settings.hub import HubSettings
from hfgpt2.settings.run import SaveSettings

GB = 10**9
BY_TIME = Saves(SaveSettings(), None, None)


def by_steps(count, **flags):
    return Saves(SaveSettings(save_strategy="steps", **flags), count, None)


@pytest.mark.parametrize(
    ("strategy", "saves", "size", "said"),
    [
        ("checkpoint", BY_TIME, 5 * GB, "100 GB in 10 hours"),
        ("checkpoint", BY_TIME, GB, None),  # 72 GB in the 36 hours that they count for
        ("all_checkpoints", BY_TIME, GB, "100 GB in 50 hours"),
        ("checkpoint", Saves(SaveSettings(), None, 9 * 3600), 5 * GB, None),
        ("checkpoint", by_steps(30), 5 * GB, "30 saves at 5 GB each come to 150 GB"),
        ("every_save", by_steps(30), 5 * GB, None),
        ("end", by_steps(999), 5 * GB, None),
    ],
)
def test_the_hubs_quota(caplog, strategy, saves, size, said):
    warn_of_hub_quota(HubSettings(hub_strategy=strategy), saves, size, size // 3)
    assert said in caplog.text if said else not caplog.text


def test_drives_trash(caplog):
    drive = Path("/content/drive/MyDrive/out")
    warn_of_drive_trash(Path("/data/out"), BY_TIME, GB)
    warn_of_drive_trash(drive, by_steps(10, save_total_limit=1), GB)
    warn_of_drive_trash(drive, by_steps(20), GB)  # nothing is deleted
    assert not caplog.text
    warn_of_drive_trash(drive, BY_TIME, GB)
    assert "trash" in caplog.text and "15 GB in 7.5 hours" in caplog.text
