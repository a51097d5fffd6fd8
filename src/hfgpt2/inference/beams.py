"""Beam search over any source of logits, with the results of Transformers' own."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from hfgpt2.inference.continuation import Continuation
from hfgpt2.inference.sampling import Sampler


class Beam(NamedTuple):
    ids: list[int]
    score: float
    parent: int = 0  # its place among the beams of the step before


def by_prompt(rows: Sequence[Continuation]) -> list[list[Continuation]]:
    """The copies of a prompt share one search, and each takes the text of its own rank."""
    return [list(copies) for _, copies in groupby(rows, lambda row: row.source or row.window)]


def hand_out(copies: Sequence[Continuation], ranked: Sequence[Sequence[int]]) -> None:
    for row in copies:
        for token in ranked[min(row.copy, len(ranked) - 1)]:
            if not row.finish:
                row.add(token)
        row.finish = row.finish or "stop"


class Search:
    """One prompt's. It is over when it has no beams."""

    def __init__(self, copies: Sequence[Continuation], sampler: Sampler) -> None:
        self.copies, self.prompt = copies, list(copies[0].window)
        self.beams = [Beam([], 0.0)]
        self._sampler, self._rules, self._settings = sampler, copies[0].rules, sampler.settings
        self._finished: list[Beam] = []

    def advance(self, logits: Tensor) -> None:
        """By one token, given a row of logits for each beam."""
        rules, width, beams = self._rules, self._settings.num_beams, self.beams
        length = len(beams[0].ids) + 1
        seen = (self.prompt + beam.ids for beam in beams)
        scores = self._sampler.for_beams(logits.log_softmax(1), seen, length - 1, rules.ends)
        scores += scores.new_tensor([[beam.score] for beam in beams])
        # Enough that a full set goes on, even if every beam also takes every end token.
        count = min(max(2, 1 + len(rules.ends)) * width, scores.numel())
        best, places = scores.flatten().topk(count)
        self.beams = []
        for rank, (score, place) in enumerate(zip(best.tolist(), places.tolist(), strict=True)):
            if score == -math.inf:
                break
            parent, token = divmod(place, scores.shape[1])
            ids = [*beams[parent].ids, token]
            if token in rules.ends or length == rules.max_new_tokens or rules.has_stopped(ids):
                if rank < width:
                    self._finished.append(Beam(ids, self._per_length(score, length)))
            elif len(self.beams) < width:
                self.beams.append(Beam(ids, score, parent))
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:width]
        if not self.beams or self._cannot_improve(length):
            hand_out(self.copies, [beam.ids for beam in self._finished or beams])
            self.beams = []

    def _per_length(self, score: float, length: int) -> float:
        return score / length**self._settings.length_penalty

    def _cannot_improve(self, length: int) -> bool:
        if len(self._finished) < self._settings.num_beams:
            return False
        hope = self._per_length(self.beams[0].score, length)
        return self._settings.early_stopping or hope <= self._finished[-1].score
