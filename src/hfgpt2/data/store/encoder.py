"""Text to ids: those of the model's tokenizer, by the fastest way that gives the same."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from transformers import PreTrainedTokenizerBase

from hfgpt2.data.store.byte_pairs import BytePairs, NotEquivalent
from hfgpt2.data.store.cache import digest

logger = logging.getLogger(__name__)

_SET_UP_PAYS_FROM_CHARACTERS = 1 << 21
_MOST_UNKNOWN_SHARE = 0.05
_UNKNOWN_TEXTS = ("<unk>", "[UNK]")


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    skip: int  # leading ids that belong to the piece before
    starts: bool  # takes the tokenizer's begin-of-text token, if it adds one
    ends: bool  # takes the end-of-text token


def warn_of_unknown_tokens(
    name: str, sample: Sequence[np.ndarray], tokenizer: PreTrainedTokenizerBase
) -> None:
    """A vocabulary for another language turns the text into [UNK], and training goes on."""
    unknown = tokenizer.unk_token_id
    if unknown is None or unknown == tokenizer.eos_token_id:
        return
    if (share := np.mean(np.concatenate(sample) == unknown)) > _MOST_UNKNOWN_SHARE:
        logger.warning(
            "%s: %.0f%% of its tokens are %s, so that much of the text is lost. Use a model or a "
            "--tokenizer_name for its language.",
            *(name, 100 * share, tokenizer.unk_token),
        )


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._fast: BytePairs | None = None
        self._fast_tried = False
        self.vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.size = max(self.vocabulary.values()) + 1
        self.dtype = np.dtype("<u2" if self.size <= 1 << 16 else "<u4")
        self.end_text: str | None = tokenizer.eos_token or tokenizer.sep_token
        self.end_id = None if self.end_text is None else self.vocabulary[self.end_text]
        plain = tokenizer("a", add_special_tokens=False)["input_ids"]
        framed = tokenizer("a")["input_ids"]
        self.begin_ids: list[int] = framed[: framed.index(plain[0])] if plain else []
        self.begin_text = "".join(tokenizer.convert_ids_to_tokens(self.begin_ids))
        # Llama and Gemma have seen no sequence without it. BERT's [CLS] is no such token.
        self.start_id: int | None = (
            tokenizer.bos_token_id if self.begin_ids == [tokenizer.bos_token_id] else None
        )
        # Taken now, when the calls above have turned truncation and padding off.
        self._definition = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None

    @cached_property
    def _backend(self) -> Any:
        """A copy, which no other user of the tokenizer can disturb."""
        from tokenizers import Tokenizer

        return self._definition and Tokenizer.from_str(self._definition)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides the ids of a text."""
        rules = self._definition or [type(self._tokenizer).__name__, self.vocabulary]
        return digest(rules, self.begin_ids, self.end_id)

    def vocabulary_fingerprint(self, size: int) -> str:
        """Of what the first ids mean. Tokens added later leave older token files valid."""
        tokens = [""] * size
        for token, id_ in self.vocabulary.items():
            if id_ < size:
                tokens[id_] = token
        return xxhash.xxh3_128_hexdigest(json.dumps(tokens).encode())

    @cached_property
    def reach(self) -> int:
        """How many characters on each side of a place can bear on the tokens there."""
        return max(256, 4 * max(map(len, self.vocabulary)))

    @property
    def special_texts(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return [*(token.content for token in added if token.special), *_UNKNOWN_TEXTS]

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """As the model sees them, special tokens included."""
        return self._tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)

    def decode_known(self, ids: Sequence[int]) -> str:
        """Without the unknown token, which not every tokenizer declares as such."""
        unknown = {self._tokenizer.unk_token_id, *map(self.vocabulary.get, _UNKNOWN_TEXTS)}
        return self.decode([id_ for id_ in ids if id_ not in unknown])

    def token_starts(self, text: str) -> Sequence[int]:
        """Where the tokens begin or, if the tokenizer cannot tell, might."""
        if self._backend is None:
            return range(len(text))
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def expect(self, characters: int) -> None:
        """Set up the faster tokenizer, if there is enough text to pay for that."""
        if self._fast_tried or characters < _SET_UP_PAYS_FROM_CHARACTERS:
            return
        self._fast_tried = True
        try:
            self._fast = BytePairs(json.loads(self._definition or "null"), self._backend)
        except NotEquivalent as reason:
            logger.info("Tokenizing on the slower, general path: %s.", reason)

    def always_parts(self, pair: str) -> bool:
        """Whether it is known that no token, in any text, depends on both of these characters."""
        return self._fast is not None and self._fast.always_parts(pair)

    def reference(self, text: str) -> list[int]:
        return self.reference_batch([text])[0]

    def reference_batch(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_text(self, text: str) -> list[int]:
        ids = self._fast.encode(text) if self._fast else None
        return self.reference(text) if ids is None else ids.tolist()

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        """The ids of all the pieces, one after another."""
        if self._fast and self._can_join(pieces):
            end = self.end_text or ""
            text = "".join([piece.text + end if piece.ends else piece.text for piece in pieces])
            if (fast_ids := self._fast.encode(text)) is not None:
                return fast_ids.astype(self.dtype)
        ids: list[Any] = []
        for piece, own in zip(pieces, self.reference_batch([p.text for p in pieces]), strict=True):
            ids += self.begin_ids * piece.starts + own[piece.skip :] + [self.end_id] * piece.ends
        return np.array(ids, self.dtype)

    def _can_join(self, pieces: Sequence[Piece]) -> bool:
        assert self._fast
        separates = self.end_text is None or self.end_text in self._fast.added
        return separates and not self.begin_ids and not any(piece.skip for piece in pieces)
