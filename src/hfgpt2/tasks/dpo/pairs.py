"""Pairs as rows of tokens, and as micro-batches.

One stored row holds a pair: the prompt and the chosen answer, then the prompt again and the
rejected one. So batch sizes, limits and the held-out part all count pairs.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from hfgpt2.data.answer_tokens import AnswerTokens
from hfgpt2.data.conversations import Dialogue
from hfgpt2.data.corpus import RowSizes
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.pairs import PairReader
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.data.splits import names_of
from hfgpt2.data.store.row_tokens import MaskedRow, RowTokens
from hfgpt2.errors import UserError
from hfgpt2.tasks.sft.batches import AnswerRows, Layout
from hfgpt2.tasks.sft.rows import CUTS, ROWS_AT_ONCE, RowLoader, group_of

logger = logging.getLogger(__name__)

# The flat positions that precede a target, answer by answer, and where each answer's begin.
SCORED, ANSWER_BORDERS = "scored_positions", "answer_borders"
# For each pair, the starting model's log-probabilities of the chosen and the rejected answer.
# They travel as the bits of fp32, since under ZeRO Trainer rounds a batch's floats to 16 bits.
REFERENCE = "reference"


class PairLoader(RowLoader):
    reader_type = PairReader
    format = ("pairs", 1)
    takes_prepared = False

    def show_example(self, row: MaskedRow) -> str:
        chosen, rejected = map(self._shown, sides_of(row))
        logger.info("The first pair, with its answers inside [[ ]]: %r over %r", chosen, rejected)
        return chosen

    def _no_rows(self, sources: Sequence[DataFile]) -> UserError:
        return UserError(
            f"{names_of(sources)}: no row has two different answers. Give each a better one in "
            "'chosen' and a worse one in 'rejected'."
        )

    def _encoded(self, dialogues: Iterable[Dialogue], tally: Tally) -> Iterator[MaskedRow]:
        rest = iter(dialogues)
        while some := list(islice(rest, ROWS_AT_ONCE)):
            sides = self._answers.encode(some, self.block_size)
            for dialogue, chosen, rejected in zip(some, sides[::2], sides[1::2], strict=True):
                if pair := _joined(chosen, rejected, group_of(dialogue)):
                    yield pair
                    continue
                is_cut = "answer" in (chosen.lost, rejected.lost) and len({*dialogue.answers}) > 1
                tally.skipped[f"pairs whose answers are equal{' up to --block_size' * is_cut}"] += 1


def _joined(chosen: AnswerTokens, rejected: AnswerTokens, group: int) -> MaskedRow | None:
    """Both answers follow the prompt that was cut more, so that neither knows more of it."""
    shorter = min(chosen, rejected, key=lambda side: side.answer_start)
    prompt = shorter.ids[: shorter.answer_start]
    good, bad = (side.ids[side.answer_start :] for side in (chosen, rejected))
    if np.array_equal(good, bad):
        return None
    parts = prompt, good, prompt, bad
    is_target = np.repeat([False, True, False, True], list(map(len, parts)))
    cut = max(CUTS.index(side.lost) for side in (chosen, rejected))
    return MaskedRow(np.concatenate(parts), is_target, group, cut)


def sides_of(pair: MaskedRow) -> tuple[MaskedRow, MaskedRow]:
    prompt = int(pair.is_target.argmax())
    border = prompt + int(pair.is_target[prompt:].argmin())
    chosen = MaskedRow(pair.ids[:border], pair.is_target[:border])
    return chosen, MaskedRow(pair.ids[border:], pair.is_target[border:])


class PairRows(AnswerRows):
    def __init__(self, rows: RowTokens, layout: Layout) -> None:
        super().__init__(rows, layout)
        # Filled in before training, for the pairs that the run will reach.
        self.reference = np.full((len(rows), 2), np.nan, np.float32)

    @classmethod
    def sizes(cls, records: np.ndarray, layout: Layout) -> RowSizes:
        if not layout.packs:  # the shorter side is padded, at worst by the length of the answers
            records = records.copy()
            records["length"] += records["targets"]
        return layout.sizes(records)

    def collate(self, examples: Sequence[MaskedRow]) -> MicroBatch:
        sides = [side for pair in examples for side in sides_of(pair)]
        starts = self.layout.flat_starts([len(side.ids) for side in sides]) if sides else []
        scored = [
            start + np.flatnonzero(side.is_target) - 1
            for start, side in zip(starts, sides, strict=True)
        ]
        own = {
            # A filler must run the head too, in step with the other ranks.
            SCORED: np.concatenate(scored or [np.zeros(1, np.int64)]),
            ANSWER_BORDERS: np.cumsum([0, *map(len, scored)]),
            REFERENCE: self.reference[[pair.number for pair in examples]].view(np.int32),
        }
        return self.layout.collate(sides) | {name: torch.from_numpy(x) for name, x in own.items()}

    def count_targets(self, batch: MicroBatch) -> int:
        return len(batch[REFERENCE])
