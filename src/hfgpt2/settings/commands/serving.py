"""The flags that `eval`, `generate`, `chat` and `predict` share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_type_hints

from hfgpt2.errors import UserError
from hfgpt2.settings.commands.generation import SamplingSettings
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.fields import flag
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.sources.command_line import Usage, all_flags, model_first
from hfgpt2.settings.sources.flags import build_section, flags_of, typed_values
from hfgpt2.settings.sources.spellings import GENERATION_FLAGS, PRECISIONS, translate_generation

MODEL_HELP = "the model, as a Hub name, a run's folder, a checkpoint or an adapter; by default gpt2"
_HELP = {
    "model_name_or_path": MODEL_HELP,
    "model_type": "the architecture, if the model's config does not name it",
    "config_name": "a config to use in place of the model's",
    "dtype": "another way to give --precision",
}
_FOR_TRAINING: dict[type, tuple[str, ...]] = {
    ModelSettings: ("config_overrides", "add_tokens", "max_positions"),
    DataSettings: ("max_train_samples", "train_tokenizer"),
    KernelSettings: ("checkpointing", "torch_compile"),
}


@dataclass(frozen=True)
class ServingSettings:
    """Running the model"""

    precision: Literal["auto", "bf16", "fp16", "fp32"] = flag(
        "fp32",
        "the precision to compute in; auto is bf16 where the hardware has it, fp16 on older GPUs, "
        "and otherwise fp32",
    )
    mp_size: int = flag(
        1,
        "split the model over this many devices (tensor parallelism); start at least as many "
        "processes with a launcher",
    )
    use_cpu: bool = flag(False, "run on the CPU although there is a GPU")
    json: bool = flag(False, "print the results as JSON")

    def __post_init__(self) -> None:
        if self.mp_size < 1:
            raise UserError(f"--mp_size: {self.mp_size} is too small. Give at least 1.")


def serving_usage(
    prog: str,
    description: str,
    *sections: type,
    most_used: Sequence[str] = (),
    without: Collection[str] = (),
) -> Usage:
    """Without the flags that only make or train a model."""
    flags = {
        name: declared
        for section in sections
        for name, declared in flags_of(section).items()
        if name not in _FOR_TRAINING.get(section, ()) and name not in without
    }
    if SamplingSettings in sections:
        flags |= GENERATION_FLAGS
    helps = {name: text for name, text in _HELP.items() if name in flags}
    return Usage(prog, description, flags, most_used, model_first).reworded(**helps)


def read_translated(usage: Usage, argv: list[str]) -> dict[str, Any]:
    """The flags that were given, under our names."""
    given = translate_generation(usage.read(argv))
    if precision := PRECISIONS.get(str(given.pop("dtype", ""))):
        given.setdefault("precision", precision)
    return given


def read_serving(
    argv: list[str],
    prog: str,
    description: str,
    *sections: type,
    most_used: Mapping[str, str] | None = None,
    without: Collection[str] = (),
) -> dict[str, Any]:
    """`most_used` has another help text for each of those flags, or "" for its own."""
    first = most_used or {}
    usage = serving_usage(prog, description, *sections, most_used=[*first], without=without)
    helps = {name: text for name, text in first.items() if text}
    return read_translated(usage.reworded(**helps), argv)


def parse_serving(
    argv: list[str],
    prog: str,
    description: str,
    *sections: type,
    most_used: Mapping[str, str] | None = None,
) -> list[Any]:
    """One instance of each section."""
    given = read_serving(argv, prog, description, *sections, most_used=most_used)
    return [build_section(section, given) for section in sections]


def from_keywords(given: Mapping[str, object], keywords: type, *sections: type) -> list[Any]:
    """The same from Python, where the TypedDict `keywords` names the flags that may be given."""
    declared = all_flags(*sections)
    values = typed_values(given, {name: declared[name] for name in get_type_hints(keywords)})
    return [build_section(section, values) for section in sections]
