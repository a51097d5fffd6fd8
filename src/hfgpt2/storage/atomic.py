"""Files and folders that are whole or absent, even after a kill or a power cut.

A mounted bucket may be unable to rename a folder. There the files are moved or deleted one by one,
under a mark that lets the next process finish what a killed one began.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hfgpt2.errors import NO_ROOM

SEAL = "manifest.json"  # It vouches for the rest of its folder, so it comes last and goes first.
_MARK = ".hfgpt2-"
_UNFINISHED = ("replaced", "removing", "ready", "moving")


def hidden_sibling(path: Path, state: str = "partial") -> Path:
    """A name beside `path` that no reader takes for it, and that `remove_leftovers` knows."""
    return path.with_name(f".{path.name}{_MARK}{state}")


def is_leftover(path: Path) -> bool:
    return path.name.startswith(".") and _MARK in path.name[1:]


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # It has no such call.
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def put_in_place(partial: Path, path: Path) -> None:
    """Give a finished file its name. A power cut cannot leave that name on half of it."""
    sync(partial)
    partial.replace(path)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path, whose file takes the place of `path` if the block ends well."""
    partial = hidden_sibling(path)
    try:
        yield partial
        put_in_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_text(path: str | Path, text: str) -> None:
    with whole_file(Path(path)) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty hidden folder beside `path`, removed at the end."""
    partial = hidden_sibling(path)
    _delete(partial)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def whole_folder(path: str | Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `path` if the block ends well."""
    path = Path(path)
    _settle(path)
    with scratch_folder(path) as partial:
        yield partial
        sync_tree(partial)
        try:
            has_room = not path.exists() or _renamed(path, hidden_sibling(path, "replaced"))
            if not (has_room and _renamed(partial, path)):
                hidden_sibling(path, "ready").touch()
            sync(path.parent)
        finally:
            _settle(path)


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder. A folder's target must be absent or empty."""
    if not source.is_dir():
        source.replace(target)
    elif not _renamed(source, target):
        _move_files(source, target)


def renames_folders(parent: Path) -> bool:
    """Try it. Raises OSError where not even a file can take the place of another."""
    with scratch_folder(parent / "probe") as probe:
        (probe / "old").mkdir()
        for text in ("first", "second"):
            write_text(probe / "old" / "file", text)
        return _renamed(probe / "old", probe / "new")


def link_or_copy(file: Path, kept: Path) -> None:
    """A hard link takes no time or space, and outlives the original's deletion."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    try:
        kept.hardlink_to(file)
    except OSError:  # Mounted buckets have no links.
        shutil.copyfile(file, kept)


def remove_folder(path: str | Path) -> None:
    """Take the name away first, so that a half-deleted folder is never seen under it."""
    path = Path(path)
    if not path.exists():
        return
    doomed = hidden_sibling(path, "removed")
    _delete(doomed)
    if not _renamed(path, doomed):
        hidden_sibling(path, "removing").touch()
    sync(path.parent)
    _settle(path)
    _delete(doomed)


def remove_leftovers(parent: str | Path) -> None:
    """Clear what killed writes left in `parent`. Call it only while nothing is writing there."""
    for path in list(Path(parent).glob(f".*{_MARK}*")):
        name, _, state = path.name[1:].rpartition(_MARK)
        if state in _UNFINISHED:
            _settle(path.with_name(name))
    for path in list(Path(parent).glob(f".*{_MARK}*")):
        _delete(path)


def _settle(path: Path) -> None:
    """End a replacement or a removal of `path` that has begun."""
    older, removing, ready, moving = (hidden_sibling(path, state) for state in _UNFINISHED)
    if removing.exists():
        _delete(path)
        removing.unlink()
    if ready.exists():
        try:
            if hidden_sibling(path).exists():
                _delete(path)
                moving.touch()
        finally:
            ready.unlink()
    if moving.exists():
        if hidden_sibling(path).exists():
            _move_files(hidden_sibling(path), path)
        moving.unlink()
    if older.exists() and not path.exists():  # The new folder never arrived.
        move(older, path)
    _delete(older)


def _renamed(folder: Path, target: Path) -> bool:
    try:
        folder.rename(target)
    except OSError as error:  # Mounts differ in how they refuse: gcsfuse says "too many files".
        if error.errno in (*NO_ROOM, errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _move_files(source: Path, target: Path) -> None:
    files = [path.relative_to(source) for path in source.rglob("*") if not path.is_dir()]
    target.mkdir(exist_ok=True)
    for name in sorted(files, key=lambda name: (name == Path(SEAL), name.name == "config.json")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)
    sync(target)
    shutil.rmtree(source, ignore_errors=True)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        (path / SEAL).unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
