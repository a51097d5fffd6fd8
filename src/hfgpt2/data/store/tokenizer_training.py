"""A byte-level BPE learned from the training text, for a new language or alphabet."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from hfgpt2.data.read.documents import Reader
from hfgpt2.data.read.sources import TOKEN_KINDS, DataFile
from hfgpt2.data.splits import find_all_sources, names_of, no_text
from hfgpt2.data.store.cache import DataCache, writing_whole
from hfgpt2.data.store.tokenizing import text_fingerprint
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
MOST_CHARACTERS = 200_000_000  # the learner holds every distinct word in memory
_LONGEST_TEXT = 4096  # and its time grows faster than the length of a word


def train_tokenizer(settings: DataSettings, *, cache_dir: str | None, token: str | None) -> Any:
    """The same text gives the same tokenizer. One rank learns it while the others wait."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    size = settings.train_tokenizer
    assert size is not None
    cache = DataCache.at(cache_dir, settings.overwrite_cache)
    sources, _ = find_all_sources(settings, cache, cache_dir, token)
    if not sources or any(source.kind in TOKEN_KINDS for source in sources):
        raise UserError(
            "--train_tokenizer: it learns from text, not from tokens. Give text as --train_file, "
            "or name the tokenizer of the token files with --tokenizer_name."
        )
    with cache.entry(f"tokenizer-{text_fingerprint(sources, settings, cache, size)}.json") as path:
        if not cache.is_fresh(path):
            logger.info("Learning a tokenizer of %d tokens from %s.", size, names_of(sources))
            learned = _learn(_texts(sources, settings), size)
            with writing_whole(path) as file:
                file.write(learned.to_str().encode())
        backend = Tokenizer.from_file(str(path))
    if backend.get_vocab_size() < size:
        logger.warning(
            "--train_tokenizer %d: the text gives only %d tokens.", size, backend.get_vocab_size()
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT
    )


def _learn(texts: Iterator[str], size: int) -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _texts(sources: Sequence[DataFile], settings: DataSettings) -> Iterator[str]:
    """All the text or, if there is too much, the beginning of each file."""
    reader = Reader(settings, END_OF_TEXT)
    total_bytes = sum(source.size for source in sources)
    is_empty, is_partial = True, False
    for source in sources:
        left = MOST_CHARACTERS * source.size / max(total_bytes, 1)
        for fragment, _ in reader.fragments(source):
            if left <= 0:
                is_partial = True
                break
            left -= len(fragment)
            for text in fragment.split(END_OF_TEXT):
                is_empty = is_empty and not text.strip()
                yield from (
                    text[at : at + _LONGEST_TEXT] for at in range(0, len(text), _LONGEST_TEXT)
                )
    if is_empty:
        raise no_text(sources)
    if is_partial:
        logger.info(
            "It learns from the first %s characters, over all files.", f"{MOST_CHARACTERS:,}"
        )
