"""What every task gives a run. To add one, subclass `Task` and list it in `settings/task.py`.

The class stands for the task before there is a model: its head, defaults, checks and data. An
instance, from `for_run`, computes the loss and the scores of micro-batches.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.order.mixture import Mixture
from hfgpt2.data.order.steps import BatchPlan, DrawnData, TrainData
from hfgpt2.data.read.columns import matching
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.store.prepared import Preparation, Sidecars, prepare_text
from hfgpt2.errors import UserError
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.heads import Head
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.task import TaskRules, TaskSettings, rules_of

Model = Any  # a stock model, whatever wraps it, or its bare forward pass
Count = int | torch.Tensor  # at least 1


@dataclass(frozen=True)
class Inputs:
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    corpus: Corpus


@dataclass(frozen=True)
class Preliminaries:
    """What a task may use once the ranks have met, and before the run's own model is loaded."""

    ranks: Ranks
    plan: BatchPlan
    step_limit: int | None
    # The model as it was at step 0, in the run's arithmetic. All ranks must ask for it together.
    starting_model: Callable[[], AbstractContextManager[Model]]
    starting_digest: Callable[[], str]  # of all that decides that model's outputs


class Card(NamedTuple):
    """How the model card presents the result."""

    title: str
    pipeline: str
    function: str
    call: str
    accuracy: str
    flags: tuple[str, ...] = ()  # the task's own that are safe to publish


class Recognition(NamedTuple):
    """What a task says of a file that it could learn from, when no task is named."""

    is_chosen: bool
    reason: str

    @classmethod
    def unless_text(cls, columns: Iterable[str], reason: str, instead: str) -> "Recognition":
        """A column of plain text wins over those of the task. `instead` says how to get these."""
        if matching(list(columns), None):
            return cls(False, f"its column 'text' is learned whole, as plain text. {instead}")
        return cls(True, reason)


class Task(TaskRules, ABC):
    head: ClassVar[Head]
    card: ClassVar[Card]
    # Whether an example is a row, and so mostly far shorter than a block. The data is then read
    # before the memory is planned, and its description has "longest_row".
    learns_rows: ClassVar[bool] = False
    sequences_in_a_row: ClassVar[int] = 1
    has_dropout: ClassVar[bool] = True

    @classmethod
    def recognizes(cls, source: DataFile, data: DataSettings) -> Recognition | None:
        return None

    @classmethod
    def fit_tokenizer(cls, task: TaskSettings, tokenizer: PreTrainedTokenizerBase) -> None:
        """Add the tokens that the model must be sized for."""

    @classmethod
    def prepare(cls, task: TaskSettings, job: Preparation) -> Sidecars:
        """Write the token files of `hfgpt2 prepare`, and return the JSON of each."""
        return prepare_text(job)

    @classmethod
    def card_for(cls, data: Mapping[str, object]) -> Card:
        """Given the description of a run's data."""
        return cls.card

    @classmethod
    @abstractmethod
    def load_data(
        cls, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> Corpus:
        """It may add to the tokenizer and the config what the saved model will need."""

    @classmethod
    def mix(cls, sources: Sequence[TrainData], shares: Sequence[float]) -> TrainData:
        """For --data_weights, given the training data of each source."""
        drawn = [source for source in sources if isinstance(source, DrawnData)]
        if len(drawn) < len(sources):
            raise UserError("--data_weights: this task cannot mix sources. Leave the flag out.")
        return Mixture(drawn, shares)

    @classmethod
    @abstractmethod
    def for_run(cls, settings: Settings, inputs: Inputs, kernels: KernelChoice) -> Self: ...

    def made_ready(self, settings: Settings, inputs: Inputs, given: Preliminaries) -> Self:
        """With whatever else its loss needs. Every rank calls this, also when a run resumes."""
        return self

    @abstractmethod
    def loss(self, model: Model, batch: MicroBatch, global_targets: Count) -> torch.Tensor:
        """This micro-batch's share of the mean loss over the global batch."""

    @abstractmethod
    def tokens(self, batch: MicroBatch) -> int:
        """What counts towards tokens/s."""

    @abstractmethod
    def score(self, model: Model, batch: MicroBatch) -> torch.Tensor:
        """Figures in float64 that add up over micro-batches and ranks."""

    @abstractmethod
    def metrics(self, sums: list[float]) -> dict[str, Any]:
        """What those figures come to, "eval_loss" among them."""


def task_named(name: str) -> type[Task]:
    return cast(type[Task], rules_of(name))


def make_task(settings: Settings, inputs: Inputs, kernels: KernelChoice) -> Task:
    return task_named(settings.task.task).for_run(settings, inputs, kernels)
