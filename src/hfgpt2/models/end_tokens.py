"""A saved model stops where its training put an end: at the tokenizer's end-of-text token."""

import copy
import logging
from collections.abc import Collection

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

log = logging.getLogger(__name__)


def end_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """A BERT vocabulary has only [SEP]."""
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def follow_end_token(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, given: Collection[str]
) -> None:
    """Many configs keep GPT-2's 50256 beside another vocabulary. The keys `given` stay."""
    end, stored = end_id(tokenizer), getattr(config, "eos_token_id", None)
    if end is None or "eos_token_id" in given or end in _listed(stored):
        return
    log.info("The model's eos_token_id is now %d, the tokenizer's, and not %s.", end, stored)
    config.eos_token_id = end
    begin = getattr(config, "bos_token_id", None)
    if "bos_token_id" not in given and begin not in (None, *tokenizer.all_special_ids):
        begins = (tokenizer.bos_token_id, tokenizer.cls_token_id, end)
        config.bos_token_id = next(id_ for id_ in begins if id_ is not None)


def with_end_token(
    generation: GenerationConfig, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> GenerationConfig:
    """Transformers' `generate` reads this one. Other ends that are special tokens still count."""
    end, ends = end_id(tokenizer), _listed(generation.eos_token_id)
    if end in ends or end not in _listed(getattr(config, "eos_token_id", None)):
        return generation
    generation = copy.deepcopy(generation)
    others = [id_ for id_ in ends if id_ in tokenizer.added_tokens_decoder]
    generation.eos_token_id = [end, *others] if others else end
    for key in ("bos_token_id", "pad_token_id"):
        if getattr(generation, key) not in (None, *tokenizer.all_special_ids):
            setattr(generation, key, getattr(config, key, None))
    return generation


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
