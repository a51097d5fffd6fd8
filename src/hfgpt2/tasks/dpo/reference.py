"""The starting model's log-probabilities of the pairs: computed before training, and cached."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import torch
from tqdm import tqdm

from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.order.steps import IndexedData, evaluation_batches
from hfgpt2.data.store.cache import DataCache, digest, writing_whole
from hfgpt2.data.store.row_tokens import MaskedRow
from hfgpt2.errors import RunError
from hfgpt2.settings.resolve import Settings
from hfgpt2.tasks.base import Model, Preliminaries
from hfgpt2.tasks.dpo.pairs import PairRows
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_VERSION = 1  # part of the cache's key
_BATCHES_BETWEEN_SAVES = 32

Scorer = Callable[[Model, MicroBatch], torch.Tensor]


def fill_references(
    train: PairRows,
    validation: PairRows | None,
    score: Scorer,
    settings: Settings,
    given: Preliminaries,
) -> None:
    """A collective. The starting model is loaded only if the cache lacks something, and is gone
    again on return.

    It scores the first epoch's own micro-batches. So a short run pays only for the pairs that it
    reaches, and a run that has lost its cache gets the same values again, bit for bit."""
    ranks, plan, data = given.ranks, replace(given.plan, drop_last=False), IndexedData(train)
    steps = min(data.steps_per_epoch(plan), given.step_limit or len(train))
    shares = (share for draw in islice(data.draws(plan, 0), steps) for share in draw.shares)
    with ExitStack() as held:
        model = cache(lambda: held.enter_context(given.starting_model()))
        scoring = _Scoring(lambda batch: score(model(), batch), settings, given)
        scoring.fill("training", train, shares, steps * plan.accumulation)
        if validation:
            size = settings.trainer.per_device_eval_batch_size
            batches = evaluation_batches(validation, size, ranks.replica, ranks.replicas)
            shares = ([validation[at] for at in share] for share in batches.shares())
            scoring.fill("validation", validation, shares, len(batches))
        model.cache_clear()


class _Scoring:
    def __init__(
        self, score: Callable[[MicroBatch], torch.Tensor], settings: Settings, given: Preliminaries
    ) -> None:
        self._score, self._ranks, self._precision = score, given.ranks, settings.precision
        self._cache = DataCache.at(settings.model.cache_dir, settings.data.overwrite_cache)
        self._model_key = self._ranks.on_first(given.starting_digest)
        self._hides_bar = bool(settings.trainer.disable_tqdm or not self._ranks.is_first)

    def fill(
        self, part: str, pairs: PairRows, shares: Iterable[Sequence[MaskedRow]], count: int
    ) -> None:
        """`shares` are this rank's `count` micro-batches."""
        ranks, table, rest = self._ranks, pairs.reference, iter(shares)
        name = f"reference-{digest(_VERSION, self._model_key, pairs.rows.fingerprint)}.npy"
        table[:] = ranks.on_first(lambda: self._stored(name, table))
        known = _count_known(table)
        bar = tqdm(
            desc="Scoring with the starting model",
            total=count,
            unit=" batches",
            delay=1,
            mininterval=2,
            disable=self._hides_bar,
            leave=False,
        )
        with bar:
            while known < len(table) and (some := list(islice(rest, _BATCHES_BETWEEN_SAVES))):
                numbers = [pair.number for share in some for pair in share]
                if ranks.max(float(np.isnan(table[numbers]).any()))[0]:
                    self._add(pairs, some, numbers, bar.update)
                    ranks.on_first(lambda: self._store(name, table))
                else:
                    bar.update(len(some))
        logger.info(
            "The starting model has scored %s, and %s in the cache.",
            counted(_count_known(table) - known, f"{part} pair"),
            counted(known, "was", "were"),
        )

    @torch.no_grad()
    def _add(
        self,
        pairs: PairRows,
        shares: list[Sequence[MaskedRow]],
        numbers: list[int],
        advance: Callable[[], object],
    ) -> None:
        found, device = [], self._ranks.device
        for share in shares:
            found.append(self._score({k: x.to(device) for k, x in pairs.collate(share).items()}))
            advance()
        own = numbers, torch.cat(found).float().cpu().numpy()
        for rows, values in self._ranks.on_each(lambda: own):
            if not np.isfinite(values).all():
                raise RunError(
                    f"the starting model's log-probabilities are not finite in {self._precision}. "
                    "Use --precision fp32, or another --model_name_or_path."
                )
            earlier = pairs.reference[rows]  # on which a run may have trained already
            pairs.reference[rows] = np.where(np.isnan(earlier), values, earlier)

    def _stored(self, name: str, empty: np.ndarray) -> np.ndarray:
        with self._cache.entry(name) as path, suppress(ValueError, EOFError):
            if self._cache.is_fresh(path) and (stored := np.load(path)).shape == empty.shape:
                return stored
        return empty

    def _store(self, name: str, table: np.ndarray) -> None:
        with self._cache.entry(name) as path, writing_whole(path) as file:
            np.save(file, table)


def _count_known(table: np.ndarray) -> int:
    return int(np.isfinite(table).all(1).sum())
