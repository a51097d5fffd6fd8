"""What a pipeline asks of the other settings."""

import logging
from collections.abc import Mapping
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.settings.task import DEFAULT_TASK, rules_of

logger = logging.getLogger(__name__)


def replica_count(world_size: int, stages: int) -> int:
    """How many copies of the model the ranks hold."""
    if stages < 1:
        raise UserError(f"--pipeline_stages: {stages} is too few. Give 2 or more, or 1 for none.")
    if world_size % stages:
        raise UserError(
            f"--pipeline_stages {stages}: each stage needs a rank, and this launch has "
            f"{world_size}. Launch {stages} or a multiple, as in `deepspeed --num_gpus {stages}`, "
            "or give --pipeline_stages 1."
        )
    return world_size // stages


def stage_in_pipeline(name: str, asked: int) -> int:
    reasons = {
        0: "at stage 0 DeepSpeed's pipeline would clip by the first stage's gradient norm alone",
        2: "a pipeline needs whole gradients until its last micro-batch",
        3: "the pipeline splits the weights by layer, and DeepSpeed cannot shard them as well",
    }
    if asked in reasons:
        logger.warning("%s: using ZeRO stage 1, not %d: %s.", name, asked, reasons[asked])
    return 1


def fit_engine_to_pipeline(name: str, engine: dict[str, Any]) -> None:
    # With either of these, ZeRO takes the tied embedding's gradient before the stages sum it.
    if engine["zero_optimization"].get("overlap_comm"):
        logger.warning("%s: overlap_comm is off: a pipeline reduces after its last stage.", name)
    engine["zero_optimization"]["overlap_comm"] = False
    if engine.pop("data_types", None):
        logger.warning("%s: dropped data_types, which would untie the embeddings.", name)
    for key in ("wall_clock_breakdown", "flops_profiler"):
        if engine.pop(key, None):
            logger.warning("%s: dropped %s: its timers fail in DeepSpeed's pipeline.", name, key)


def check_pipeline(values: Mapping[str, Any], stages: int) -> None:
    task = values.get("task", DEFAULT_TASK)
    for flag, is_set in {
        f"--task {task}": not rules_of(task).fits_pipeline,
        "--lora_rank": values.get("lora_rank"),
        "--teacher_name_or_path": values.get("teacher_name_or_path"),
    }.items():
        if is_set:
            raise UserError(
                f"--pipeline_stages {stages} cannot be combined with {flag}. To split the model, "
                "use --deepspeed zero3 instead."
            )
    if values.get("gradient_accumulation_steps", 1) < stages:
        logger.warning(
            "with fewer micro-batches a step than stages, each stage mostly waits. Raise "
            "--gradient_accumulation_steps to %d or more.",
            4 * stages,
        )
