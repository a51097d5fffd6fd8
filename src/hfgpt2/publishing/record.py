"""Read what a training run says about itself."""

import json
from pathlib import Path
from typing import Any

from hfgpt2.errors import UserError

VERSION = 1


def read_record(folder: Path) -> dict[str, Any]:
    """The folder's run.json; empty for a folder that hfgpt2 did not train."""
    path = folder / "run.json"
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        version = int(record["version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: this is no record of a run. Move it out of the way.") from error
    if version > VERSION:
        raise UserError(
            f"{path}: its format is version {version}, and this hfgpt2 reads up to {VERSION}. "
            "Upgrade hfgpt2."
        )
    return record
