"""Loss, perplexity, bits per byte and accuracy, from the scores of windows."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers.decoders import ByteLevel

from hfgpt2.data.order.windows import Window
from hfgpt2.errors import RunError
from hfgpt2.inference.scoring import WindowScore
from hfgpt2.kernels.loss import LARGEST_LOSS


@dataclass
class Sums:
    loss: float = 0.0
    guesses: int = 0  # tokens, or whole words
    right: int = 0
    tokens: int = 0
    bytes: int = 0

    def add(self, other: "Sums") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def figures(self) -> dict[str, Any]:
        loss = self.loss / self.guesses if self.guesses else None
        if loss is not None and not loss < LARGEST_LOSS:
            raise RunError(
                f"a loss is {loss:.4g}: the model has diverged, or overflows in this precision. "
                "Use an earlier checkpoint, or --precision fp32."
            )
        return {
            "loss": loss,
            "perplexity": None if loss is None else math.exp(loss),
            "bits_per_byte": self.loss / math.log(2) / self.bytes if self.bytes else None,
            "accuracy": self.right / self.guesses if self.guesses else None,
            "tokens": self.tokens,
            "bytes": self.bytes,
        }


def sums_by_item(
    scores: Iterable[WindowScore], tokenizer: Any, vocab_size: int, *, whole_words: bool
) -> Iterator[tuple[Window, Sums]]:
    """For each block or document, its last window and the sums over all of them."""
    count_bytes = _byte_counter(tokenizer, vocab_size)
    for _, group in groupby(scores, lambda score: score.window.item):
        sums = Sums()
        for window, loss, right in group:
            guesses = tokens = len(window.targets)
            if whole_words and tokens:
                guesses, right = 1, int(right == tokens)
            sums.add(Sums(loss, guesses, right, tokens, count_bytes(window)))
        yield window, sums


def _byte_counter(tokenizer: Any, vocab_size: int) -> Callable[[Window], int]:
    """The UTF-8 bytes of a window's targets. Special tokens, such as end-of-text, have none."""

    def decoded_bytes(ids: np.ndarray) -> int:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return len(tokenizer.decode(ids.tolist(), **options).encode())

    def bytes_in_context(window: Window) -> int:
        """Whether a token brings a space can depend on those before it."""
        edges = np.flatnonzero(np.diff(window.mask, append=False)) + 1
        sizes = [decoded_bytes(window.ids[:edge]) for edge in edges]
        return sum(sizes[1::2]) - sum(sizes[::2])

    if not (tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)):
        return bytes_in_context
    # Exact even where a window begins inside a character: each letter of a token is one byte.
    sizes = np.zeros(vocab_size, np.int64)
    for token, id_ in tokenizer.get_vocab().items():
        sizes[id_] = len(token)
    for id_, added in tokenizer.added_tokens_decoder.items():
        sizes[id_] = 0 if added.special else len(added.content.encode())
    return lambda window: int(sizes[window.targets].sum())
