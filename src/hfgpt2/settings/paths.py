"""Paths as users type them."""

import os
from pathlib import Path

from hfgpt2.errors import UserError


def user_path(name: str | Path) -> Path:
    """Expand ~ as a shell does: one that names no user stays, where pathlib would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_utf8(text: str) -> bool:
    """Python keeps a name's other bytes as lone surrogates, which tokenizers and safetensors
    refuse."""
    return text == text.encode(errors="replace").decode()


def require_utf8_path(flag: str, path: Path) -> None:
    """The folders above it count too."""
    if not is_utf8(name := str(path.absolute())):
        raise UserError(
            f"{flag} {os.fsencode(name).decode(errors='backslashreplace')}: this path is not "
            "UTF-8, so a model cannot be saved or loaded there. Rename it, or choose another."
        )
