"""The flags of `train`, and the two ways to give them: as a command line, or as Python values."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.hub import HubSettings
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.lora import LoraSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.optimizers import OWN_OPTIMIZERS
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.run import RunSettings, SaveSettings
from hfgpt2.settings.shipped import shipped
from hfgpt2.settings.sources import spellings
from hfgpt2.settings.sources.command_line import Usage, all_flags, model_first
from hfgpt2.settings.sources.flags import Flag, flags_of, typed_values
from hfgpt2.settings.task import TaskSettings
from hfgpt2.settings.trainer_help import outlined_trainer_flags

_DESCRIPTION = (
    "Fine-tune or pre-train a model. After a crash, run the same command again. The first word "
    "may name the model, or a recipe."
)
_MOST_USED = """
    model_name_or_path train_file validation_file dataset_name output_dir deepspeed recipe auto_fit
    per_device_train_batch_size gradient_accumulation_steps block_size learning_rate
    num_train_epochs max_steps time_budget eval_steps lora_rank task push_to_hub"""
_SECTIONS = (
    *(RunSettings, ModelSettings, DataSettings, KernelSettings, SaveSettings, HubSettings),
    *(TaskSettings, LoraSettings),
)
TRAINER_HEADING = "Trainer"
_MODEL_MARKS = ("config.json", "adapter_config.json")


@cache
def train_flags() -> dict[str, Flag]:
    """With the types and defaults of the installed TrainingArguments."""
    from transformers import TrainingArguments

    return _beside_ours(flags_of(TrainingArguments, TRAINER_HEADING))


@cache
def _outlined_flags() -> dict[str, Flag]:
    """The same names, for help and suggestions, without loading PyTorch."""
    return _beside_ours(trainers) if (trainers := outlined_trainer_flags()) else train_flags()


def _beside_ours(trainers: Mapping[str, Flag]) -> dict[str, Flag]:
    flags = all_flags(*_SECTIONS)
    for name, flag in trainers.items():
        flags.setdefault(name, flag)
    changes: dict[str, dict[str, Any]] = {
        "deepspeed": {"bare": ""},
        "resume_from_checkpoint": {"bare": "true"},
        "include_num_input_tokens_seen": {"bare": "all"},
        "debug": {"many": False},
    }
    if optimizers := flags["optim"].choices:
        changes["optim"] = {"choices": (*optimizers, *OWN_OPTIMIZERS)}
    for name, change in changes.items():
        flags[name] = dataclasses.replace(flags[name], **change)
    for alias, name in spellings.ALIASES.items():
        flags[alias] = dataclasses.replace(flags[name], name=alias, help=None, heading=None)
    for name in (*spellings.NO_EFFECT, *spellings.REFUSED):
        flags[name] = Flag(name, object, bare="true")
    return flags | spellings.TRANSLATED


def train_usage(
    prog: str = "hfgpt2 train",
    description: str = _DESCRIPTION,
    extra: type | None = None,
    most_used: Sequence[str] = tuple(_MOST_USED.split()),
) -> Usage:
    """Of `train`, or of a command that takes its flags and those of the section `extra`."""
    own = flags_of(extra) if extra else {}
    first = [*own, *most_used]
    return Usage(prog, description, own | _outlined_flags(), first, name_first_word, train_flags)


def name_lone_file(argv: list[str]) -> list[str]:
    """`plan` and `tune` take a file or a pipe that is their only word as a recipe, whatever its
    ending."""
    if len(argv) == 1 and (path := user_path(argv[0])).exists() and not path.is_dir():
        return ["--recipe", *argv]
    return argv


def name_first_word(argv: list[str]) -> list[str]:
    """A first word that is no flag names a recipe or the model."""
    if not argv or argv[0].startswith("-"):
        return argv
    word, path = argv[0], user_path(argv[0])
    if word.lower().endswith((".json", ".yaml", ".yml")):
        return ["--recipe", *argv]  # the Transformers script takes a lone file of arguments
    if word not in shipped("recipe") and path.is_file():
        raise UserError(
            f"{word}: a first word without a flag names the model or a YAML recipe, and this is "
            "another file. Put --train_file before it if it is the data, or else --recipe."
        )
    if word in shipped("recipe") and argv[1:] and any((path / n).exists() for n in _MODEL_MARKS):
        raise UserError(
            f"{word}: this is both a model's folder and a shipped recipe. Put "
            "--model_name_or_path or --recipe before it."
        )
    return ["--recipe", *argv] if word in shipped("recipe") else model_first(argv)


def parse_command_line(
    argv: list[str], prog: str = "hfgpt2 train", extra: type | None = None
) -> dict[str, object]:
    """The flags that were given, by name. `extra` is a section of more flags to let pass."""
    own = flags_of(extra) if extra else {}
    given = train_usage(prog, extra=extra).read(argv)
    return {name: value for name, value in given.items() if name not in own}


def typed_flags(given: Mapping[str, object]) -> dict[str, Any]:
    """As in Transformers, a ZeRO JSON may also be a dict, and a dtype PyTorch's own."""
    import torch

    values = dict(given)
    for name, value in given.items():
        if isinstance(value, torch.dtype):
            values[name] = str(value).removeprefix("torch.")
        elif spellings.ALIASES.get(name, name) == "deepspeed" and isinstance(value, dict):
            try:
                values[name] = json.dumps(value)
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"--{name}: this is no JSON: {error}. Correct it.") from None
        elif name == "deepspeed" and isinstance(value, bool):
            raise UserError(f"--deepspeed: {value} names no ZeRO JSON. Give zero2, none or a path.")
    return typed_values(values, train_flags(), ("train_data", "validation_data"))
