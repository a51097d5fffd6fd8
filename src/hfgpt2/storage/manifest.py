"""A folder's list of files, sizes and hashes. It is written last, so it vouches for the rest."""

import hashlib
import json
from pathlib import Path

import xxhash

from hfgpt2.errors import UserError
from hfgpt2.storage import atomic
from hfgpt2.wording import counted

NAME = atomic.SEAL
VERSION = 1


def seal(folder: str | Path) -> None:
    folder = Path(folder)
    atomic.sync_tree(folder)
    files = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "xxh3": _hash(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path != folder / NAME
    }
    atomic.write_json(folder / NAME, {"version": VERSION, "files": files})


def damage(folder: str | Path) -> str | None:
    """What is wrong with a sealed folder, or None. Files added since are no damage."""
    folder = Path(folder)
    try:
        files = listed_files(folder)
    except FileNotFoundError:
        return f"it has no {NAME}, so it was never finished"
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"its {NAME} cannot be read"
    # Sizes first: they catch most damage without reading gigabytes.
    for name, (size, _) in files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (found := (folder / name).stat().st_size) != size:
            return f"{name} has {counted(found, 'byte')} instead of {size:,}"
    for name, (_, digest) in files.items():
        try:
            if _hash(folder / name) != digest:
                return f"{name} has changed since it was written"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None


def listed_files(folder: Path) -> dict[str, tuple[int, str]]:
    """The size and hash of each file that was sealed."""
    manifest = json.loads((folder / NAME).read_bytes())
    if manifest["version"] > VERSION:
        raise UserError(
            f"{folder}: its format is version {manifest['version']}, and this hfgpt2 reads up to "
            f"{VERSION}. Upgrade hfgpt2."
        )
    return {name: (int(file["bytes"]), file["xxh3"]) for name, file in manifest["files"].items()}


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
