"""Put a model or an adapter in the place of the one that a folder holds."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from hfgpt2.storage import atomic, shards
from hfgpt2.storage.stored import ADAPTER_CONFIG, ADAPTER_FILES

logger = logging.getLogger(__name__)

_CONFIGS = ("config.json", ADAPTER_CONFIG)


def move_in(staged: Path, folder: Path) -> list[str]:
    """Return the names moved. Without its config a folder holds neither, so the old one goes first
    and the new one last. If a kill comes in between, `finish_move` does the rest."""
    finish_move(folder)
    names = sorted(path.name for path in staged.iterdir())
    files = [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
    waiting, listing = _waiting(folder)
    shutil.rmtree(waiting, ignore_errors=True)
    atomic.move(staged, waiting)
    atomic.write_json(listing, files)
    for name in _CONFIGS:
        (folder / name).unlink(missing_ok=True)
    for name in names:
        if (waiting / name).is_dir():
            atomic.remove_folder(folder / name)
    atomic.sync(folder)
    _move_listed(folder, files)
    return names


def finish_move(folder: Path) -> None:
    """Several ranks may do this at once, with no lock: each of its steps can be repeated."""
    try:
        files = json.loads(_waiting(folder)[1].read_bytes())
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    logger.info("%s: finishing the save of a model, which was cut off.", folder)
    _move_listed(folder, files)


def _waiting(folder: Path) -> tuple[Path, Path]:
    """The new files, and the list of them, which is written once they are all there."""
    model = folder / "model"
    return atomic.hidden_sibling(model, "waiting"), atomic.hidden_sibling(model, "listed")


def _move_listed(folder: Path, files: list[str]) -> None:
    """Nothing of the other kind may stay: Transformers would silently apply an earlier adapter to
    a new model."""
    waiting, listing = _waiting(folder)
    for name in {path.name for path in folder.iterdir()}.difference(files):
        if name in (*_CONFIGS, *ADAPTER_FILES) or shards.is_shard_file(name, "model"):
            (folder / name).unlink(missing_ok=True)
    for is_config in (False, True):
        for name in files:
            if (name in _CONFIGS) == is_config:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # it has been moved
                    (waiting / name).replace(folder / name)
        atomic.sync(folder)
    listing.unlink(missing_ok=True)
    shutil.rmtree(waiting, ignore_errors=True)
