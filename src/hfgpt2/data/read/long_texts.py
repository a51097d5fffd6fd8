"""Only as much of a long text as a model will see. A tokenizer needs 200 times a text's size."""

import logging
from collections.abc import Callable, Sized

logger = logging.getLogger(__name__)

_SHORT_CHARACTERS = 1 << 16
_MOST_CHARACTERS = 1 << 21


def clipped(text: str, tokens: int, encode: Callable[[str], Sized], *, end: bool = False) -> str:
    """The text's beginning, or its `end`, with far more than so many tokens, so that the cut does
    not bear on those."""
    size = _SHORT_CHARACTERS
    while size < len(text):
        part = text[-size:] if end else text[:size]
        if len(encode(part)) > 2 * tokens + 1024:
            return part
        if size >= max(_MOST_CHARACTERS, 64 * tokens):  # as in one endless word that is unknown
            logger.warning(
                "a text of %s characters gives hardly any tokens, and only %s of them are read.",
                *(f"{len(text):,}", f"{size:,}"),
            )
            return part
        size *= 2
    return text
