"""Tell what a run has written from the user's data, where its folder lies among the data."""

import json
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
    r"checkpoint-\d+(\.kept)*/.*|runs/.*tfevents.*|chat_template\.jinja|emissions\.csv|training\.png"
    r"|(run|clock|trainer_state|(all|train|eval|test)_results|tokenizer|(\w+_)?config)\.json"
    r"|(adapter_)?model.*\.safetensors(\.index\.json)?"
)
# Reports with no run beside them: the file that marks the folder, a key of ours in it, the files.
_REPORTS = (
    ("all_results.json", "peak_memory_bytes", ["all_results.json", "eval_results.json"]),
    ("tune.json", "trials", ["tune.json", "tune.png"]),
    (
        "comparison.json",
        "setups",
        [
            *("comparison.json", "comparison.md"),
            *("throughput.png", "validation_loss.png", "time.png", "peak_memory.png"),
        ],
    ),
)
_MARKS = ("run.json", *(mark for mark, _, _ in _REPORTS))
_LARGEST_REPORT_BYTES = 2**26


def without_run_files(files: Collection[Path]) -> list[Path]:
    """Other files in a run's folder stay: the user may keep data there."""

    @cache
    def listed_by_run(folder: Path) -> list[str] | None:
        with suppress(UserError, OSError):  # someone else's run.json
            if "identity" in (record := read_record(folder)):
                return list(record.get("files", []))
        return None

    reports_in = cache(_reports_in)

    def is_written(file: Path) -> bool:
        if file.name in reports_in(file.parent):
            return True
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


def _reports_in(folder: Path) -> list[str]:
    """Those of `compare`, of `tune`, and of an evaluation with no training."""
    found = []
    for mark, key, names in _REPORTS:
        with suppress(OSError, ValueError, RecursionError):
            if (folder / mark).stat().st_size <= _LARGEST_REPORT_BYTES:
                report = json.loads((folder / mark).read_bytes())
                found += names if isinstance(report, dict) and key in report else []
    return found


def splits_without_run_files(
    folder: Path, data: Collection[Path], find_splits: Callable[[str], Splits]
) -> Splits:
    """`datasets` lists a folder by itself, and takes train_results.json for the train split. So
    where it meets a run's file, it is shown a folder of links to `data` instead."""
    if not any(path.name in _MARKS for path in folder.rglob("*.json")):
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
