"""GPT-2's kind of tokenizer run by tiktoken, wherever that provably gives the same ids."""

import re
from itertools import pairwise
from typing import Any

import numpy as np

# GPT-2's pattern. The group lets the engine match everything but white space without
# backtracking.
_PATTERN = r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s"
# Each character class of the pattern, and a member that other members would join.
_CLASSES = {r"\p{L}": "a", r"\p{N}": "1", r"[^\s\p{L}\p{N}]": "!"}
# The pattern always cuts before white space after a visible character, and after a word's letters.
_PARTED = re.compile(r"[!-~][ \n]|[A-Za-z][!-/:-@\[-`{-~]")


class NotEquivalent(Exception):
    """Why tiktoken could give other ids than this tokenizer."""


class BytePairs:
    def __init__(self, definition: dict[str, Any] | None, backend: Any) -> None:
        import tiktoken

        if definition is None or not _is_plain_byte_level(definition):
            raise NotEquivalent("the tokenizer is not a byte-level BPE like GPT-2's")
        self.added = _added_tokens(definition["added_tokens"])
        ranks = _ranks(definition["model"], backend.model)
        self._encoding = tiktoken.Encoding(
            "model", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens=self.added
        )
        # An encoding drops what its pattern does not match, which reveals a character's class.
        single_bytes = {bytes([byte]): byte for byte in range(256)}
        self._probes = {
            member: tiktoken.Encoding(
                "probe", pat_str=pattern, mergeable_ranks=single_bytes, special_tokens={}
            )
            for pattern, member in _CLASSES.items()
        }
        self._pre_tokenizer = backend.pre_tokenizer
        self._agreed = np.zeros(0x110000, bool)
        spellings = ranks | {text.encode(): id_ for text, id_ in self.added.items()}
        self._token_bytes = np.zeros(max(spellings.values()) + 1, np.int32)
        self._token_bytes[list(spellings.values())] = list(map(len, spellings))

    def encode(self, text: str) -> np.ndarray | None:
        """None where the text needs the model's own tokenizer.

        No token reaches from a visible character over a space after it. So the text falls into
        words there, and each distinct word is tokenized once."""
        import pyarrow as pa

        if any(" " in token for token in self.added):
            return self._encode_all(text)
        data = np.frombuffer(text.encode(), np.uint8)
        before = data[:-1]
        cuts = np.flatnonzero((data[1:] == ord(" ")) & (before > ord(" ")) & (before < 127)) + 1
        borders = np.concatenate([[0], cuts, [len(data)]])
        buffers = map(pa.py_buffer, (borders, data))
        words = pa.LargeStringArray.from_buffers(len(cuts) + 1, *buffers).dictionary_encode()
        # The dictionary is in order of appearance, so its words, end to end, part as they did.
        _, word_borders, spelling = words.dictionary.buffers()
        word_borders = np.frombuffer(word_borders, np.int64, len(words.dictionary) + 1)
        ids = self._encode_all(str(spelling[: word_borders[-1]], "utf-8"))
        if ids is None:
            return None
        token_borders = np.concatenate([[0], self._token_bytes[ids].cumsum()])
        word_ids = pa.LargeListArray.from_arrays(np.searchsorted(token_borders, word_borders), ids)
        return word_ids.take(words.indices).flatten().to_numpy()

    def always_parts(self, pair: str) -> bool:
        return bool(_PARTED.fullmatch(pair)) and not any(pair in token for token in self.added)

    def _encode_all(self, text: str) -> np.ndarray | None:
        if not self._engines_agree_on(text):
            return None
        try:
            return self._encoding.encode_to_numpy(text, allowed_special="all")
        except ValueError:  # a million spaces in a row overflow the pattern's stack
            return None

    def _engines_agree_on(self, text: str) -> bool:
        """The two regex engines may know different versions of Unicode."""
        if text.isascii():
            return True
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        codes = codes[codes > 127]
        for code in np.unique(codes[~self._agreed[codes]]).tolist():
            for member, probe in self._probes.items():
                joins = len(self._pre_tokenizer.pre_tokenize_str(member + chr(code))) == 1
                if joins != bool(probe.encode_ordinary(chr(code))):
                    return False
            self._agreed[code] = True
        return True


def _is_plain_byte_level(definition: dict[str, Any]) -> bool:
    model, splitter = definition["model"], definition["pre_tokenizer"] or {}
    extras = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    return (
        model["type"] == "BPE"
        and not any(model.get(extra) for extra in extras)
        and definition["normalizer"] is None
        and splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter["add_prefix_space"]
    )


def _added_tokens(tokens: list[dict[str, Any]]) -> dict[str, int]:
    if any(token[rule] for token in tokens for rule in ("lstrip", "rstrip", "single_word")):
        raise NotEquivalent("an added token depends on the text around it")
    added = {token["content"]: token["id"] for token in tokens}
    beginnings = {text[:size] for text in added for size in range(1, len(text))}
    endings = {text[size:] for text in added for size in range(1, len(text))}
    listed = "\n".join(added)
    if beginnings & endings or any(listed.count(text) > 1 for text in added):
        raise NotEquivalent("added tokens overlap")
    return added


def _ranks(model: dict[str, Any], merger: Any) -> dict[bytes, int]:
    """tiktoken joins any two neighbours that spell a token, lowest id first; BPE joins only
    listed pairs, in the list's order. They agree if ids follow that order and BPE makes each
    token from its own spelling, since then no other pair can ever spell it."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in printable]
    to_byte = {byte: byte for byte in printable} | dict(enumerate(hidden, 256))
    vocabulary = model["vocab"]
    merged = [left + right for left, right in model["merges"]]
    if not all(chr(code) in vocabulary for code in to_byte):
        raise NotEquivalent("the vocabulary lacks some bytes")
    if model.get("ignore_merges") or not all(
        vocabulary[earlier] < vocabulary[later] for earlier, later in pairwise(merged)
    ):
        raise NotEquivalent("the ids do not follow the merges")
    if not all(len(merger.tokenize(token)) == 1 for token in merged):
        raise NotEquivalent("the merges cannot reach every token")
    tokens = [*map(chr, to_byte), *merged]
    return {token.translate(to_byte).encode("latin-1"): vocabulary[token] for token in tokens}
