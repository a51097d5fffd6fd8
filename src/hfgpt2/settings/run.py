"""The flags of `train` that are ours, or whose meaning we widen."""

import re
from dataclasses import dataclass
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag

_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


@dataclass(frozen=True)
class RunSettings:
    """Run"""

    output_dir: str | None = flag(None, "where the model goes; by default output/MODEL-DATA")
    overwrite_output_dir: bool = flag(False, "replace a run that had other settings")
    deepspeed: str | None = flag(
        None,
        "a ZeRO JSON, or a shipped one: baseline, zero1, zero2, zero2_offload, zero3, "
        "zero3_offload, zero3_nvme, pipeline; none sets aside a recipe's",
    )
    nvme_path: str | None = flag(None, "a folder on a fast local disk, for --deepspeed zero3_nvme")
    auto_fit: bool = flag(False, "use the fastest settings that fit, with the same global batch")
    pipeline_stages: int = flag(1, "split the model's layers over this many ranks")
    run_type: Literal["baseline", "optimized"] | None = flag(None, "pick a shipped ZeRO JSON")
    recipe: str | None = flag(None, "a YAML file whose keys are flag names, or a shipped one")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = flag(
        "fp32", "auto is bf16 where the hardware has it, fp16 on older GPUs, else fp32"
    )
    time_budget: str | None = flag(None, "fit the run into this time: 12h, 90m, 1h30m, 12:00:00")
    prompt: str = flag("", "how a sample begins, or what it answers", verbatim=True)
    sample_tokens: int = flag(40, "the length of a sample; 0 for none after training")
    sample_stops_at_end: bool = flag(
        True, "end a sample at the end-of-text token; false always writes all of --sample_tokens"
    )
    sample_steps: float | None = flag(
        None, "steps between samples during training, or a share of the run if below 1"
    )
    json: bool = flag(False, "print the results as JSON")
    keep_deepspeed_engine: bool = flag(
        False, "run ZeRO 1 or 2 on DeepSpeed's engine even on one GPU, where it shards nothing"
    )

    @property
    def budget_seconds(self) -> float | None:
        return None if self.time_budget is None else duration_seconds(self.time_budget)

    def __post_init__(self) -> None:
        if self.budget_seconds == 0:
            raise UserError("--time_budget: must be longer than zero.")


@dataclass(frozen=True)
class SaveSettings:
    """Checkpoints"""

    save_strategy: Literal["time", "steps", "epoch", "best", "no"] = flag(
        "time", "when to save; --save_steps alone means steps"
    )
    save_minutes: float = flag(30.0, "minutes between checkpoints")
    save_steps: float = flag(500, "steps between checkpoints, or a share of the run if below 1")
    save_total_limit: int | None = flag(
        None, "how many to keep; by default two when saving by time, else all"
    )
    save_only_model: bool = flag(False, "leave out the optimizer: a third of the size")
    load_best_model_at_end: bool = flag(False, "end with the weights that evaluated best")
    early_stopping_patience: int | None = flag(
        None, "stop after so many evaluations in a row with no new best, and keep the best weights"
    )
    resume_from_checkpoint: str | None = flag(
        None, "a checkpoint, or false to start again; by default the newest whole one"
    )

    @property
    def keep(self) -> int | None:
        if self.save_total_limit is None:
            return 2 if self.save_strategy == "time" else None
        return self.save_total_limit or None

    @property
    def restart(self) -> bool:
        return (self.resume_from_checkpoint or "").lower() in ("false", "no")

    @property
    def named_checkpoint(self) -> str | None:
        name = self.resume_from_checkpoint or ""
        return None if self.restart or name.lower() in ("", "true", "yes", "none") else name


def duration_seconds(text: str) -> float:
    compact = text.lower().replace(" ", "")
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", compact):
        compact = "{}h{}m{}s".format(*clock.groups())
    part = r"(\d+(?:\.\d+)?)(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)"
    if not re.fullmatch(f"(?:{part})+", compact):
        raise UserError(
            f"--time_budget: cannot read {text!r} as a time. Give units, as in 12h, 90m or 1h30m."
        )
    return sum(float(size) * _UNIT_SECONDS[unit[0]] for size, unit in re.findall(part, compact))
