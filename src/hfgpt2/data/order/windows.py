"""Tokens cut into windows to score, so that no token is a target twice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hfgpt2.data.order.blocks import Blocks
from hfgpt2.data.order.packing import document_borders
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.tokens import Tokens

SHOWN_CHARACTERS = 60


class Document(NamedTuple):
    number: int
    text: str  # how it begins
    tokens: Tokens


@dataclass(frozen=True)
class Window:
    ids: np.ndarray
    context: int  # how many leading ids are seen but not scored: at least one
    item: int  # the number of its block or document, from 1
    text: str = ""  # how that document begins
    is_target: np.ndarray | None = None  # where only some ids after the context are scored

    @property
    def mask(self) -> np.ndarray:
        """Which ids are scored."""
        is_after = np.arange(len(self.ids)) >= self.context
        return is_after if self.is_target is None else is_after & self.is_target

    @property
    def targets(self) -> np.ndarray:
        return self.ids[self.context :] if self.is_target is None else self.ids[self.mask]


def block_windows(blocks: Blocks) -> Iterator[Window]:
    """What the evaluation during training scores."""
    for index in range(len(blocks)):
        yield from (Window(run, 1, index + 1) for run in blocks[index])


def started(windows: Iterable[Window], start_id: int | None) -> Iterator[Window]:
    """A start token takes the place of each window's first token, which is only context."""
    for window in windows:
        if start_id is not None:
            window = replace(window, ids=np.concatenate([[start_id], window.ids[1:]]))
        yield window


def slide(
    tokens: Tokens, size: int, stride: int, lead: Sequence[int] = ()
) -> Iterator[tuple[np.ndarray, int]]:
    """The ids and context of each window over `lead` and `tokens`. A token is scored in the first
    window that holds it, unless it begins that window."""
    total, scored = len(lead) + len(tokens), 0
    for start in range(0, total, stride):
        stop = min(start + size, total)
        context = max(scored - start, 1)
        if start + context < stop:
            own = tokens.read(max(start - len(lead), 0), max(stop - len(lead), 0))
            yield np.concatenate([np.array(lead[start:stop], np.int64), own]), context
        if (scored := stop) == total:
            return


def stretches(tokens: Tokens, end_id: int | None) -> Iterator[Tokens]:
    """Cut after each `end_id`, and after each row of a file that has rows."""
    for borders in document_borders(tokens, end_id):
        yield from (tokens.stretch(start, stop) for start, stop in pairwise(borders.tolist()))


def token_documents(
    tokens: Tokens, tokenizer: PreTrainedTokenizerBase, encoder: Encoder
) -> Iterator[Document]:
    """What lies between the end-of-text tokens."""
    bare = (_bare(stretch, encoder) for stretch in stretches(tokens, encoder.end_id))
    for number, own in enumerate(filter(len, bare), 1):
        text = tokenizer.decode(own.read(0, SHOWN_CHARACTERS).tolist())
        yield Document(number, text[:SHOWN_CHARACTERS], own)


def document_windows(
    documents: Iterable[Document], encoder: Encoder, size: int, stride: int
) -> Iterator[Window]:
    """A start token goes first, so that a document's own first token is scored too. An empty
    document gets one window with no targets."""
    lead = encoder.begin_ids or ([] if encoder.end_id is None else [encoder.end_id])
    for number, text, tokens in documents:
        window = None
        for ids, context in slide(_bare(tokens, encoder), size, stride, lead):
            yield (window := Window(ids, context, number, text))
        if window is None:
            yield Window(np.zeros(1, np.int64), 1, number, text)


def _bare(tokens: Tokens, encoder: Encoder) -> Tokens:
    """Without a mark of its start or end."""
    marks = {encoder.end_id, *encoder.begin_ids}
    if len(tokens) and tokens.read(0, 1)[0] in marks:
        tokens = tokens.stretch(1)
    if len(tokens) and tokens.read(-1, len(tokens))[0] == encoder.end_id:
        tokens = tokens.stretch(0, -1)
    return tokens
