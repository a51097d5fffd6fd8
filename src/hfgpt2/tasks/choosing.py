"""With no --task, the data's first row may choose one."""

import json
import logging
from contextlib import suppress
from dataclasses import replace

from hfgpt2.data.read.named_datasets import HubFile, hub_id
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.splits import find_all_sources
from hfgpt2.data.store.cache import DataCache, digest, write_json
from hfgpt2.errors import UserError
from hfgpt2.notes import without_notes
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.resolve import Settings, with_changes
from hfgpt2.settings.task import DEFAULT_TASK, TASKS
from hfgpt2.storage import network
from hfgpt2.storage.record import earlier_record
from hfgpt2.tasks.base import task_named
from hfgpt2.tasks.mixing import split_sources

logger = logging.getLogger(__name__)

# The task, and what to tell the user.
_Finding = tuple[str, str | None]


def with_chosen_task(settings: Settings) -> Settings:
    if "task" in settings.origins or _goes_on_as_text(settings):
        return settings
    task = chosen_task(split_sources(settings.data)[0], settings.model)
    return settings if task == DEFAULT_TASK else with_changes(settings, {"task": task}, "data")


def _goes_on_as_text(settings: Settings) -> bool:
    """A run from before rows chose their task may have read one of their columns as text."""
    stored, current = earlier_record(settings).get("settings"), settings.by_flag()
    if (
        not stored
        or "train_on_prompt" in stored
        or stored.get("task", DEFAULT_TASK) != DEFAULT_TASK
    ):
        return False
    same_files = stored["train_file"] == list(current["train_file"])
    return same_files and stored["dataset_name"] == current["dataset_name"]


def chosen_task(data: DataSettings, model: ModelSettings) -> str:
    """What cannot be read chooses nothing here, and is reported when the data is loaded."""
    task, note = DEFAULT_TASK, None
    if not (data.is_sample or data.text_column or data.line_by_line or data.train_tokenizer):
        with suppress(UserError), without_notes():  # loading the data will make them
            task, note = _look(data, model, DataCache.at(model.cache_dir, data.overwrite_cache))
    if note:
        logger.log(logging.WARNING if task == DEFAULT_TASK else logging.INFO, "%s", note)
    return task


def _look(data: DataSettings, model: ModelSettings, cache: DataCache) -> _Finding:
    def first_file() -> DataFile:
        train, validation = find_all_sources(data, cache, model.cache_dir, model.token)
        return (train or validation)[0]

    if not (repo := hub_id(data.dataset_name)):
        return _recognized(first_file(), data)
    # Remembered, so that a cached data set starts promptly, and with no network.
    key = digest(repo, data.dataset_config_name, data.dataset_revision, list(TASKS))
    with cache.entry(f"task-{key}.json") as memo:
        if not cache.is_fresh(memo):
            source = first_file()
            if isinstance(source, HubFile) and (source.streamed or source.download_folder()):
                if not network.hub_answers(repo, "dataset"):
                    return DEFAULT_TASK, None
                source = replace(source, streamed=True)  # its first row needs no download
            write_json(memo, _recognized(source, data))
        task, note = json.loads(memo.read_bytes())
    return task, note


def _recognized(source: DataFile, data: DataSettings) -> _Finding:
    for name in TASKS:
        if found := task_named(name).recognizes(source, data):
            if found.is_chosen:
                return name, f"{source.name}: {found.reason}, so this run uses --task {name}."
            return DEFAULT_TASK, f"{source.name}: {found.reason}."
    return DEFAULT_TASK, None
