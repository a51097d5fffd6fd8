"""A small model of a config's architecture and options, and its loss on one small batch."""

import copy
import re
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from hfgpt2.kernels import trial
from hfgpt2.kernels.documents import Documents
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.models import families
from hfgpt2.models.sources import quiet

# Several attention tiles, a ragged last one, and a vocabulary that needs padding.
ROWS, LENGTH, VOCABULARY = 2, 136, 211
_WINDOW, _SECOND_DOCUMENT = 48, 53
_MOST_WEIGHTS = 100_000_000
_RANDOM = re.compile(r"drop(out)?(_prob|_rate)?$|jitter")
_REACH = re.compile(r"(window|window_size|attention_chunk_size)$")
_PART_OF_A_HEAD = re.compile(r"^(rotary_dim|linear_\w+_head_dim)$")
_INNER_WIDTH = re.compile(r"(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|n_inner)$")


def stand_in(
    config: PreTrainedConfig, head_size: int, random: torch.Generator, *, all_layers: bool = False
) -> PreTrainedModel:
    """Narrow, with dropout off and windows that a short row outgrows. Without `all_layers`, which
    only a listed family can do without, it has two: one with a window where the config has any."""
    small = copy.deepcopy(config)
    small.update(_changes(config, head_size) | ({} if all_layers else _two_layers(config)))
    # The class itself, because the Auto classes would shard the stand-in under ZeRO-3.
    build = MODEL_FOR_CAUSAL_LM_MAPPING[type(small)]
    small._attn_implementation = "eager"
    with quiet():
        if not families.family_of(config):
            with torch.device("meta"):
                if build(small).num_parameters() > _MOST_WEIGHTS:
                    raise trial.Rejected("no small model of its kind can be built to check it")
        model = build(small)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Larger than a real initialization, so that attention is far from uniform.
            is_gain = weight.ndim == 1 and name.endswith("weight") and bool(weight.all())
            weight.normal_(float(is_gain), 0.7 * small.hidden_size**-0.5, generator=random)
            if "q_proj" in name and families.has_own_blocks(config):
                # GPT-Neo does not scale its scores, and large ones round badly enough in bf16 to
                # come near the tolerance.
                weight.mul_(head_size**-0.5)
    return model.train()


def _changes(config: PreTrainedConfig, head_size: int) -> dict[str, object]:
    values, shared = vars(config), families.key_value_heads(config)
    is_grouped = shared < config.num_attention_heads
    heads = 6 if is_grouped and shared > 1 else 2
    changes: dict[str, object] = {
        "hidden_size": heads * head_size,
        "num_attention_heads": heads,
        "vocab_size": VOCABULARY,
        **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None},
    }
    if not getattr(config, "rope_parameters", None):
        changes["max_position_embeddings"] = LENGTH
    present = {
        "head_dim": head_size,
        "num_key_value_heads": min(shared, 2),
        "word_embed_proj_dim": heads * head_size,
        "add_cross_attention": False,
    }
    if values.get("word_embed_proj_dim", config.hidden_size) != config.hidden_size:
        present["word_embed_proj_dim"] = head_size
    changes |= {name: value for name, value in present.items() if values.get(name) is not None}
    for name, value in values.items():
        if type(value) is float and _RANDOM.search(name):
            changes[name] = 0.0
        elif type(value) is int and _REACH.search(name):
            changes[name] = min(value, _WINDOW)
        elif type(value) is int and value > 0 and _INNER_WIDTH.search(name):
            changes[name] = head_size if name.startswith("moe") else 2 * heads * head_size
        elif type(value) is int and _PART_OF_A_HEAD.search(name):
            changes[name] = min(value, head_size // 2)
        elif type(value) is int and "vocab_size" in name and value < config.vocab_size:
            changes[name] = VOCABULARY - 7
    return changes


def _two_layers(config: PreTrainedConfig) -> dict[str, object]:
    changes: dict[str, object] = {"num_hidden_layers": 2}
    if hasattr(config, "attention_layers"):
        changes["attention_layers"] = ["global", "local"]
    if kinds := sorted(set(getattr(config, "layer_types", None) or ())):
        changes["layer_types"] = [kinds[0], kinds[-1]]
    return changes


def small_batch(isolated: bool, random: torch.Generator) -> dict[str, Tensor]:
    input_ids = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=random)
    batch = {"input_ids": input_ids, "labels": input_ids.clone()}
    batch["labels"][0, -5:] = IGNORED
    if isolated:
        batch["position_ids"] = torch.arange(LENGTH).repeat(ROWS, 1)
        batch["position_ids"][-1, _SECOND_DOCUMENT:] -= _SECOND_DOCUMENT
    return batch


def fused_outcome(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return _outcome(model, model(**batch, use_cache=False).loss, batch)


def logits_outcome(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    return _outcome(model, model(**inputs, use_cache=False).logits, batch)


def plain_outcome(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """With each document in a call of its own, so that nothing can pass between them."""
    if "position_ids" not in batch:
        return logits_outcome(model, batch)
    ids = batch["input_ids"]
    borders = [0, *accumulate(Documents.of(ids, batch["position_ids"]).lengths)]
    documents = (ids.flatten()[None, start:end] for start, end in pairwise(borders))
    logits = torch.cat([model(input_ids=each, use_cache=False).logits for each in documents], 1)
    return _outcome(model, logits.view(*ids.shape, -1), batch)


def _outcome(model: nn.Module, result: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """The loss and the gradients, from the loss or from the logits."""
    loss = result
    if result.ndim:
        logits = result[:, :-1].flatten(0, 1).float()
        loss = nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten())
    scale = 1024  # keeps fp16 gradients from underflowing
    (loss * scale).backward()
    outcome = {"the loss": loss.detach()}
    for path, layer in model.named_modules():
        own = {n: w.grad for n, w in layer.named_parameters(recurse=False) if w.grad is not None}
        if own:
            # A bias goes with its weight, since the gradient of the keys' bias is only rounding.
            joined = torch.cat([gradient.flatten() for gradient in own.values()])
            outcome[f"the gradient of {path}.{next(iter(own))}"] = joined.float() / scale
    return outcome
