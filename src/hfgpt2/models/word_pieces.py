"""A BERT tokenizer from a bare vocab.txt."""

import logging
import re
from pathlib import Path

from transformers import BertTokenizer

from hfgpt2.errors import UserError
from hfgpt2.settings.paths import refuse_stand_in
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_MOST_BYTES = 100_000_000


def find_vocabulary(path: Path) -> Path | None:
    """The file that is named, or the one in a folder that says nothing more of its tokenizer."""
    if path.is_file():
        return path if path.suffix.lower() == ".txt" else None
    is_bare = (path / "vocab.txt").is_file() and not any(path.glob("tokenizer*.json"))
    return path / "vocab.txt" if is_bare else None


def vocabulary_tokenizer(file: Path) -> BertTokenizer:
    """A token a line, whose number is its id."""
    refuse_stand_in(file)
    if file.stat().st_size > _MOST_BYTES:
        raise UserError(f"{file}: it is too large for a vocabulary. Name a BERT vocab.txt.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{file}: cannot read it ({error}). Save it as UTF-8 text.") from None
    # Not splitlines or strip: the Chinese vocabulary has Unicode line separators as tokens.
    tokens = [line.partition("\t")[0].strip(" ") for line in text.rstrip("\n ").split("\n")]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    if absent := [token for token in _SPECIAL_TOKENS if token not in vocabulary]:
        raise UserError(
            f"{file}: a BERT vocabulary has a token a line, and this one lacks "
            f"{', '.join(absent)}. Add a line for each."
        )
    if repeats := [at for at, token in enumerate(tokens) if vocabulary[token] != at]:
        logger.warning(
            "%s: %s repeated later, such as line %d; the later id counts.",
            *(file, counted(len(repeats), "line is", "lines are"), repeats[0] + 1),
        )
        vocabulary |= {f"[repeated{at}]": at for at in repeats}  # the ids must have no gaps
    is_cased = any(re.fullmatch("[A-Z][a-z]*", token) for token in tokens)
    logger.info(
        "%s: %s WordPiece tokens, %s.",
        *(file, f"{len(tokens):,}", "cased" if is_cased else "no capitals, so text is lowercased"),
    )
    return BertTokenizer(vocab=vocabulary, do_lower_case=not is_cased)
