"""The steps from logits to losses and metrics that several tasks share."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.errors import Diverged, UserError
from hfgpt2.kernels.loss import IGNORED, LARGEST_LOSS
from hfgpt2.models.fast.forward import BORDERS, HEAD_FUNCTION, HeadFunction
from hfgpt2.tasks.base import Model


def unwrapped(model: Model) -> PreTrainedModel:
    return cast(PreTrainedModel, getattr(model, "module", model))


def model_output(model: Model, batch: MicroBatch) -> ModelOutput:
    return model(**{key: value for key, value in batch.items() if key != "labels"}, use_cache=False)


def trunk_inputs(batch: MicroBatch) -> MicroBatch:
    return {name: batch[name] for name in ("input_ids", "position_ids", BORDERS) if name in batch}


def head_result(model: Model, batch: MicroBatch, function: HeadFunction) -> torch.Tensor:
    """Of a model with the chunked loss."""
    return model(**trunk_inputs(batch), use_cache=False, **{HEAD_FUNCTION: function}).loss


def balancing_loss(model: Model, output: ModelOutput) -> torch.Tensor | float:
    """What a mixture of experts adds to its own mean loss."""
    if (balancing := getattr(output, "aux_loss", None)) is None:
        return 0.0
    return unwrapped(model).config.router_aux_loss_coef * balancing


def output_at(model: Model, batch: MicroBatch, chosen: torch.Tensor) -> ModelOutput:
    """A stock model's head sees the `chosen` positions alone, as one row. The whole model is still
    what is called, since ZeRO and DDP wrap that call."""

    def keep_chosen(_module: object, _inputs: object, output: ModelOutput) -> None:
        output["last_hidden_state"] = output["last_hidden_state"][chosen][None]

    with unwrapped(model).base_model.register_forward_hook(keep_chosen):
        return model_output(model, batch)


def summed_loss(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
    return F.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), reduction="sum", label_smoothing=smoothing
    )


def token_sums(total: torch.Tensor, guesses: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The summed loss, the count of right guesses, and the count of targets."""
    sums = (total, (guesses == targets).sum(), (targets != IGNORED).sum())
    return torch.stack([value.double() for value in sums])


def token_metrics(total: float, correct: float, targets: float) -> dict[str, Any]:
    from hfgpt2.tasks.accuracy import TokenAccuracy  # slow to import, and not every run needs it

    if not targets:
        raise UserError("--validation_file: it has no token to predict. Give more text.")
    loss = finite_loss(total / targets)
    metric = TokenAccuracy(keep_in_memory=True)
    accuracy = metric.compute(correct=[int(correct)], targets=[int(targets)])["accuracy"]
    return {
        "eval_loss": loss,
        "eval_perplexity": math.exp(loss),
        "eval_accuracy": accuracy,
        "eval_tokens": int(targets),
    }


def finite_loss(loss: float) -> float:
    if not loss < LARGEST_LOSS:
        raise Diverged(
            f"the validation loss is {loss:.4g}: the model has diverged, and was not saved. "
            "Lower --learning_rate, or use --precision fp32."
        )
    return loss
