"""Describe a run: to the user before it starts, and in run.json."""

import dataclasses
import importlib.metadata
import logging
from collections.abc import Sequence
from typing import Any

from hfgpt2 import __version__
from hfgpt2.data.corpus import MixedSource
from hfgpt2.models.fast.apply import KernelChoice
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings import hardware
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.sources.precedence import show
from hfgpt2.storage.record import VERSION, RunRecord
from hfgpt2.tasks.base import Inputs, task_named
from hfgpt2.training.resume.identity import validation_mark
from hfgpt2.training.resume.start import Start
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_STEPS_OF_AN_OPEN_RUN = 1000  # to speak of, where the time budget alone decides
_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "datasets", "tokenizers")
_ALWAYS_SHOWN = """
    model_name_or_path output_dir precision block_size per_device_train_batch_size
    gradient_accumulation_steps learning_rate lr_scheduler_type warmup_steps optim weight_decay
    max_grad_norm seed save_strategy""".split()  # noqa: SIM905


def new_record(
    settings: Settings,
    inputs: Inputs,
    start: Start,
    kernels: KernelChoice,
    ranks: Ranks,
    step_limit: int | None,
) -> RunRecord:
    values: dict[str, Any] = settings.by_flag() | {"block_size": inputs.corpus.block_size}
    schedule = settings.json_schedule
    return {
        "version": VERSION,
        "status": "running",
        "libraries": {"hfgpt2": __version__}
        | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "settings": values,
        "origins": {name: origin for name, origin in settings.origins.items() if name in values},
        "base_model": settings.model.base_model,
        "teacher": settings.teacher.base_model if settings.teacher else None,
        "data": inputs.corpus.description,
        "kernels": dataclasses.asdict(kernels),
        "hardware": hardware.describe(ranks.device),
        "world_size": ranks.world_size,
        "global_batch": start.split.global_batch,
        "zero_stage": settings.zero_stage,
        "precision": settings.precision,
        "schedule": schedule["type"] if schedule else values["lr_scheduler_type"],
        "identity": start.identity,
        "validation": validation_mark(inputs.corpus) or start.record.get("validation"),
        "step_limit": step_limit,
        "budget_seconds": settings.run.budget_seconds,
        "steps": start.state.step,
    }


def announce(settings: Settings, record: RunRecord, kernels: KernelChoice, size: int) -> None:
    values: dict[str, Any] = record["settings"] | {"lr_scheduler_type": record["schedule"]}
    values["model_name_or_path"] = values["model_name_or_path"] or record["base_model"] or "(new)"
    origins = record["origins"] | ({"lr_scheduler_type": "JSON"} if settings.json_schedule else {})
    logger.info("Settings:")
    for name in dict.fromkeys([*_ALWAYS_SHOWN, *origins]):
        logger.info("  %-29s %-28s (%s)", name, show(values[name]), origins.get(name, "default"))
    stage, steps = record["zero_stage"], record["step_limit"]
    logger.info("Kernels: %s.", kernels.describe())
    if settings.skips_engine:
        logger.info(
            "One GPU has nothing to shard, so ZeRO's step runs without DeepSpeed's engine: the "
            "same maths, faster. --keep_deepspeed_engine keeps it."
        )
    logger.info(
        "Training %s parameters for %s, with a global batch of %d, on %d x %s, %s.",
        f"{size:,}",
        counted(steps, "step") if steps else f"as many steps as fit in {settings.run.time_budget}",
        *(record["global_batch"], record["world_size"], record["hardware"]),
        ("without DeepSpeed" if stage is None else f"at ZeRO stage {stage}")
        + (f", in {stages} pipeline stages" if (stages := values["pipeline_stages"]) > 1 else ""),
    )


def announce_mixture(settings: Settings, sources: Sequence[MixedSource], record: RunRecord) -> None:
    if not sources:
        return
    steps = record["step_limit"] or _STEPS_OF_AN_OPEN_RUN
    unit = "rows" if task_named(settings.task.task).learns_rows else "blocks"
    logger.info(
        "The mixture, in %s%s:", "" if record["step_limit"] else "each ", counted(steps, "step")
    )
    width = max(len(source.name) for source in sources)
    for source in sources:
        drawn = source.share * steps * record["global_batch"]
        seen = "from a stream"
        if not source.share:
            seen = "(it is only scored)"
        elif source.examples:
            about, passes = "about " * source.is_estimate, drawn / source.examples
            times = f"{passes:,.0f}" if passes >= 100 else f"{passes:.3g}"
            often = "once" if times == "1" else f"{times} times"
            seen = f"of {about}{source.examples:,}, so it is seen {about}{often}"
        logger.info(
            "  %-*s %5.1f%%  %s %s %s",
            *(width, source.name, 100 * source.share, f"{drawn:,.0f}", unit, seen),
        )
