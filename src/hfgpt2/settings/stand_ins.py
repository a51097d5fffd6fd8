"""What a copy or a clone leaves in place of a file: a pointer, or a link to nothing."""

from contextlib import suppress
from pathlib import Path

from hfgpt2.errors import UserError

_POINTER_BYTES = 1024  # none is larger
_POINTERS = {
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}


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
