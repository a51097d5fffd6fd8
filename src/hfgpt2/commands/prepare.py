"""`hfgpt2 prepare`: tokenize once, into train.bin and val.bin."""

import json
import logging
import shlex
from pathlib import Path
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.prepare import OutputSettings
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.sources.flags import build_section
from hfgpt2.settings.task import TaskSettings, implied_task, refuse_other_tasks_flags
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_FOR_TRAINING = ("packing", "start_token", "max_train_samples", "max_eval_samples")


def main(argv: list[str]) -> None:
    given = usages.prepare().read(argv)
    output, data = build_section(OutputSettings, given), build_section(DataSettings, given)
    model = build_section(ModelSettings, given)
    if not output.output_dir:
        raise UserError("--output_dir: it is missing. Name the folder for train.bin and val.bin.")
    if data.is_sample:
        raise UserError("There is no data to prepare. Add --train_file or --dataset_name.")
    if data.data_weights:
        raise UserError(
            "--data_weights: prepare joins its files into one. Prepare each source into a folder "
            "of its own, and give those and the weights to hfgpt2 train."
        )
    for name in _FOR_TRAINING:
        if getattr(data, name) != getattr(DataSettings, name):
            logger.info("--%s does not change the token files. Give it to hfgpt2 train.", name)

    from hfgpt2.data.store.prepared import Preparation
    from hfgpt2.tasks.base import task_named

    task, tokenizer = _task(given, data, model), _tokenizer(data, model)
    size, folder = len(tokenizer), user_path(output.output_dir)
    task_named(task.task).fit_tokenizer(task, tokenizer)
    has_own_tokenizer = bool(data.train_tokenizer or model.add_tokens or len(tokenizer) > size)
    job = Preparation(
        *(data, tokenizer, folder),
        overwrite=output.overwrite_output_dir,
        save_tokenizer=has_own_tokenizer,
        cache_dir=model.cache_dir,
        token=model.token,
    )
    files = task_named(task.task).prepare(task, job)
    if output.json:
        print(json.dumps(files, indent=2))
        return
    for name, sidecar in files.items():
        unit = "row" if "rows" in sidecar else "document"
        documents = f"{counted(sidecar['documents'], unit)}, " if sidecar["documents"] else ""
        megabytes = (folder / name).stat().st_size / 1e6
        tokens = counted(sidecar["tokens"], "token")
        print(f"{folder / name}: {documents}{tokens}, {megabytes:,.1f} MB")
    logger.info("To train on them: %s", _train_command(folder, data, model, has_own_tokenizer))


def _task(given: dict[str, Any], data: DataSettings, model: ModelSettings) -> TaskSettings:
    """As in `hfgpt2 train`, flags or rows choose a task that is not named."""
    from hfgpt2.tasks.choosing import chosen_task

    values = implied_task(given) | given
    values["task"] = values.get("task") or chosen_task(data, model)
    task = build_section(TaskSettings, values)
    refuse_other_tasks_flags(task, given)
    return task


def _tokenizer(data: DataSettings, model: ModelSettings) -> Any:
    if not data.train_tokenizer:
        from hfgpt2.models.tokenizers import load_tokenizer

        return load_tokenizer(model)
    if model.tokenizer_name or model.model_name_or_path:
        raise UserError(
            "--train_tokenizer: it makes a new tokenizer, for a new model. Drop it, or drop "
            "--tokenizer_name and --model_name_or_path."
        )
    from hfgpt2.data.store.tokenizer_training import train_tokenizer

    tokenizer = train_tokenizer(data, cache_dir=model.cache_dir, token=model.token)
    tokenizer.add_tokens(list(model.add_tokens))
    return tokenizer


def _train_command(
    folder: Path, data: DataSettings, model: ModelSettings, has_own_tokenizer: bool
) -> str:
    named = {
        "dataset_name": str(folder),
        "model_type": "gpt2" if data.train_tokenizer else None,
        "model_name_or_path": model.model_name_or_path,
        "tokenizer_name": str(folder) if has_own_tokenizer else model.tokenizer_name,
    }
    words = [word for name, value in named.items() if value for word in (f"--{name}", value)]
    return shlex.join(["hfgpt2", "train", *words])
