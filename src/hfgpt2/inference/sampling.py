"""Pick each text's next token from its logits, as Transformers' sampling flags say."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import SupportsFloat

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopPLogitsWarper,
)

from hfgpt2.errors import RunError
from hfgpt2.inference.continuation import Continuation
from hfgpt2.settings.commands.generation import SamplingSettings

NO_TOKEN = -1
_NO_FINITE_SCORE = (
    "no token has a finite score. The model's weights are damaged or overflow in this "
    "--precision, or --no_repeat_ngram_size has ruled out every token."
)


class Sampler:
    def __init__(
        self, settings: SamplingSettings, temperature: float, *, known: int, vocabulary: int
    ) -> None:
        """The tokenizer has `known` ids, and the model `vocabulary`. The rest are padding."""
        self.settings, self._temperature = settings, temperature
        self._known, self._padding = known, max(vocabulary - known, 0)
        self.min_new_tokens = settings.min_new_tokens
        self._candidates = settings.top_k if temperature else 1
        self._penalties: list[LogitsProcessor] = []
        if settings.repetition_penalty != 1:
            penalty = float(settings.repetition_penalty)
            self._penalties.append(RepetitionPenaltyLogitsProcessor(penalty))
        if settings.no_repeat_ngram_size:
            self._penalties.append(NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
        self._filters: list[LogitsProcessor] = []
        if settings.top_p < 1:
            self._filters.append(TopPLogitsWarper(settings.top_p))
        if settings.min_p:
            self._filters.append(MinPLogitsWarper(settings.min_p))

    def logits_needed(self, rows: Sequence[Continuation], ahead: int = 0) -> int:
        """How many of the best logits decide the next `1 + ahead` choices; 0 if all do."""
        if not self._candidates or self.settings.repetition_penalty < 1:
            return 0
        # The rules only lower logits, and each that they lower lets one other move up.
        lowered = self._padding
        if self.settings.min_new_tokens:
            lowered += len(rows[0].rules.ends)
        if self._penalties:
            lowered += max(len(set(row.window)) for row in rows) + ahead
        return self._candidates + lowered

    def choose(self, rows: Sequence[Continuation], logits: Tensor) -> list[int]:
        """This overwrites the logits."""
        for index, row in enumerate(rows):
            if self._penalties and row.window:
                seen, own = torch.tensor([row.window], device=logits.device), logits[[index]]
                for penalty in self._penalties:
                    own = penalty(seen, own)
                logits[index] = own[0]
            if len(row.ids) < self.settings.min_new_tokens:
                for end in row.rules.ends:
                    logits[index, end] = -math.inf
        logits = logits[:, : self._known]
        if not self._temperature:
            values = logits.numpy() if logits.is_cpu else logits  # NumPy's is several times faster
            tokens = values.argmax(1)
            _require_finite(values[list(range(len(rows))), tokens].sum())
            return tokens.tolist()

        draws = logits.new_tensor([[row.random.random()] for row in rows], dtype=torch.double)
        tokens, best = self._draw(logits, draws)
        _require_finite(best.sum())
        return tokens.flatten().tolist()

    def for_beams(
        self, scores: Tensor, seen: Iterable[list[int]], written: int, ends: Collection[int]
    ) -> Tensor:
        """Overwrite the log probabilities of beams that have `written` tokens, by the rules."""
        for index, ids in enumerate(seen if self._penalties else ()):
            for penalty in self._penalties:
                scores[index] = penalty(torch.tensor([ids], device=scores.device), scores[[index]])
        if written < self.min_new_tokens:
            scores[:, list(ends)] = -math.inf
        scores[:, self._known :] = -math.inf
        _require_finite(scores.max())
        return scores

    def pick(self, logits: Tensor, ids: Tensor, lengths: Tensor, draws: Tensor) -> Tensor:
        """`choose` without the host, and without `min_new_tokens`. Each row's window is the first
        `lengths` of its `ids`. A row with no finite score gets NO_TOKEN."""
        if self._penalties:
            ids = ids.clamp(min=0)
            is_seen = torch.arange(ids.shape[1], device=ids.device) < lengths
        if self.settings.repetition_penalty != 1:
            logits = self._penalties[0](ids.where(is_seen, ids[:, :1]), logits)
        if 0 < (size := self.settings.no_repeat_ngram_size) <= ids.shape[1]:
            runs, back = ids.unfold(1, size, 1), torch.arange(1 - size, 0, device=ids.device)
            last = ids.gather(1, (lengths + back).clamp(min=0))
            repeats = (runs[..., :-1] == last[:, None]).all(2) & is_seen[:, size - 1 :]
            bans = torch.zeros_like(repeats, dtype=logits.dtype).masked_fill_(repeats, -math.inf)
            logits = logits.scatter_add(1, runs[..., -1], bans)
        logits = logits[:, : self._known]
        if self._temperature:
            tokens, best = self._draw(logits, draws)
        else:
            best, tokens = logits.max(1, keepdim=True)
        return tokens.masked_fill(~best.isfinite(), NO_TOKEN)

    def _draw(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token for its uniform number, and its best logit."""
        candidates = None
        if 0 < self._candidates < logits.shape[1]:
            logits, candidates = logits.topk(self._candidates)
        best = logits.amax(1, keepdim=True)
        scores = (logits - best).double() / self._temperature
        for narrow in self._filters:
            scores = narrow(None, scores)
        totals = scores.exp().cumsum(1)
        picked = torch.searchsorted(totals, draws * totals[:, -1:], right=True)
        picked = picked.clamp(max=totals.shape[1] - 1)  # NaNs lead past the end
        return picked if candidates is None else candidates.gather(1, picked), best


def require_token(token: int) -> int:
    if token == NO_TOKEN:
        raise RunError(_NO_FINITE_SCORE)
    return token


def _require_finite(best_scores_sum: SupportsFloat) -> None:
    if not math.isfinite(best_scores_sum):
        raise RunError(_NO_FINITE_SCORE)
