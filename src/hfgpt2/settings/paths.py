"""Paths as users type them, and what a copy or a clone leaves in place of a file."""

import os
from contextlib import suppress
from pathlib import Path

from hfgpt2.errors import UserError

_POINTER_BYTES = 1024  # none is larger
_POINTERS = {
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}


def user_path(name: str | Path) -> Path:
    """Expand ~ as a shell does: one that names no user stays, where pathlib would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_utf8(text: str) -> bool:
    """Python keeps a name's other bytes as lone surrogates, which tokenizers and safetensors
    refuse."""
    return text == text.encode(errors="replace").decode()


def require_utf8(flag: str, value: str | Path) -> None:
    if not is_utf8(str(value)):
        raise not_utf8(f"{flag} {value}")


def not_utf8(text: str) -> UserError:
    shown = text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
    return UserError(
        f"{shown}: this is not UTF-8. If it is a path, rename it, since a model cannot be saved or "
        "loaded there. If it is text, set the terminal to UTF-8."
    )


def refuse_stand_in(path: Path, name: str | None = None) -> None:
    if path.is_symlink() and not path.exists():
        raise UserError(
            f"{name or path}: it is a link to {path.readlink()}, which is not there. Restore "
            "that, or remove the link."
        )
    content = b""
    with suppress(OSError):  # whoever reads it reports that
        if path.is_file() and path.stat().st_size <= _POINTER_BYTES:
            content = path.read_bytes()
    for start, (tool, command) in _POINTERS.items():
        if content.startswith(start):
            raise UserError(
                f"{name or path}: this is a {tool} pointer, not the file itself. Run `{command}` "
                "in its repository."
            )
