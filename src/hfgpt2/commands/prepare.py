"""`hfgpt2 prepare`: tokenize once, into train.bin and val.bin."""

import json
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.fields import flag
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.sources.flags import parse_sections

logger = logging.getLogger(__name__)

_DESCRIPTION = "Tokenize text once, into train.bin and val.bin as nanoGPT reads them."
_FOR_TRAINING = ("block_size", "packing", "max_train_samples", "max_eval_samples")


@dataclass(frozen=True)
class OutputSettings:
    """Output"""

    output_dir: str | None = flag(None, "the folder for the token files")
    overwrite_output_dir: bool = flag(False, "replace token files of other data")
    json: bool = flag(False, "print the counts as JSON")


def main(argv: list[str]) -> None:
    output, data, model = parse_sections(
        argv, "hfgpt2 prepare", _DESCRIPTION, OutputSettings, DataSettings, ModelSettings
    )
    if not output.output_dir:
        raise UserError("--output_dir: it is missing. Name the folder for train.bin and val.bin.")
    if data.is_sample:
        raise UserError("There is no data to prepare. Add --train_file or --dataset_name.")
    for name in _FOR_TRAINING:
        if getattr(data, name) != getattr(DataSettings, name):
            logger.info("--%s does not change the token files. Give it to hfgpt2 train.", name)

    from hfgpt2.data.store.prepared import prepare

    folder = user_path(output.output_dir)
    has_own_tokenizer = bool(data.train_tokenizer or model.add_tokens)
    files = prepare(
        data,
        _tokenizer(data, model),
        folder,
        overwrite=output.overwrite_output_dir,
        save_tokenizer=has_own_tokenizer,
        cache_dir=model.cache_dir,
        token=model.token,
    )
    if output.json:
        print(json.dumps(files, indent=2))
        return
    for name, sidecar in files.items():
        documents = f"{sidecar['documents']:,} documents, " if sidecar["documents"] else ""
        megabytes = (folder / name).stat().st_size / 1e6
        print(f"{folder / name}: {documents}{sidecar['tokens']:,} tokens, {megabytes:,.1f} MB")
    logger.info("To train on them: %s", _train_command(folder, data, model, has_own_tokenizer))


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
