"""Resolve train's settings once: flag beats recipe, which beats the ZeRO JSON, then defaults."""

import dataclasses
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfgpt2.compat.deepspeed_config import JsonSchedule
from hfgpt2.compat.deepspeed_setup import prepare_deepspeed
from hfgpt2.notes import without_notes
from hfgpt2.parallel.launcher import place
from hfgpt2.settings import hardware
from hfgpt2.settings.checks import FLAT_THEN_DECAYING, check_combinations, check_ranges
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.hub import HubSettings
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.lora import LoraSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.optimizers import MUON, check_muon, check_optimizer
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.pipeline import check_pipeline, fit_engine_to_pipeline, replica_count
from hfgpt2.settings.run import RunSettings, SaveSettings
from hfgpt2.settings.sharding import Sharding
from hfgpt2.settings.shipped import shipped
from hfgpt2.settings.sources import accelerate_launch, spellings
from hfgpt2.settings.sources.flags import build_section
from hfgpt2.settings.sources.precedence import SECRETS, Layers
from hfgpt2.settings.sources.recipe import read_recipe
from hfgpt2.settings.sources.zero_json import ZeroJson, batch_literals, read_zero_json
from hfgpt2.settings.task import DEFAULT_TASK, TaskSettings, check_task, task_defaults
from hfgpt2.settings.train_flags import (
    TRAINER_HEADING,
    parse_command_line,
    train_flags,
    typed_flags,
)
from hfgpt2.settings.trainer import TrainerSettings
from hfgpt2.settings.zero_engine import check_schedule, engine_config, shards_nothing

logger = logging.getLogger(__name__)

_RUN_TYPES = {"baseline": "baseline", "optimized": "zero2"}
_PLAIN_PIPELINE = '{"zero_optimization": {"stage": 1, "reduce_bucket_size": 10000000}}'
# What a flag brings with it, whatever the task's defaults are.
_IMPLIED: dict[str, dict[str, object]] = {
    "early_stopping_patience": {"load_best_model_at_end": True},
    "sample_steps": {"sample_tokens": RunSettings.sample_tokens},
}
_USUAL_DECAY = {"num_decay_steps": 0.2}  # Transformers has no default, and takes no share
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
    trainer: TrainerSettings
    origins: dict[str, str]  # where each value that is not a default came from
    output_dir: Path
    device_type: str
    precision: str  # never "auto"
    engine: dict[str, Any] | None  # DeepSpeed's config, to hand to it; we read `sharding`
    json_adam: str | None
    json_schedule: JsonSchedule | None
    task: TaskSettings = dataclasses.field(default_factory=TaskSettings)
    lora: LoraSettings = dataclasses.field(default_factory=LoraSettings)
    skips_engine: bool = False  # ZeRO's step runs on one GPU, without DeepSpeed's engine
    given: Mapping[str, object] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @property
    def teacher(self) -> ModelSettings | None:
        if not (name := self.task.teacher_name_or_path):
            return None
        own = self.model
        return ModelSettings(
            name, cache_dir=own.cache_dir, token=own.token, trust_remote_code=own.trust_remote_code
        )

    @property
    def sharding(self) -> Sharding | None:
        return Sharding.of(self.engine["zero_optimization"]) if self.engine else None

    @property
    def zero_stage(self) -> int | None:
        return sharding.stage if (sharding := self.sharding) else None

    @property
    def skips_overflows(self) -> bool:
        """Whether ZeRO makes no update from a gradient that is not finite."""
        checks_bf16 = self.engine and self.engine["bf16"].get("check_grad_overflow", True)
        return bool(self.engine and (checks_bf16 or self.precision != "bf16"))

    @property
    def engine_stage(self) -> int | None:
        """None where no engine runs."""
        return None if self.skips_engine else self.zero_stage

    def by_flag(self) -> dict[str, Any]:
        """Every value but the tokens."""
        values: dict[str, Any] = dict(self.trainer)
        sections = (self.run, self.model, self.data, self.kernels, self.save, self.hub)
        for section in (*sections, self.task, self.lora):
            values |= dataclasses.asdict(section)
        values |= {"precision": self.precision, "output_dir": str(self.output_dir)}
        return {name: value for name, value in values.items() if name not in SECRETS}


def resolve(given: Mapping[str, object], *, machine: hardware.Machine | None = None) -> Settings:
    """From flag names and their values, for this launch unless another machine is given."""
    return _resolved(_expanded(typed_flags(given)), machine)


def resolve_settings(
    argv: list[str],
    prog: str = "hfgpt2 train",
    *,
    machine: hardware.Machine | None = None,
    extra: type | None = None,
) -> Settings:
    """From a command line. `extra` is a section of more flags to let pass."""
    return resolve(parse_command_line(argv, prog, extra), machine=machine)


def with_changes(
    settings: Settings, changes: Mapping[str, object], origin: str, without: Collection[str] = ()
) -> Settings:
    """What this launch would have had with these flags too, and without those, even from its
    recipe. Its notes are not made again."""
    with without_notes():
        given = dict(settings.given)
        if without and given.pop("recipe", None):
            given = _expanded(read_recipe(settings.run.recipe or "", train_flags())) | given
        kept = {name: value for name, value in given.items() if name not in without}
        changed = _resolved(kept | typed_flags(changes), None)
    return dataclasses.replace(changed, origins=changed.origins | dict.fromkeys(changes, origin))


def _resolved(given: dict[str, Any], machine: hardware.Machine | None) -> Settings:
    world_size = machine.world_size if machine else place().world_size
    layers = Layers()
    values = layers.values
    layers.fill("flag", given)
    if "recipe" in values:
        layers.fill("recipe", _expanded(read_recipe(values["recipe"], train_flags())))
    layers.fill(accelerate_launch.ORIGIN, accelerate_launch.accelerate_flags())
    check_ranges(values)
    zero = _fill_from_json(layers, world_size)
    for name in filter(values.get, _IMPLIED):
        layers.fill(name, _IMPLIED[name], announce=False)
    layers.fill("task", task_defaults(values), announce=False)
    check_ranges(values)
    if build_section(DataSettings, values).is_sample:
        unused = {"max_steps"} if "time_budget" in values else set()
        limits = {name: value for name, value in _SAMPLE_LIMITS.items() if name not in unused}
        layers.fill(SAMPLE_ORIGIN, limits, announce=False)

    trainer = _trainer_settings(values)
    if not trainer.do_train:
        zero = _for_evaluation_alone(layers, zero)
    run, model = build_section(RunSettings, values), build_section(ModelSettings, values)
    data, kernels = build_section(DataSettings, values), build_section(KernelSettings, values)
    save, hub = build_section(SaveSettings, values), build_section(HubSettings, values)
    task, lora = build_section(TaskSettings, values), build_section(LoraSettings, values)
    own_device_type = hardware.device_type(values.get("use_cpu", False))
    if machine is None:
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
    if trainer.do_train:
        stage = engine["zero_optimization"]["stage"] if engine else None
        check_optimizer(trainer.optim, stage, save.save_only_model)
    if trainer.do_train and trainer.optim == MUON:
        check_muon(
            *(values.get("optim_args"), engine["zero_optimization"] if engine else {}),
            lora_rank=lora.lora_rank,
            from_scratch=model.from_scratch,
        )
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
        given=given,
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


def _trainer_settings(values: dict[str, Any]) -> TrainerSettings:
    trainer = {
        name: values.get(name, flag.default)
        for name, flag in train_flags().items()
        if flag.heading == TRAINER_HEADING and name not in ("bf16", "fp16")
    }
    if "optim" not in values:
        is_fused = build_section(KernelSettings, values).fused_kernels
        trainer["optim"] = "adamw_torch_fused" if is_fused else "adamw_torch"
    if trainer["lr_scheduler_type"] == FLAT_THEN_DECAYING:
        trainer["lr_scheduler_kwargs"] = _USUAL_DECAY | (trainer["lr_scheduler_kwargs"] or {})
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
    return TrainerSettings.of(trainer)


def _unless_flag(
    zero: ZeroJson | None, field: str, block: str, flag: str, values: dict[str, Any]
) -> Any:
    if zero is None or getattr(zero, field) is None:
        return None
    if flag in values:
        logger.warning("--%s %s wins over the %s of %s.", flag, values[flag], block, zero.name)
        return None
    return getattr(zero, field)


def _checked_schedule(zero: ZeroJson | None, values: dict[str, Any]) -> JsonSchedule | None:
    schedule = _unless_flag(zero, "schedule", "scheduler", "lr_scheduler_type", values)
    if zero and schedule:
        check_schedule(zero.name, schedule)
    return schedule


def _default_output_dir(values: dict[str, Any], trainer: TrainerSettings) -> Path:
    """Named after the run, so that a second experiment does not meet the first one's folder."""
    model = values.get("model_name_or_path") or values.get("model_type") or "gpt2"
    files = values.get("train_file") or values.get("validation_file") or ("sample",)
    parts = [Path(model).name, Path(values.get("dataset_name") or files[0]).name.partition(".")[0]]
    if values.get("run_type") == "baseline" or Path(values.get("deepspeed", "")).stem == "baseline":
        parts.append("baseline")
    if values.get("task", DEFAULT_TASK) != DEFAULT_TASK:
        parts.append(values["task"])
    if values.get("teacher_name_or_path"):
        parts.append("distilled")
    if values.get("lora_rank"):
        parts.append("lora")
    if not trainer.do_train:
        parts.append("eval")
    return Path("output", re.sub(r"[^\w.]+", "-", "-".join(parts)).strip("-."))
