"""Continue a prompt with Transformers' cached `generate`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hfgpt2.errors import UserError
from hfgpt2.models.sources import quiet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generation:
    text: str
    """The continuation alone."""
    new_tokens: int
    seconds: float
    first_token_seconds: float


class _Clock:
    """A streamer. `generate` hands it the prompt and then each token, once that is on the CPU."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.seconds: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.seconds.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


def generate_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    *,
    max_new_tokens: int,
    seed: int,
    temperature: float = 0.8,
    stop_at_end: bool = True,
    synced: bool = False,
) -> Generation:
    """Sample one continuation; temperature 0 is greedy. ZeRO-3's ranks all call it, `synced`."""
    with quiet():
        prompt_ids = tokenizer(prompt)["input_ids"] or [_start_id(tokenizer)]
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and len(prompt_ids) + max_new_tokens > limit:
        max_new_tokens = min(max_new_tokens, limit - min(len(prompt_ids), limit // 2))
        prompt_ids = prompt_ids[-(limit - max_new_tokens) :]
        log.info(
            "The model has %d positions: it reads the prompt's last %d tokens and adds up to %d.",
            limit,
            len(prompt_ids),
            max_new_tokens,
        )

    options: dict[str, Any] = {"do_sample": temperature > 0, "use_cache": True}
    if temperature > 0:
        options["temperature"] = temperature
    if (end := tokenizer.eos_token_id) is not None:
        options |= {"eos_token_id": end, "pad_token_id": end}
    if not stop_at_end:
        options["min_new_tokens"] = max_new_tokens
    if padding_ids := range(len(tokenizer), model.config.vocab_size):
        options["suppress_tokens"] = list(padding_ids)

    input_ids = torch.tensor([prompt_ids], device=model.device)
    with _undisturbed(model, seed), quiet():
        clock = _Clock()
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=max_new_tokens,
            num_beams=1,
            streamer=clock,
            synced_gpus=synced,
            **options,
        )[0].tolist()

    # Decoded apart, the continuation would lose its first space with some tokenizers.
    shown = output[:-1] if output[-1] == end else output
    whole, start = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (shown, prompt_ids)
    )
    new_tokens = len(output) - len(prompt_ids)
    return Generation(whole[len(start) :], new_tokens, clock.seconds[-1], clock.seconds[1])


def _start_id(tokenizer: PreTrainedTokenizerBase) -> int:
    # In training, the end-of-text token is what comes before a document.
    for start in (tokenizer.eos_token_id, tokenizer.bos_token_id):
        if start is not None:
            return start
    raise UserError("--prompt: it is empty, and the tokenizer has no start token. Give some text.")


@contextmanager
def _undisturbed(model: PreTrainedModel, seed: int) -> Iterator[None]:
    """Evaluation mode and a seed, with each module's mode and the random state put back after."""
    modes = [(module, module.training) for module in model.modules()]
    cards = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=cards):
            torch.default_generator.manual_seed(seed)
            for card in cards:
                torch.cuda.default_generators[card.index].manual_seed(seed)
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode
