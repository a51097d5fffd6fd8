"""Files and folders that are whole or absent, even after a kill or a power cut."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_MARK = ".hfgpt2-"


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
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def write_text(path: str | Path, text: str) -> None:
    path = Path(path)
    partial = hidden_sibling(path)
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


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
    older = hidden_sibling(path, "replaced")
    _settle(older, path)
    with scratch_folder(path) as partial:
        yield partial
        sync_tree(partial)
        try:
            if path.exists():
                path.rename(older)
            partial.rename(path)
            sync(path.parent)
        finally:
            _settle(older, path)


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
    path.rename(doomed)
    sync(path.parent)
    _delete(doomed)


def remove_leftovers(parent: str | Path) -> None:
    """Clear what killed writes left in `parent`. Call it only while nothing is writing there."""
    for path in list(Path(parent).glob(f".*{_MARK}*")):
        name, _, state = path.name[1:].rpartition(_MARK)
        if state == "replaced":
            _settle(path, path.with_name(name))
        else:
            _delete(path)


def _settle(older: Path, path: Path) -> None:
    """End a replacement. If the new folder never arrived, the older one is the only copy."""
    if older.exists() and not path.exists():
        older.rename(path)
    _delete(older)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
