"""Tell what a run has written from the user's data, where its folder lies among the data."""

import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from hfgpt2.errors import UserError
from hfgpt2.storage.record import read_record

logger = logging.getLogger(__name__)

Splits = dict[str, list[str]]

# Its record lists the model's files only once the run has finished.
_WRITTEN = re.compile(
    r"checkpoint-\d+(\.kept)*/.*|runs/.*tfevents.*|emissions\.csv|training\.png"
    r"|(run|clock|trainer_state|(all|train|eval|test)_results|tokenizer|(\w+_)?config)\.json"
    r"|(adapter_)?model.*\.safetensors(\.index\.json)?"
)


def without_run_files(files: Collection[Path]) -> list[Path]:
    """Other files in a run's folder stay: the user may keep data there."""

    @cache
    def listed_by_run(folder: Path) -> list[str] | None:
        with suppress(UserError, OSError):  # someone else's run.json
            if "identity" in (record := read_record(folder)):
                return list(record.get("files", []))
        return None

    def is_written(file: Path) -> bool:
        for folder in file.parents:
            if (listed := listed_by_run(folder)) is not None:
                name = file.relative_to(folder).as_posix()
                if name in listed or _WRITTEN.fullmatch(name):
                    return True
        return False

    written = {file for file in files if is_written(file.absolute())}
    if written:
        logger.info("Left out of the data: what a run has written, such as %s.", min(written))
    return [file for file in files if file not in written]


def splits_without_run_files(
    folder: Path, data: Collection[Path], find_splits: Callable[[str], Splits]
) -> Splits:
    """`datasets` lists a folder by itself, and takes train_results.json for the train split. So
    where it meets a run's file, it is shown a folder of links to `data` instead."""
    if not any(folder.rglob("run.json")):
        return find_splits(str(folder))
    with TemporaryDirectory() as scratch:
        view = Path(scratch).resolve() / folder.resolve().name
        view.mkdir()
        for file in data:
            link = view / file.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
        return {
            split: [str(folder.resolve() / Path(link).relative_to(view)) for link in links]
            for split, links in find_splits(str(view)).items()
        }
