"""Train without dropout."""

from torch import nn
from transformers import PreTrainedModel


def turn_off_dropout(model: PreTrainedModel) -> None:
    """Architectures keep their rates in layers, in attributes, or in the model's copy of the
    config. Evaluation mode would turn checkpointing off too."""
    for owner in (model.config, *model.modules()):
        if isinstance(owner, nn.Dropout):
            owner.p = 0.0
        for name, rate in list(vars(owner).items()):
            if isinstance(rate, float) and "drop" in name:
                setattr(owner, name, 0.0)
