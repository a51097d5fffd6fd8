"""A section of settings is a frozen dataclass whose field names are flag names."""

from dataclasses import field
from typing import Any


def flag(default: Any, help: str, *, positional: bool = False) -> Any:
    """Declare a flag. Its annotation gives the type: a `Literal` lists the choices, and a
    `tuple[str, ...]` takes several values."""
    return field(default=default, metadata={"help": help, "positional": positional})
