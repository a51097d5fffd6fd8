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

    output_dir: str | None = flag(
        None,
        "the folder for the model, its checkpoints and its results; by default output/MODEL-DATA",
    )
    overwrite_output_dir: bool = flag(
        False,
        "replace a run with other settings in that folder; a run with the same settings resumes "
        "anyway",
    )
    deepspeed: str | None = flag(
        None,
        "a DeepSpeed JSON file, or the name of a shipped one: baseline, zero1, zero2, "
        "zero2_offload, zero3, zero3_offload, zero3_nvme or pipeline; none turns off the one that "
        "a recipe names",
    )
    nvme_path: str | None = flag(None, "a folder on a fast local disk, for --deepspeed zero3_nvme")
    auto_fit: bool = flag(
        False,
        "choose the fastest micro-batch, checkpointing and ZeRO stage that fit in memory, and "
        "keep the global batch",
    )
    pipeline_stages: int = flag(1, "split the model's layers over this many devices")
    run_type: Literal["baseline", "optimized"] | None = flag(
        None, "baseline stands for --deepspeed baseline, and optimized for --deepspeed zero2"
    )
    recipe: str | None = flag(
        None,
        "a YAML file whose keys are flag names, or the name of a shipped one; flags override it",
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = flag(
        "fp32",
        "the precision to compute in; auto is bf16 where the hardware has it, fp16 on older GPUs, "
        "and otherwise fp32. The shipped ZeRO JSONs, other than baseline, make auto the default",
    )
    time_budget: str | None = flag(
        None,
        "choose the number of steps so that the run ends within this time, such as 12h, 90m, "
        "1h30m or 12:00:00",
    )
    prompt: str = flag(
        "",
        "the prompt of the sample text that the model writes after training; a backslash in it is "
        "kept as it is",
        verbatim=True,
    )
    sample_tokens: int = flag(
        40,
        "the most tokens in a sample; 0 writes no sample, and is the default of every task but clm",
    )
    sample_stops_at_end: bool = flag(
        True, "end a sample at the end-of-text token; false always writes all of --sample_tokens"
    )
    sample_steps: float | None = flag(
        None, "also write a sample every so many steps, or a share of the run if below 1"
    )
    json: bool = flag(False, "print the results as JSON")
    keep_deepspeed_engine: bool = flag(
        False,
        "use DeepSpeed's engine for ZeRO stage 1 or 2 even on one GPU, where there is nothing to "
        "shard and a run otherwise skips it",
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
        "time",
        "save a checkpoint by time, by steps, after each epoch, at each best evaluation, or only "
        "when the run is stopped (no). A classifier saves after each epoch unless told otherwise",
    )
    save_minutes: float = flag(30.0, "minutes between checkpoints, when saving by time")
    save_steps: float = flag(
        500,
        "steps between checkpoints, or a share of the run if below 1; giving it implies "
        "--save_strategy steps",
    )
    save_total_limit: int | None = flag(
        None, "how many checkpoints to keep; by default two when saving by time, and otherwise all"
    )
    save_only_model: bool = flag(
        False,
        "leave the optimizer out of checkpoints, which are then a third of the size; a resumed "
        "run starts the optimizer afresh",
    )
    load_best_model_at_end: bool = flag(
        False, "save the weights of the best evaluation as the final model"
    )
    early_stopping_patience: int | None = flag(
        None,
        "stop after this many evaluations in a row without a new best, and keep the best weights",
    )
    resume_from_checkpoint: str | None = flag(
        None,
        "the checkpoint folder to resume from, or false to start again; by default the newest "
        "complete checkpoint in --output_dir",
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
