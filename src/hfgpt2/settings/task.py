"""What a run learns: the list of tasks, their flags, and what resolving settings asks of a task."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, TypeAlias

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.fields import flag
from hfgpt2.settings.trainer import TrainerSettings

logger = logging.getLogger(__name__)

# Each choice of --task, and its class in hfgpt2.tasks. By name, since that package builds on this.
TASKS = {
    "clm": "causal:CausalLM",
    "mlm": "masked:MaskedLM",
    "classification": "classification.task:Classification",
    "dpo": "dpo.task:PreferenceTuning",  # before sft, as pairs often come beside `messages`
    "sft": "sft.task:SupervisedTuning",
}
DEFAULT_TASK = "clm"
# Flags that choose a task where none is named.
_CHOOSING_FLAGS = {"beta": "dpo"} | dict.fromkeys(
    ("prompt_column", "completion_column", "chat_template", "train_on_prompt"), "sft"
)
TaskName: TypeAlias = Literal[*TASKS]  # type: ignore[valid-type]

DISTILL_FLAGS = ("distill_temperature", "distill_weight")
PAIR_HELP = "the column with the second text, for classifying pairs; by default text_b"


@dataclass(frozen=True)
class TaskSettings:
    """Task"""

    task: TaskName = flag(
        DEFAULT_TASK,
        "what to learn: the next token (clm), masked tokens (mlm), each row's label "
        "(classification), the answers to prompts (sft), or to prefer one answer to another "
        "(dpo). Without this flag, data with the columns of sft or dpo selects that task",
    )
    mlm_probability: float = flag(0.15, "for mlm, the share of tokens to mask")
    test_file: tuple[str, ...] = flag(
        (), "for classification, labelled rows to score the finished model on"
    )
    label_column: str | None = flag(
        None, "for classification, the column with the labels; by default label"
    )
    text_pair_column: str | None = flag(None, PAIR_HELP)
    prompt_column: str | None = flag(
        None,
        "for sft and dpo, the column with the prompts; by default a usual name, such as prompt or "
        "instruction",
    )
    completion_column: str | None = flag(
        None,
        "for sft, the column with the answers; by default a usual name, such as completion or "
        "output",
    )
    chat_template: str | None = flag(
        None,
        "for sft and dpo, how a conversation becomes text: plain, alpaca, chatml or a Jinja file; "
        "by default the model's own template, or else plain",
    )
    train_on_prompt: bool = flag(
        False, "for sft, compute the loss on the prompts as well as the answers"
    )
    beta: float = flag(
        0.1,
        "for dpo, how closely the model is kept to the one that it starts from; higher is closer",
    )
    teacher_name_or_path: str | None = flag(
        None, "distil from this model, which must have the same tokenizer"
    )
    distill_temperature: float = flag(
        1.0,
        "the softmax temperature of distillation; above 1, the teacher's unlikely tokens count "
        "for more",
    )
    distill_weight: float = flag(
        0.5, "the share of the loss that comes from the teacher; the rest comes from the data"
    )

    def __post_init__(self) -> None:
        if not 0 < self.mlm_probability <= 1:
            raise UserError(
                f"--mlm_probability: {self.mlm_probability:g} is out of range. Give a share above "
                "0 and up to 1, such as 0.15."
            )
        if not 0 < self.beta < math.inf:
            raise UserError(f"--beta: {self.beta:g} is out of range. Make it above 0, such as 0.1.")
        if not 0 < self.distill_temperature < math.inf:
            raise UserError(
                f"--distill_temperature: {self.distill_temperature:g} is out of range. Make it "
                "above 0, such as 2."
            )
        if not 0 < self.distill_weight <= 1:
            raise UserError(
                f"--distill_weight: {self.distill_weight:g} is out of range. Give a share above 0 "
                "and up to 1, such as 0.5."
            )
        if self.teacher_name_or_path is not None and not self.teacher_name_or_path.strip():
            raise UserError(
                "--teacher_name_or_path: the value is empty. Give one, or leave the flag out."
            )

    @property
    def rules(self) -> type["TaskRules"]:
        return rules_of(self.task)

    def identity(self) -> dict[str, Any]:
        """The values that make it another run, by flag. The columns count through the data."""
        names = (*self.rules.identity_flags, *(DISTILL_FLAGS if self.teacher_name_or_path else ()))
        own = {f"--{name}": getattr(self, name) for name in names}
        return {"--task": self.task} | own


class TaskRules:
    """The part of a task that bears on the settings. `tasks.base.Task` adds the rest."""

    own_flags: ClassVar[tuple[str, ...]] = ()  # which the other tasks refuse
    identity_flags: ClassVar[tuple[str, ...]] = ()  # of those, what resuming must keep
    best_model_metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "accuracy")
    fits_pipeline: ClassVar[bool] = False
    groups_by_length: ClassVar[bool] = False

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those that this task changes, given the values that are set so far."""
        return {}

    @classmethod
    def check(
        cls,
        task: TaskSettings,
        data: DataSettings,
        trainer: TrainerSettings,
        origins: Mapping[str, str],
    ) -> None:
        """Refuse what this task cannot do."""


def rules_of(name: str) -> type[TaskRules]:
    return resolve_name(f"hfgpt2.tasks.{TASKS[name]}")


def task_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    implied = implied_task(values)
    return implied | rules_of({**implied, **values}.get("task", DEFAULT_TASK)).defaults(values)


def implied_task(values: Mapping[str, Any]) -> dict[str, str]:
    return next(({"task": task} for name, task in _CHOOSING_FLAGS.items() if name in values), {})


def check_task(
    task: TaskSettings, data: DataSettings, trainer: Mapping[str, Any], origins: Mapping[str, str]
) -> None:
    trainer, rules = TrainerSettings.of(trainer), task.rules
    metric, known = trainer.metric_for_best_model, rules.best_model_metrics
    if metric and metric.removeprefix("eval_") not in known:
        raise UserError(f"--metric_for_best_model {metric}: use one of {', '.join(known)}.")
    rules.check(task, data, trainer, origins)
    refuse_other_tasks_flags(task, origins)
    _check_distilling(task, trainer, origins)
    is_grouped = trainer.train_sampling_strategy not in ("random", "sequential")
    if is_grouped and not rules.groups_by_length:
        logger.warning("--train_sampling_strategy: this task needs no grouping, so it is random.")


def _check_distilling(task: TaskSettings, trainer: TrainerSettings, given: Collection[str]) -> None:
    if not task.teacher_name_or_path:
        if name := next((name for name in DISTILL_FLAGS if name in given), None):
            raise UserError(f"--{name} needs a teacher. Add --teacher_name_or_path.")
    elif not trainer.do_train:
        raise UserError("--teacher_name_or_path: nothing is trained. Add --do_train, or drop it.")
    elif trainer.label_smoothing_factor:
        raise UserError(
            "--label_smoothing_factor: the teacher softens the targets already. Leave the flag out."
        )


def refuse_other_tasks_flags(task: TaskSettings, given: Collection[str]) -> None:
    for name in vars(task):
        if name in given and name not in ("task", *task.rules.own_flags):
            owners = (other for other in TASKS if name in rules_of(other).own_flags)
            owner = _CHOOSING_FLAGS.get(name) or next(owners)
            # Without the task, the run would quietly learn something else.
            raise UserError(f"--{name} belongs to --task {owner}. Add that, or leave the flag out.")


def refusal(task: TaskSettings, flag: str, reason: str) -> UserError:
    return UserError(f"--{flag}: --task {task.task} {reason}. Leave the flag out.")
