"""Walk folders and globs. Links are followed, but never round in a circle."""

import glob
import logging
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from hfgpt2.errors import UserError
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


def walk(top: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder once, with its entries that are no folders. Hidden ones are left out."""
    seen = set(top.resolve().parents)
    waiting, repeats = deque([top]), []
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
            repeats.append(folder)
            continue
        seen.add(real)
        files = []
        for entry in _entries(folder):
            if not entry.is_dir():
                files.append(entry)
            elif _leads_back(entry):
                repeats.append(entry)
            elif entry.is_symlink():
                waiting.append(entry)  # last, so that a folder goes by its own name
            else:
                waiting.appendleft(entry)
        yield folder, files
    if repeats:
        logger.warning(
            "%s: skipped %s back to a folder, such as %s.",
            *(top, counted(len(repeats), "link that leads", "links that lead"), repeats[0]),
        )


def _leads_back(path: Path) -> bool:
    return (
        path.is_symlink() and path.is_dir() and path.parent.resolve().is_relative_to(path.resolve())
    )


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        if folder.name == "lost+found":  # at the top of every ext4 disk
            return []
        raise UserError(f"{folder}: {error.strerror}. Make the folder readable.") from error


def matches(pattern: Path) -> set[Path]:
    """As `glob`, whose ** follows a link to a parent for ever."""
    parts = pattern.parts
    if "**" not in parts:
        found = map(Path, glob.glob(str(pattern)))  # noqa: PTH207
        return {path for path in found if path == pattern or not _leads_back(path)}
    at = parts.index("**")
    tops = [top for top in matches(Path(*parts[:at])) if top.is_dir()]
    if not (rest := parts[at + 1 :]):
        return {file for top in tops for _, files in walk(top) for file in files}
    folders = (folder for top in tops for folder, _ in walk(top))
    return {path for each in folders for path in matches(Path(glob.escape(str(each)), *rest))}
