"""A look at the text before the long work: can it be read, and does the tokenizer keep it?"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from hfgpt2.data.read.columns import NoTextColumn
from hfgpt2.data.read.documents import Reader
from hfgpt2.data.read.sources import TOKEN_KINDS, DataFile
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings

logger = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 1 << 14
_SAMPLED_FILES = 8
_NOTED_LOSS, _REFUSED_LOSS = 0.05, 0.3
_MOST_BLANK_ROWS = 10_000
_SHOWN_CHARACTERS = 300


def inspect_sources(
    sources: Sequence[DataFile], settings: DataSettings, encoder: Encoder, *, may_download: bool
) -> list[str]:
    """A wrong column or encoding in the last file should not surface after hours. Returns how
    the first documents begin."""
    texts = [source for source in sources if source.kind not in TOKEN_KINDS]
    local = [source for source in texts if type(source) is DataFile]
    readable = local or texts[: int(may_download)]
    reader = Reader(replace(settings, streaming=True), encoder.end_text)  # never far ahead
    sample: list[str] = []
    for at, source in enumerate(readable):
        if at % -(-len(readable) // _SAMPLED_FILES):
            next(reader.fragments(source), None)
        else:
            sample += _beginning(reader, source)
    if sample:
        more = f" and {len(texts) - 1} more" if len(texts) > 1 else ""
        require_text_kept(readable[0].name + more, sample, encoder)
    return sample


def _beginning(reader: Reader, source: DataFile) -> list[str]:
    texts, left, starts = [], SAMPLE_CHARACTERS, True
    for count, (fragment, ends) in enumerate(reader.fragments(source)):
        if starts:
            texts.append("")
        texts[-1] += fragment[:left]
        left, starts = left - len(fragment), ends
        if left <= 0 or count > _MOST_BLANK_ROWS:
            break
    return [text for text in texts if text.strip()]


def reads_sole_column(
    sources: Sequence[DataFile], settings: DataSettings, encoder: Encoder
) -> bool:
    """Whether --text_column only names what a run without it has read: the column named text,
    else the only one with text at the top level."""

    def beginning(source: DataFile, column: str | None) -> list[str]:
        reader = Reader(replace(settings, text_column=column), encoder.end_text)
        try:
            return _beginning(reader, source)
        except NoTextColumn as error:
            return beginning(source, error.sole) if error.sole and not column else []
        except UserError:
            return []

    return all(beginning(each, None) == beginning(each, settings.text_column) for each in sources)


def require_text_kept(
    name: str, sample: Sequence[str], encoder: Encoder, *, may_refuse: bool = True
) -> None:
    """Letters and digits are counted, not compared: a tokenizer may change case and accents."""
    marks = sorted(encoder.special_texts, key=len, reverse=True)
    marked = re.compile("|".join(re.escape(mark) for mark in marks if mark.strip()))
    texts = [marked.sub(" ", text) for text in sample]
    kept = [encoder.decode_known(encoder.reference(text)) for text in texts]
    counts = [(_letters(text), _letters(back)) for text, back in zip(texts, kept, strict=True)]
    losses = [max(before - after, 0) for before, after in counts]
    share = sum(losses) / max(sum(before for before, _ in counts), 1)
    if share <= _NOTED_LOSS:
        return
    worst = losses.index(max(losses))
    message = (
        f"{name}: the tokenizer drops, or does not know, {share:.0%} of the letters in a sample: "
        f"{texts[worst].strip()[:40]!r} comes back as {kept[worst].strip()[:40]!r}. Use a model "
        "or a --tokenizer_name for this language."
    )
    if may_refuse and share > _REFUSED_LOSS:
        raise UserError(message)
    logger.warning("%s", message)


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def show_example(text: str, label: str | None = None) -> None:
    """Quoted, so that line breaks show and control characters do not reach the terminal."""
    logger.info(
        "The first example%s, as the model sees it: %r%s",
        "" if label is None else f" (label {label!r})",
        text[:_SHOWN_CHARACTERS],
        "..." if len(text) > _SHOWN_CHARACTERS else "",
    )
