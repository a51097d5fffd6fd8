"""Held-out text that also stands in the training part makes a model look better than it is."""

import logging
from collections.abc import Iterator

import numpy as np

from hfgpt2.data.store.tokens import Tokens

logger = logging.getLogger(__name__)

MOST_SEARCHED_TOKENS = 1 << 25
_NOTED_SHARE = 0.05  # web text repeats some boilerplate anyway
_PASSAGES = 256
_LENGTHS = (16, 32, 128)  # the shorter ones serve for short documents
_STRETCH_TOKENS = 1 << 16
_FILTER_BITS = 20
_ADVICE = "so the validation scores will look better than the model is. Remove the repeats"


def warn_of_shared_tokens(
    train: Tokens, validation: Tokens, end_id: int | None, *, is_whole: bool = True
) -> None:
    """Looks for some passages of the validation data, in all of `train` or, if there is much, in
    stretches from all over it."""
    passages = np.array(list(_passages(validation, end_id)), np.uint64)
    if not len(passages):
        return
    may_match = np.zeros(1 << _FILTER_BITS, bool)
    may_match[_slots(passages)] = True
    found = np.zeros(len(passages), bool)
    step = max(_STRETCH_TOKENS, len(train) * _STRETCH_TOKENS // MOST_SEARCHED_TOKENS)
    for start in range((step - _STRETCH_TOKENS) // 2, len(train), step):
        for hashes in _hashes(train.read(start, start + _STRETCH_TOKENS + max(_LENGTHS))):
            found |= np.isin(passages, hashes[may_match[_slots(hashes)]])
    if found.mean() >= _NOTED_SHARE:
        is_all_searched = is_whole and step == _STRETCH_TOKENS
        logger.warning(
            "%s %.0f%% of the validation text also stands in the training data, %s.",
            *("about" if is_all_searched else "at least", 100 * found.mean(), _ADVICE),
        )


def _passages(tokens: Tokens, end_id: int | None) -> Iterator[np.uint64]:
    """Inside one document where it is long enough, since the documents' order may differ."""
    shortest, longest = min(_LENGTHS), max(_LENGTHS)
    for middle in np.unique(np.linspace(0, len(tokens) - 1, _PASSAGES).astype(np.int64)).tolist():
        start = max(middle - longest, 0)
        ids = tokens.read(start, middle + longest)
        ends = np.flatnonzero(ids == end_id)
        first = max(ends[ends < middle - start] + 1, default=0)
        inside = ids[first : min(ends[ends >= middle - start] + 1, default=len(ids))]
        passage = inside if len(inside) >= shortest else ids
        yield from [hashes[0] for hashes in _hashes(passage) if len(hashes)][-1:]


def _hashes(ids: np.ndarray) -> Iterator[np.ndarray]:
    """For each of the lengths, a hash of the passage that starts at each token."""
    hashes, length = ids.astype(np.uint64) + np.uint64(1), 1
    while length < max(_LENGTHS):
        hashes = (hashes[:-length] * np.uint64(0x9E3779B97F4A7C15)) + hashes[length:]
        hashes ^= hashes >> np.uint64(29)
        length *= 2
        if length in _LENGTHS:
            yield hashes


def _slots(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)
