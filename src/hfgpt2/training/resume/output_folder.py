"""Who may write in the output folder, and which of its files are ours."""

import errno
import fcntl
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hfgpt2.errors import NO_ROOM, UserError
from hfgpt2.storage import atomic, manifest
from hfgpt2.storage.record import RunRecord
from hfgpt2.training import clock
from hfgpt2.training.resume import in_place, run_state

logger = logging.getLogger(__name__)

RECORD = "run.json"
TRAINER_STATE = "trainer_state.json"
CHART = "training.png"
CARD = "README.md"
_LOCK = ".lock"
_RESULTS = (
    *(f"{part}_results.json" for part in ("all", "train", "eval", "test")),
    TRAINER_STATE,
    CHART,
)
# What a tracker may write before the run has a record, and what a new volume or folder comes with.
_HARMLESS = ("emissions.csv", "lost+found", ".ipynb_checkpoints", ".DS_Store")


@contextmanager
def claimed(folder: Path, *, overwrite: bool) -> Iterator[None]:
    """Hold the folder for one run. The lock ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a")
    except OSError as error:
        raise UserError(f"--output_dir {folder}: {error.strerror}. Choose another.") from None
    with lock:
        try:
            # Unlike flock, this is not inherited by tokenizing workers, and it works over NFS.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"--output_dir {folder}: another run is using it. Wait for that one to end, "
                    "or choose another folder."
                ) from None
            logger.warning("%s cannot be locked, so do not start a second run in it.", folder)
        try:
            atomic.remove_leftovers(folder)
            if not overwrite:
                _refuse_foreign_files(folder)
            _probe(folder)
            yield
        finally:
            if [path.name for path in folder.iterdir()] == [_LOCK]:
                with suppress(OSError):
                    (folder / _LOCK).unlink()
                    folder.rmdir()


def _probe(folder: Path) -> None:
    """Better now than at the first save."""
    try:
        if not atomic.renames_folders(folder):
            logger.info("%s cannot rename folders, so checkpoints move file by file.", folder)
    except OSError as error:
        fix = "Free some disk" if error.errno in NO_ROOM else "Choose a folder on another disk"
        raise UserError(
            f"--output_dir {folder}: files cannot be written and renamed here ({error.strerror}). "
            f"{fix}."
        ) from None


def _is_harmless(path: Path) -> bool:
    if path.name == "runs" and path.is_dir():  # TensorBoard's
        return all("tfevents" in file.name for file in path.rglob("*") if file.is_file())
    return path.name in (_LOCK, *_HARMLESS)


def _refuse_foreign_files(folder: Path) -> None:
    present = sorted(path.name for path in folder.iterdir() if not _is_harmless(path))
    if present and RECORD not in present and not own_checkpoints(folder):
        raise UserError(
            f"--output_dir {folder}: it is not empty (it has {present[0]}). Choose another "
            "folder, or add --overwrite_output_dir, which replaces only what a run writes."
        )


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def is_own_checkpoint(path: Path) -> bool:
    return (path / run_state.NAME).exists() or (path / manifest.NAME).exists()


def checkpoint_folders(folder: Path) -> dict[int, Path]:
    """By step, newest first."""
    found = {
        int(match[1]): path
        for path in folder.iterdir()
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name)) and path.is_dir()
    }
    return dict(sorted(found.items(), reverse=True))


def own_checkpoints(folder: Path) -> dict[int, Path]:
    return {step: p for step, p in checkpoint_folders(folder).items() if is_own_checkpoint(p)}


def clear_earlier_run(folder: Path) -> None:
    """Its model stays until the new one takes its place: it may be the one being fine-tuned."""
    for checkpoint in reversed(own_checkpoints(folder).values()):
        atomic.remove_folder(checkpoint)
    if (folder / RECORD).exists():
        for name in (*_RESULTS, clock.NAME, in_place.NAME):
            (folder / name).unlink(missing_ok=True)


def own_files(folder: Path, earlier_record: RunRecord) -> list[str]:
    """What earlier runs wrote here, and the model card unless the user has their own README."""
    card = [] if (folder / CARD).exists() else [CARD]
    return sorted({*earlier_record.get("files", []), *card})


def remove_files(folder: Path, names: set[str]) -> None:
    """Only files directly in the folder, whatever a record may list."""
    for path in folder.iterdir():
        if path.name in names and path.is_file():
            path.unlink()


def move_aside(path: Path, why: str = "is not from this run") -> None:
    """Make room without removing what is not ours."""
    kept = path
    while kept.exists():
        kept = kept.with_name(f"{kept.name}.kept")
    atomic.move(path, kept)
    logger.warning("%s %s, and is now %s.", path, why, kept.name)
