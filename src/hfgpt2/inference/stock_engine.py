"""Run any model on Transformers' cached `generate`, which is handed each token that we pick."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from hfgpt2.inference.beams import by_prompt, hand_out
from hfgpt2.inference.continuation import Continuation
from hfgpt2.inference.sampling import Sampler
from hfgpt2.models.sources import quiet

_STARTING_IDS = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")


class StockEngine:
    def __init__(
        self, model: Any, *, batch_size: int, static: bool = False, synced: bool = False
    ) -> None:
        """With a `static` cache, Transformers compiles the step on a GPU."""
        self.name = f"Transformers' forward pass{', compiled' if static else ''}"
        self._model, self._batch_size = model, batch_size
        self._static, self._synced = static, synced

    def run(
        self, rows: Sequence[Continuation], sampler: Sampler, on_step: Callable[[], None]
    ) -> None:
        for first in range(0, len(rows), self._batch_size):
            batch = rows[first : first + self._batch_size]
            while batch := [row for row in batch if not row.finish]:
                self._run_until_a_slide(batch, sampler, on_step)

    def search(
        self, rows: Sequence[Continuation], sampler: Sampler, on_step: Callable[[], None]
    ) -> None:
        """Transformers' own beam search. The batch size counts prompts."""
        prompts = by_prompt(rows)
        for first in range(0, len(prompts), self._batch_size):
            self._search(prompts[first : first + self._batch_size], sampler)
            on_step()

    def loss(self, inputs: list[int], targets: list[int]) -> float:
        """The sum over the targets."""
        device = self._model.device
        logits = self._model(torch.tensor([inputs], device=device), use_cache=False).logits[0]
        wanted = torch.tensor(targets, device=device)
        return F.cross_entropy(logits.float(), wanted, reduction="sum").item()

    def _run_until_a_slide(
        self, rows: Sequence[Continuation], sampler: Sampler, on_step: Callable[[], None]
    ) -> None:
        def pick(_ids: Tensor, logits: Tensor) -> Tensor:
            if going := [index for index, row in enumerate(rows) if not row.finish]:
                tokens = sampler.choose([rows[index] for index in going], logits[going])
                for index, token in zip(going, tokens, strict=True):
                    rows[index].add(token)
                on_step()
            picked = torch.tensor([row.ids[-1:] for row in rows], device=logits.device)
            return logits.fill_(-math.inf).scatter_(1, picked, 0)

        def finished(_ids: Tensor, _scores: Any, **_: Any) -> Tensor:
            return torch.tensor([bool(row.finish) for row in rows], device=self._model.device)

        for row in rows:
            row.begin()
        ids, mask = self._padded([row.source or row.window for row in rows])
        steps, positions = max(row.remaining for row in rows), rows[0].rules.positions
        if positions:
            steps = min(steps, positions - ids.shape[1] + 1)
        options: dict[str, Any] = {"max_new_tokens": steps, "use_cache": True}
        if self._static:  # Of one size, so that another prompt does not compile it again.
            options |= {"cache_implementation": "static", "max_cache_len": positions}
        with quiet(), self._only(options) as config:
            self._model.generate(
                ids,
                attention_mask=mask,
                generation_config=config,
                logits_processor=LogitsProcessorList([pick]),
                stopping_criteria=StoppingCriteriaList([finished]),
                synced_gpus=self._synced,
            )

    def _search(self, prompts: list[list[Continuation]], sampler: Sampler) -> None:
        settings, rules = sampler.settings, prompts[0][0].rules
        width, has_encoder = settings.num_beams, self._model.config.is_encoder_decoder
        for copies in prompts:
            for row in copies:
                row.begin()
        ids, mask = self._padded([copies[0].source or copies[0].window for copies in prompts])
        start = 1 if has_encoder else ids.shape[1]
        padding = [0 if has_encoder else start - len(copies[0].window) for copies in prompts]

        def restricted(beams: Tensor, scores: Tensor) -> Tensor:
            seen = (beam[padding[n // width] :].tolist() for n, beam in enumerate(beams))
            return sampler.for_beams(scores, seen, beams.shape[1] - start, rules.ends)

        def stopped(beams: Tensor, _scores: Any, **_: Any) -> Tensor:
            found = list(map(rules.has_stopped, beams[:, start:].tolist()))
            return torch.tensor(found, device=beams.device)

        options = {
            "max_new_tokens": rules.max_new_tokens,
            "num_beams": width,
            "num_return_sequences": width,
            "length_penalty": settings.length_penalty,
            "early_stopping": settings.early_stopping,
            "eos_token_id": sorted(rules.ends) or None,
            "use_cache": True,
        }
        with quiet(), self._only(options) as config:
            written = self._model.generate(
                ids,
                attention_mask=mask,
                generation_config=config,
                logits_processor=LogitsProcessorList([restricted]),
                stopping_criteria=StoppingCriteriaList([stopped] if rules.stop_strings else []),
            )
        for copies, ranked in zip(prompts, written[:, start:].split(width), strict=True):
            hand_out(copies, ranked.tolist())

    def _padded(self, inputs: list[list[int]]) -> tuple[Tensor, Tensor]:
        ids = torch.zeros(len(inputs), max(map(len, inputs)), dtype=torch.long)
        mask = torch.zeros_like(ids)
        for index, own in enumerate(inputs):
            is_encoded = self._model.config.is_encoder_decoder
            place = slice(len(own)) if is_encoded else slice(-len(own), None)
            ids[index, place], mask[index, place] = torch.tensor(own), 1
        return ids.to(self._model.device), mask.to(self._model.device)

    @contextmanager
    def _only(self, options: dict[str, Any]) -> Iterator[GenerationConfig]:
        """`generate` would add the model's own beams and penalties to what the flags ask for."""
        own = self._model.generation_config
        starts = {name: getattr(own, name, None) for name in _STARTING_IDS}
        self._model.generation_config = GenerationConfig(**starts)
        try:
            yield GenerationConfig(**options)
        finally:
            self._model.generation_config = own
