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


def require_utf8(flag: str, value: str | Path) -> None:
    if not is_utf8(str(value)):
        raise not_utf8(f"{flag} {value}")


def not_utf8(text: str) -> UserError:
    shown = text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
    return UserError(
        f"{shown}: this is not UTF-8. If it is a path, rename it, since a model cannot be saved or "
        "loaded there. If it is text, set the terminal to UTF-8."
    )
