"""What is learned: the loss and the score of one micro-batch."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from hfgpt2.kernels.loss import IGNORED, next_tokens
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.heads import labels_of
from hfgpt2.settings.resolve import Settings
from hfgpt2.training.inputs import Inputs
from hfgpt2.training.metrics import label_metrics, token_metrics

Batch = dict[str, torch.Tensor]
Count = int | torch.Tensor  # at least 1


class Task(Protocol):
    def loss(self, model: Any, batch: Batch, global_targets: Count) -> torch.Tensor:
        """This micro-batch's share of the mean loss over the global batch."""

    def tokens(self, batch: Batch) -> int:
        """What counts towards tokens/s."""

    def score(self, model: Any, batch: Batch) -> torch.Tensor:
        """Figures in float64 that add up over micro-batches and ranks."""

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        """What those figures come to, "eval_loss" among them."""


@dataclass(frozen=True)
class CausalLM:
    """Next-token prediction. The loss is computed here or in our own kernel, because Trainer
    divides GPT-2's by the count of labels rather than of targets, which is one fewer a row."""

    fused_loss: bool
    label_smoothing: float = 0.0

    def loss(self, model: Any, batch: Batch, global_targets: Count) -> torch.Tensor:
        if self.fused_loss:
            return model(**batch, use_cache=False, num_items_in_batch=global_targets).loss
        output, targets = _forward(model, batch), next_tokens(batch["labels"])
        total = _summed_loss(output.logits, targets, self.label_smoothing)
        if (balancing := getattr(output, "aux_loss", None)) is not None:
            # A mixture of experts adds this to its own loss.
            weight = getattr(model, "module", model).config.router_aux_loss_coef
            total = total + weight * balancing * (targets != IGNORED).sum()
        return total / global_targets

    def tokens(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def score(self, model: Any, batch: Batch) -> torch.Tensor:
        targets = next_tokens(batch["labels"])
        if self.fused_loss:
            output = model(**batch, use_cache=False, num_items_in_batch=1)
            total, guesses = output.loss, output.predictions
        else:
            logits = _forward(model, batch).logits
            total, guesses = _summed_loss(logits, targets, 0.0), logits.argmax(-1)
        return _token_sums(total, guesses, targets)

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        return token_metrics(*sums)


@dataclass(frozen=True)
class MaskedLM:
    label_smoothing: float = 0.0

    def loss(self, model: Any, batch: Batch, global_targets: Count) -> torch.Tensor:
        logits, targets = _masked_logits(model, batch)
        return _summed_loss(logits, targets, self.label_smoothing) / global_targets

    def tokens(self, batch: Batch) -> int:
        return int(batch["attention_mask"][(batch["labels"] != IGNORED).any(1)].sum())

    def score(self, model: Any, batch: Batch) -> torch.Tensor:
        logits, targets = _masked_logits(model, batch)
        return _token_sums(_summed_loss(logits, targets, 0.0), logits.argmax(-1), targets)

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        return token_metrics(*sums)


@dataclass(frozen=True)
class Classification:
    labels: list[str]
    label_smoothing: float = 0.0

    def loss(self, model: Any, batch: Batch, global_targets: Count) -> torch.Tensor:
        logits = _forward(model, batch).logits
        return _summed_loss(logits, batch["labels"], self.label_smoothing) / global_targets

    def tokens(self, batch: Batch) -> int:
        return int(batch["attention_mask"][batch["labels"] != IGNORED].sum())

    def score(self, model: Any, batch: Batch) -> torch.Tensor:
        """The summed loss, and then the confusion matrix row by row."""
        logits, targets, size = _forward(model, batch).logits, batch["labels"], len(self.labels)
        cells = (targets * size + logits.argmax(-1))[targets != IGNORED]
        total = _summed_loss(logits, targets, 0.0).double()
        return torch.cat([total[None], cells.bincount(minlength=size**2).double()])

    def metrics(self, sums: list[float]) -> dict[str, Any]:
        return label_metrics(sums[0], sums[1:], self.labels)


def make_task(settings: Settings, inputs: Inputs, kernels: KernelChoice) -> Task:
    smoothing = settings.trainer.label_smoothing_factor
    if settings.task.task == "classification":
        return Classification(labels_of(inputs.config), smoothing)
    if settings.task.task == "mlm":
        return MaskedLM(smoothing)
    return CausalLM(kernels.fused_loss, smoothing)


def _masked_logits(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The head sees the masked positions alone, as one row. The whole model is still what is
    called, since ZeRO and DDP wrap that call."""
    chosen = batch["labels"] != IGNORED
    chosen[0, 0] = True  # a filler must run the head too, in step with the other ranks

    def keep_chosen(_module: Any, _inputs: Any, output: Any) -> None:
        output["last_hidden_state"] = output["last_hidden_state"][chosen][None]

    with getattr(model, "module", model).base_model.register_forward_hook(keep_chosen):
        return _forward(model, batch).logits[0], batch["labels"][chosen]


def _token_sums(total: torch.Tensor, guesses: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The summed loss, the count of right guesses, and the count of targets."""
    sums = (total, (guesses == targets).sum(), (targets != IGNORED).sum())
    return torch.stack([value.double() for value in sums])


def _forward(model: Any, batch: Batch) -> Any:
    return model(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False)


def _summed_loss(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
    return F.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), reduction="sum", label_smoothing=smoothing
    )
