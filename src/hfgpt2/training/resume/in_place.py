"""A run whose output folder also holds the model or config that it starts from.

Its last save replaces them, so the same command would then seem to start from another model. A note
in the folder says that the model there is the run's own result.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.storage import atomic
from hfgpt2.storage.record import RunRecord, read_record
from hfgpt2.training.resume.identity import model_digest

NAME = ".in_place.json"
_VERSION = 1


@contextmanager
def noting_result(folder: Path) -> Iterator[None]:
    """Around the last save. The note comes first, since a kill may follow the save at once."""
    if not _was_in_place(folder, read_record(folder)):
        yield
        return
    atomic.write_json(folder / NAME, {"version": _VERSION, "result": None})
    yield
    atomic.write_json(folder / NAME, {"version": _VERSION, "result": model_digest(folder)})


def starts_from_own_result(folder: Path, model: ModelSettings, record: RunRecord) -> bool:
    if not (record and _is_in_place(folder, model.base_model, model.config_name)):
        return False
    if (folder / NAME).exists():
        return json.loads((folder / NAME).read_bytes())["result"] in (None, model_digest(folder))
    return record["status"] == "finished" and _was_in_place(folder, record)  # the first release's


def _was_in_place(folder: Path, record: RunRecord) -> bool:
    config_name = record.get("settings", {}).get("config_name")
    return _is_in_place(folder, record.get("base_model"), config_name)


def _is_in_place(folder: Path, *sources: str | None) -> bool:
    replaced = (folder.resolve(), folder.resolve() / "config.json")
    return any(user_path(source).resolve() in replaced for source in sources if source)
