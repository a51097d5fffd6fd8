"""Fit stored tensors to a model: by name, and by size where it has grown."""

import logging
import re
from functools import partial

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hfgpt2.errors import UserError
from hfgpt2.models.families import name_in_files
from hfgpt2.models.heads import is_new_head
from hfgpt2.models.sources import Source
from hfgpt2.models.weights.files import Stored, StoredTensor
from hfgpt2.models.weights.positions import stretch
from hfgpt2.wording import counted

log = logging.getLogger(__name__)


class Places:
    """The model's name for each stored one. Tied weights share the first of their names."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._prefix = f"{model.base_model_prefix}."
        self._trunk = {name for name, _ in model.base_model.named_children()}
        first: dict[torch.Tensor, str] = {}
        self._names = {
            name: first.setdefault(slot, name)
            for name, slot in model.state_dict(keep_vars=True).items()
        }
        self._names |= {name_in_files(name, model.config): to for name, to in self._names.items()}

    def of(self, stored_name: str) -> str | None:
        name = re.sub(r"(?<=LayerNorm\.)gamma$", "weight", stored_name)
        name = re.sub(r"(?<=LayerNorm\.)beta$", "bias", name)
        spellings = (stored_name, name, self._prefix + name, name.removeprefix(self._prefix))
        return next((self._names[each] for each in spellings if each in self._names), None)

    def is_in_trunk(self, stored_name: str) -> bool:
        return stored_name.removeprefix(self._prefix).partition(".")[0] in self._trunk


def is_old_mask(name: str) -> bool:
    """Old checkpoints store their causal masks among the weights."""
    return name.endswith(("masked_bias", ".attn.bias", ".attention.bias"))


def by_model_names(stored: Stored, model: PreTrainedModel, source: Source) -> Stored:
    places, unused = Places(model), []
    placed: Stored = {}
    for stored_name, tensor in stored.items():
        if (name := places.of(stored_name)) is None:
            unused.append(stored_name)
        elif name in placed and not torch.equal(placed[name].read(), tensor.read()):
            raise UserError(
                f"{source}: its config ties two weights to {name}, but they are stored with "
                "different values. Set tie_word_embeddings to false in its config.json."
            )
        else:
            placed[name] = tensor
    # Computed now, or never used.
    needless = ("position_ids", "inv_freq", "EncDecAttention.relative_attention_bias.weight")
    unused = sorted(name for name in unused if not (is_old_mask(name) or name.endswith(needless)))
    if lost := [name for name in unused if places.is_in_trunk(name)]:
        log.warning(
            "%s: %s unused, such as %s.",
            source,
            counted(len(lost), "stored weight goes", "stored weights go"),
            lost[0],
        )
    elif unused:
        log.info("%s: the head that has %s is not needed here.", source, unused[0])
    return placed


def fitted(
    stored: Stored,
    model: PreTrainedModel,
    was: PreTrainedConfig,
    source: Source,
    new_head: bool = True,
) -> Stored:
    """`was` describes the stored model. What the result lacks is a new head."""
    config, result, absent = model.config, {}, []
    positions = getattr(was, "max_position_embeddings", None)
    parameters = dict(model.named_parameters())
    for name, slot in model.state_dict(keep_vars=True).items():
        tensor, shape = stored.get(name), tuple(slot.shape)
        if tensor and tensor.shape == shape:
            result[name] = tensor
        elif tensor and name.endswith("wpe.weight") and tensor.shape == (positions, *shape[1:]):
            result[name] = StoredTensor(shape, partial(_stretched, tensor, shape[0]))
        elif tensor and _has_new_tokens(tensor.shape, shape, was.vocab_size, config.vocab_size):
            result[name] = StoredTensor(shape, partial(_with_mean_rows, tensor, shape[0]))
        elif name in parameters and not (new_head and is_new_head(name, config)):
            absent.append(name)
    if absent:
        raise UserError(
            f"{source}: {len(absent)} of the model's weights, such as {min(absent)}, would start "
            "random, being missing or of another shape. Use the config they were saved with."
        )
    if new := sorted(parameters.keys() - result.keys()):
        log.info("The head is new, and starts random: %s.", ", ".join(new))
    return result


def _has_new_tokens(old: tuple[int, ...], new: tuple[int, ...], before: int, after: int) -> bool:
    return before < after and (old, new) == ((before, *new[1:]), (after, *new[1:]))


def _stretched(tensor: StoredTensor, count: int) -> torch.Tensor:
    return stretch(tensor.read(), count)


def _with_mean_rows(tensor: StoredTensor, count: int) -> torch.Tensor:
    """GPT-2's logits sit near -100, so a random row, with a logit near 0, would take all the
    probability. The mean row gets the mean logit."""
    rows = tensor.read()
    return torch.cat([rows, rows.mean(0).expand(count - len(rows), *rows.shape[1:])])
