"""Put a model or an adapter in the place of the one that a folder holds."""

from pathlib import Path

from hfgpt2.storage import atomic, shards
from hfgpt2.storage.stored import ADAPTER_CONFIG, ADAPTER_FILES

_CONFIGS = ("config.json", ADAPTER_CONFIG)


def move_in(staged: Path, folder: Path) -> list[str]:
    """Return the names moved. Without its config a folder holds neither, so the old one goes first
    and the new one last. Nothing of the other kind may stay: Transformers would silently apply an
    earlier adapter to a new model."""
    names = sorted(path.name for path in staged.iterdir())
    for name in (*_CONFIGS, *ADAPTER_FILES):
        (folder / name).unlink(missing_ok=True)
    atomic.sync(folder)
    for stale in [path for path in folder.iterdir() if shards.is_shard_file(path.name, "model")]:
        stale.unlink()
    for is_config in (False, True):
        for name in names:
            if (name in _CONFIGS) == is_config:
                if (staged / name).is_dir():
                    atomic.remove_folder(folder / name)
                atomic.move(staged / name, folder / name)
        atomic.sync(folder)
    return names
