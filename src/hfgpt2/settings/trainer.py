"""The flags that we take over from TrainingArguments, with their names, help and defaults."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

Strategy = Literal["no", "steps", "epoch"]


@dataclass(frozen=True, eq=False)
class TrainerSettings(Mapping[str, object]):
    """A field for each value that we read ourselves. As a mapping, it has all of Trainer's."""

    do_train: bool
    do_eval: bool
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    gradient_accumulation_steps: int
    num_train_epochs: float
    max_steps: int  # -1 goes by epochs
    seed: int
    data_seed: int | None
    train_sampling_strategy: str
    dataloader_drop_last: bool

    optim: str
    learning_rate: float
    lr_scheduler_type: str
    lr_scheduler_kwargs: dict[str, object] | None
    weight_decay: float
    max_grad_norm: float
    label_smoothing_factor: float

    eval_strategy: Strategy
    eval_steps: float | None
    metric_for_best_model: str | None
    greater_is_better: bool | None
    logging_strategy: Strategy
    logging_steps: float
    report_to: tuple[str, ...] | str
    disable_tqdm: bool | None

    ddp_backend: str | None
    ddp_timeout: int

    passed_on: Mapping[str, object] = field(default_factory=dict)  # only Trainer reads these

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        own = {name: values.get(name) for name in _OWN}
        return cls(**own, passed_on={k: v for k, v in values.items() if k not in own})  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> object:
        return getattr(self, name) if name in _OWN else self.passed_on[name]

    def __iter__(self) -> Iterator[str]:
        return iter((*_OWN, *self.passed_on))

    def __len__(self) -> int:
        return len(_OWN) + len(self.passed_on)

    def __or__(self, changes: Mapping[str, object]) -> Self:
        return self.of({**self, **changes})


_OWN = [each.name for each in fields(TrainerSettings) if each.name != "passed_on"]
