"""A section of settings is a frozen dataclass whose field names are flag names."""

from dataclasses import field
from typing import Any


def flag(default: Any, help: str, *, positional: bool = False, verbatim: bool = False) -> Any:
    """Declare a flag. Its annotation gives the type: a `Literal` lists the choices, and a
    `tuple[str, ...]` takes several values. `verbatim` marks text that goes to the model."""
    metadata = {"help": help, "positional": positional, "verbatim": verbatim}
    return field(default=default, metadata=metadata)
