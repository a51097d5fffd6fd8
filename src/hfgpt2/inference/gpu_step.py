"""One token for each text of a batch, in tensors that never move, and with no value read back.

That is what a CUDA graph needs. The layers are the stock model's own. The cache and the masks are
not, because each text here has its own length, and can leave the batch without the others.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hfgpt2.inference.native_engine import TANH_GELUS
from hfgpt2.inference.sampling import Sampler


class SlotStart(NamedTuple):
    """What a text brings to its slot."""

    window: list[int]
    draws: np.ndarray  # one uniform number for each token to come
    may_end_after: int  # so many more tokens


class Attending(NamedTuple):
    """What the tokens of one pass see, and where their keys and values go."""

    slots: Tensor  # [rows, 1]
    positions: Tensor  # [rows, tokens]
    mask: Tensor  # [rows or 1, 1, tokens, keys], to be added
    is_prompt: bool


def run_block(block: Any, hidden: Tensor, cache: Tensor, to: Attending, is_tanh: bool) -> Tensor:
    """`cache` is [slots, positions, keys or values, heads, head size]."""
    normed = block.ln_1(hidden)
    if hasattr(block.attn, "c_attn"):
        qkv, scale, project = block.attn.c_attn(normed), block.attn.scaling, block.attn.c_proj
    else:
        neo = block.attn.attention
        qkv = torch.cat([neo.q_proj(normed), neo.k_proj(normed), neo.v_proj(normed)], -1)
        scale, project = 1.0, neo.out_proj
    qkv = qkv.unflatten(-1, (3, *cache.shape[3:]))
    cache[to.slots, to.positions] = qkv[:, :, 1:]
    keys, values = (qkv[:, :, 1:] if to.is_prompt else cache).transpose(1, 3).unbind(2)
    queries = qkv[:, :, 0].transpose(1, 2)
    mixed = F.scaled_dot_product_attention(queries, keys, values, to.mask, scale=scale)
    hidden = hidden + project(mixed.transpose(1, 2).flatten(2))
    wide = block.mlp.c_fc(block.ln_2(hidden))
    # Transformers spells this GELU out in eight kernels.
    wide = F.gelu(wide, approximate="tanh") if is_tanh else block.mlp.act(wide)
    return hidden + block.mlp.c_proj(wide)


BlockFunction = Callable[[Any, Tensor, Tensor, Attending, bool], Tensor]


class SlotBatch:
    """A slot with no text, or whose text is over, goes on writing tokens that nobody reads."""

    def __init__(
        self, model: Any, sampler: Sampler, ends: frozenset[int], slots: int, capacity: int
    ) -> None:
        """A slot holds a window of up to `capacity` tokens: at most the model's positions."""
        self.model, self.sampler, self.slots, self.capacity = model, sampler, slots, capacity
        config, self.device = model.config, model.device
        self._is_tanh = config.activation_function in TANH_GELUS
        kinds = getattr(config, "attention_layers", ["global"] * config.num_hidden_layers)
        self._reaches = [config.window_size if kind == "local" else capacity for kind in kinds]
        heads = config.num_attention_heads
        shape = slots, capacity, 2, heads, config.hidden_size // heads
        self.caches = [torch.zeros(shape, dtype=model.dtype, device=self.device) for _ in kinds]
        # After a full window come its next token, and a column for those that nobody reads.
        self.tokens = torch.zeros(slots, capacity + 2, dtype=torch.long, device=self.device)
        self.lengths = torch.ones(slots, 1, dtype=torch.long, device=self.device)
        self.draws = torch.zeros_like(self.tokens, dtype=torch.double)
        self._may_end_from = torch.zeros_like(self.lengths)
        self._is_end = self._upload(np.isin(np.arange(config.vocab_size), list(ends)))
        self._all_slots = torch.arange(slots, device=self.device)[:, None]
        self._columns = torch.arange(capacity, device=self.device)

    def seat(self, slots: Sequence[int], starts: Sequence[SlotStart]) -> None:
        """Read each window but for its last token, with which the next step begins."""
        tokens = np.zeros((len(starts), self.tokens.shape[1]), np.int64)
        draws = np.zeros(tokens.shape)
        for row, (window, own_draws, _) in enumerate(starts):
            tokens[row, : len(window)] = window
            draws[row, len(window) : len(window) + len(own_draws)] = own_draws
        lengths = np.array([[len(start.window)] for start in starts])
        may_end_from = lengths + np.array([[start.may_end_after] for start in starts])
        rows, ids = self._upload(np.array(slots)), self._upload(tokens)
        self.tokens[rows], self.draws[rows] = ids, self._upload(draws)
        self.lengths[rows] = self._upload(lengths)
        self._may_end_from[rows] = self._upload(may_end_from)
        if count := int(lengths.max()) - 1:
            positions = self._columns[None, :count]
            self._read(ids[:, :count], rows[:, None], positions, run_block, is_prompt=True)

    def step(self, block_function: BlockFunction = run_block) -> Tensor:
        """Add a token to each slot. Returns the final states, from which it was picked."""
        positions = (self.lengths - 1).clamp(max=self.capacity - 1)
        ids = self.tokens.gather(1, positions).clamp(min=0)
        hidden = self._read(ids, self._all_slots, positions, block_function, is_prompt=False)
        states = self.model.transformer.ln_f(hidden[:, 0])
        self.tokens.scatter_(1, self.lengths, self.pick(states, self.lengths))
        self.lengths.add_(1).clamp_(max=self.capacity + 1)
        return states

    def pick(self, states: Tensor, lengths: Tensor) -> Tensor:
        logits = self.model.lm_head(states).float()
        if self.sampler.min_new_tokens:
            logits.masked_fill_(self._is_end & (lengths < self._may_end_from), -math.inf)
        return self.sampler.pick(logits, self.tokens, lengths, self.draws.gather(1, lengths))

    def clear(self) -> None:
        """After a faulty step: no mask would hide a NaN that it left."""
        for tensor in (*self.caches, self.tokens):
            tensor.zero_()
        self.lengths.fill_(1)

    def download(self) -> Callable[[], np.ndarray]:
        """Start to copy the tokens as they are now. The function returned waits for that alone."""
        tokens = self.tokens.to("cpu", non_blocking=True, copy=True)
        is_gpu = self.device.type == "cuda"
        copied = torch.cuda.current_stream(self.device).record_event() if is_gpu else None

        def arrived() -> np.ndarray:
            if copied:
                copied.synchronize()
            return tokens.numpy()

        return arrived

    def _read(
        self,
        ids: Tensor,
        slots: Tensor,
        positions: Tensor,
        block_function: BlockFunction,
        *,
        is_prompt: bool,
    ) -> Tensor:
        trunk = self.model.transformer
        hidden = trunk.wte(ids) + trunk.wpe(positions)
        ages = positions[:, None, :, None] - self._columns[: ids.shape[1] if is_prompt else None]
        masks = {
            reach: torch.zeros_like(ages, dtype=hidden.dtype).masked_fill_(
                (ages < 0) | (ages >= reach), -math.inf
            )
            for reach in set(self._reaches)
        }
        for block, cache, reach in zip(trunk.h, self.caches, self._reaches, strict=True):
            to = Attending(slots, positions, masks[reach], is_prompt)
            hidden = block_function(block, hidden, cache, to, self._is_tanh)
        return hidden

    def _upload(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        if self.device.type == "cuda":  # From pageable memory, a copy would wait for the card.
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)
