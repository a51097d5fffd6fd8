"""The flags of `train`, and the two ways to give them: as a command line, or as Python values."""

import dataclasses
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from transformers import TrainingArguments

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.hub import HubSettings
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.lora import LoraSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.optimizers import OWN_OPTIMIZERS
from hfgpt2.settings.run import RunSettings, SaveSettings
from hfgpt2.settings.sources import spellings
from hfgpt2.settings.sources.flags import Flag, flags_of, read_flags, typed_values
from hfgpt2.settings.task import TaskSettings

_DESCRIPTION = "Fine-tune or pre-train a model. After a crash, run the same command again."
# With a plainer text where the flag's own is Trainer's.
_MOST_USED = {
    "model_name_or_path": "",
    "train_file": "",
    "dataset_name": "",
    "output_dir": "",
    "deepspeed": "",
    "recipe": "",
    "auto_fit": "",
    "per_device_train_batch_size": "blocks in a micro-batch; lower it if memory runs out",
    "gradient_accumulation_steps": "micro-batches in a step",
    "block_size": "",
    "learning_rate": "at the schedule's peak",
    "num_train_epochs": "passes over the data",
    "time_budget": "",
    "task": "",
    "push_to_hub": "",
}
_SECTIONS = (
    *(RunSettings, ModelSettings, DataSettings, KernelSettings, SaveSettings, HubSettings),
    *(TaskSettings, LoraSettings),
)
TRAINER_HEADING = "Trainer"


@cache
def train_flags() -> dict[str, Flag]:
    flags = {name: flag for section in _SECTIONS for name, flag in flags_of(section).items()}
    for name, flag in flags_of(TrainingArguments, TRAINER_HEADING).items():
        flags.setdefault(name, flag)
    changes: dict[str, dict[str, Any]] = {
        "deepspeed": {"bare": ""},
        "resume_from_checkpoint": {"bare": "true"},
        "include_num_input_tokens_seen": {"bare": "all"},
        "debug": {"many": False},
        "optim": {"choices": (*flags["optim"].choices, *OWN_OPTIMIZERS)},
    }
    for name, change in changes.items():
        flags[name] = dataclasses.replace(flags[name], **change)
    for alias, name in spellings.ALIASES.items():
        flags[alias] = dataclasses.replace(flags[name], name=alias, help=None, heading=None)
    for name in (*spellings.NO_EFFECT, *spellings.REFUSED):
        flags[name] = Flag(name, object, bare="true")
    return flags | spellings.TRANSLATED


def parse_command_line(
    argv: list[str], prog: str = "hfgpt2 train", extra: type | None = None
) -> dict[str, object]:
    """The flags that were given, by name. `extra` is a section of more flags to let pass."""
    own = flags_of(extra) if extra else {}
    most_used = dict.fromkeys(own, "") | _MOST_USED
    if len(argv) == 1 and argv[0].lower().endswith((".json", ".yaml", ".yml")):
        argv = ["--recipe", *argv]  # the Transformers script takes a lone file of arguments
    given = read_flags(argv, own | train_flags(), prog, _DESCRIPTION, most_used)
    return {name: value for name, value in given.items() if name not in own}


def typed_flags(given: Mapping[str, object]) -> dict[str, Any]:
    """As in Transformers, a ZeRO JSON may also be a dict, and a dtype PyTorch's own."""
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
    return typed_values(values, train_flags())
