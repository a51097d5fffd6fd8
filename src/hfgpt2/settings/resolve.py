"""Resolve train's settings once: flag beats recipe, which beats the ZeRO JSON, then defaults."""

import dataclasses
import logging
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hfgpt2.compat.deepspeed_setup import prepare_deepspeed
from hfgpt2.parallel.launcher import place
from hfgpt2.settings import hardware
from hfgpt2.settings.checks import check_combinations, check_ranges, check_task
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.hub import HubSettings
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.lora import LoraSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.optimizers import OWN_OPTIMIZERS, check_optimizer
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.pipeline import check_pipeline, fit_engine_to_pipeline, replica_count
from hfgpt2.settings.run import RunSettings, SaveSettings
from hfgpt2.settings.shipped import shipped
from hfgpt2.settings.sources import accelerate_launch, spellings
from hfgpt2.settings.sources.flags import Flag, build_section, flags_of, read_flags
from hfgpt2.settings.sources.precedence import SECRETS, Layers
from hfgpt2.settings.sources.recipe import read_recipe
from hfgpt2.settings.sources.zero_json import ZeroJson, batch_literals, read_zero_json
from hfgpt2.settings.task import TaskSettings, task_defaults
from hfgpt2.settings.zero_engine import check_schedule, engine_config, shards_nothing

logger = logging.getLogger(__name__)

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
_TRAINER_HEADING = "Trainer"
_RUN_TYPES = {"baseline": "baseline", "optimized": "zero2"}
_PLAIN_PIPELINE = '{"zero_optimization": {"stage": 1, "reduce_bucket_size": 10000000}}'
SAMPLE_ORIGIN = "sample"
# A few minutes on two cores.
_SAMPLE_LIMITS = {
    "max_steps": 30,
    "block_size": 256,
    "per_device_train_batch_size": 2,
    "max_eval_samples": 16,
    "prompt": "The for statement is used to",
}


@dataclass(frozen=True)
class Settings:
    run: RunSettings
    model: ModelSettings
    data: DataSettings
    kernels: KernelSettings
    save: SaveSettings
    hub: HubSettings
    trainer: dict[str, Any]  # every other TrainingArguments value
    origins: dict[str, str]  # where each value that is not a default came from
    output_dir: Path
    device_type: str
    precision: str  # never "auto"
    engine: dict[str, Any] | None  # DeepSpeed's config
    json_adam: str | None
    json_schedule: dict[str, Any] | None
    task: TaskSettings = dataclasses.field(default_factory=TaskSettings)
    lora: LoraSettings = dataclasses.field(default_factory=LoraSettings)
    skips_engine: bool = False  # ZeRO's step runs on one GPU, without DeepSpeed's engine

    @property
    def zero_stage(self) -> int | None:
        return self.engine["zero_optimization"]["stage"] if self.engine else None

    @property
    def engine_stage(self) -> int | None:
        """None where no engine runs."""
        return None if self.skips_engine else self.zero_stage

    def by_flag(self) -> dict[str, Any]:
        """Every value but the tokens."""
        values = dict(self.trainer)
        sections = (self.run, self.model, self.data, self.kernels, self.save, self.hub)
        for section in (*sections, self.task, self.lora):
            values |= dataclasses.asdict(section)
        values |= {"precision": self.precision, "output_dir": str(self.output_dir)}
        return {name: value for name, value in values.items() if name not in SECRETS}


@cache
def train_flags() -> dict[str, Flag]:
    flags = {name: flag for section in _SECTIONS for name, flag in flags_of(section).items()}
    for name, flag in flags_of(TrainingArguments, _TRAINER_HEADING).items():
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


def resolve_settings(
    argv: list[str],
    prog: str = "hfgpt2 train",
    *,
    machine: hardware.Machine | None = None,
    extra: type | None = None,
) -> Settings:
    """For this launch, unless another machine is given. `extra` is more flags to let pass."""
    own_flags = flags_of(extra) if extra else {}
    flags, most_used = own_flags | train_flags(), dict.fromkeys(own_flags, "") | _MOST_USED
    world_size = machine.world_size if machine else place().world_size
    if len(argv) == 1 and argv[0].lower().endswith((".json", ".yaml", ".yml")):
        argv = ["--recipe", *argv]  # the Transformers script takes a lone file of arguments
    layers = Layers()
    values = layers.values
    layers.fill("flag", _expanded(read_flags(argv, flags, prog, _DESCRIPTION, most_used)))
    if "recipe" in values:
        layers.fill("recipe", _expanded(read_recipe(values["recipe"], flags)))
    layers.fill(accelerate_launch.ORIGIN, accelerate_launch.accelerate_flags())
    check_ranges(values)
    zero = _fill_from_json(layers, world_size)
    layers.fill("task", task_defaults(values), announce=False)
    check_ranges(values)
    if build_section(DataSettings, values).is_sample:
        unused = {"max_steps"} if "time_budget" in values else set()
        limits = {name: value for name, value in _SAMPLE_LIMITS.items() if name not in unused}
        layers.fill(SAMPLE_ORIGIN, limits, announce=False)

    trainer = _trainer_values(values)
    if not trainer["do_train"]:
        zero = _for_evaluation_alone(layers, zero)
    run, model, data, kernels, save, hub, task, lora = (build_section(s, values) for s in _SECTIONS)
    own_device_type = hardware.device_type(values.get("use_cpu", False))
    if not values.get("hardware"):  # a plan for other cards does not need these
        hardware.check_cards(own_device_type, place().local_size)
    device_type = machine.device_type if machine else own_device_type
    ruled_out = {name for name in ("bf16", "fp16") if values.get(name) is False}
    if run.precision != "auto":
        ruled_out = {name for name in ruled_out if layers.origins[name] != "JSON"}
    precision = hardware.usable_precision(
        run.precision, device_type, ruled_out, machine, on_deepspeed=bool(zero)
    )
    check_combinations(trainer, run, data, save, hub, layers.origins)
    check_task(task, data, trainer, layers.origins)
    if run.pipeline_stages != 1:
        replica_count(world_size, run.pipeline_stages)
        check_pipeline(values, run.pipeline_stages)

    engine = None
    if zero:
        prepare_deepspeed(own_device_type)
        engine = engine_config(zero, precision, trainer, run.pipeline_stages)
        if run.pipeline_stages > 1:
            fit_engine_to_pipeline(zero.name, engine)
    if trainer["do_train"]:
        check_optimizer(trainer["optim"], engine["zero_optimization"]["stage"] if engine else None)
    may_skip_engine = kernels.fused_kernels and not run.keep_deepspeed_engine
    return Settings(
        *(run, model, data, kernels, save, hub),
        trainer=trainer,
        origins=layers.origins,
        output_dir=user_path(run.output_dir or _default_output_dir(values, trainer)),
        device_type=device_type,
        precision=precision,
        engine=engine,
        json_adam=_unless_flag(zero, "adam", "optimizer", "optim", values),
        json_schedule=_checked_schedule(zero, values),
        task=task,
        lora=lora,
        skips_engine=bool(
            engine and may_skip_engine and shards_nothing(engine, device_type, world_size)
        ),
    )


def _expanded(given: dict[str, Any]) -> dict[str, Any]:
    values = spellings.translate(given)
    if "run_type" in values:
        values.setdefault("deepspeed", _RUN_TYPES[values["run_type"]])
    return values


def _fill_from_json(layers: Layers, world_size: int) -> ZeroJson | None:
    values, flags = layers.values, train_flags()
    if values.get("deepspeed", "").lower() == "none":
        del values["deepspeed"]
    if values.get("pipeline_stages", 1) > 1 and not values.get("deepspeed"):
        return read_zero_json(_PLAIN_PIPELINE, flags)
    if not values.get("deepspeed"):
        return None
    zero = read_zero_json(values["deepspeed"], flags)
    layers.fill("JSON", zero.literals)
    if _trains(values):
        replicas = max(1, world_size // max(1, values.get("pipeline_stages", 1)))
        layers.fill("JSON", batch_literals(zero, values, replicas))
    if (preset := _RUN_TYPES.get(values.get("run_type", ""))) and preset != zero.name:
        layers.fill("run_type", read_zero_json(str(shipped("deepspeed")[preset]), flags).literals)
    return zero


def _trains(values: dict[str, Any]) -> bool:
    return values.get("do_train", not values.get("do_eval"))


def _for_evaluation_alone(layers: Layers, zero: ZeroJson | None) -> ZeroJson | None:
    """A JSON describes training. Of it, only stage 3's sharded weights serve an evaluation."""
    values = layers.values
    if (
        layers.origins.get("precision") in ("JSON", "run_type")
        and values.pop("precision") != "fp32"
    ):
        logger.warning("evaluating alone runs in fp32, whatever the JSON says: see --precision.")
    if values.pop("pipeline_stages", 1) > 1:
        logger.warning("evaluating alone runs without a pipeline.")
    sharding = zero.engine.get("zero_optimization") if zero else None
    if isinstance(sharding, dict) and str(sharding.get("stage")) == "3":
        sharding.pop("offload_optimizer", None)
        return zero
    if zero:
        logger.warning("evaluating alone has no optimizer to shard, so it runs without ZeRO.")
    return None


def _trainer_values(values: dict[str, Any]) -> dict[str, Any]:
    trainer = {
        name: values.get(name, flag.default)
        for name, flag in train_flags().items()
        if flag.heading == _TRAINER_HEADING and name not in ("bf16", "fp16")
    }
    if "optim" not in values:
        is_fused = build_section(KernelSettings, values).fused_kernels
        trainer["optim"] = "adamw_torch_fused" if is_fused else "adamw_torch"
    if "eval_steps" in values and "eval_strategy" not in values:
        trainer["eval_strategy"] = "steps"
    if trainer["eval_strategy"] == "steps" and not trainer["eval_steps"]:
        trainer["eval_steps"] = trainer["logging_steps"]
    if "per_device_eval_batch_size" not in values:
        # Trainer's 8 can run out of memory where a smaller training batch fits.
        trainer["per_device_eval_batch_size"] = trainer["per_device_train_batch_size"]
    trainer["do_train"] = _trains(values)
    trainer["do_eval"] = trainer["eval_strategy"] != "no" or values.get(
        "do_eval", not values.get("do_train")
    )
    return trainer


def _unless_flag(
    zero: ZeroJson | None, field: str, block: str, flag: str, values: dict[str, Any]
) -> Any:
    if zero is None or getattr(zero, field) is None:
        return None
    if flag in values:
        logger.warning("--%s %s wins over the %s of %s.", flag, values[flag], block, zero.name)
        return None
    return getattr(zero, field)


def _checked_schedule(zero: ZeroJson | None, values: dict[str, Any]) -> dict[str, Any] | None:
    schedule = _unless_flag(zero, "schedule", "scheduler", "lr_scheduler_type", values)
    if zero and schedule:
        check_schedule(zero.name, schedule)
    return schedule


def _default_output_dir(values: dict[str, Any], trainer: dict[str, Any]) -> Path:
    """Named after the run, so that a second experiment does not meet the first one's folder."""
    model = values.get("model_name_or_path") or values.get("model_type") or "gpt2"
    files = values.get("train_file") or values.get("validation_file") or ("sample",)
    parts = [Path(model).name, Path(values.get("dataset_name") or files[0]).name.partition(".")[0]]
    if values.get("run_type") == "baseline" or Path(values.get("deepspeed", "")).stem == "baseline":
        parts.append("baseline")
    if values.get("task", "clm") != "clm":
        parts.append(values["task"])
    if values.get("lora_rank"):
        parts.append("lora")
    if not trainer["do_train"]:
        parts.append("eval")
    return Path("output", re.sub(r"[^\w.]+", "-", "-".join(parts)).strip("-."))
