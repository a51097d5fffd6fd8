"""From files of prompts and answers to tokenized rows: cached, prepared, or a window at a time."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar, TypedDict, get_args

import numpy as np
import xxhash
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from hfgpt2.data.answer_tokens import AnswerEncoder, AnswerTokens, Lost
from hfgpt2.data.chat_templates import DEFAULT_TEMPLATE, ChatTemplate
from hfgpt2.data.conversations import Dialogue
from hfgpt2.data.dialogue_rows import DialogueReader
from hfgpt2.data.inspection import require_text_kept
from hfgpt2.data.read.rows import TABLE_KINDS
from hfgpt2.data.read.sources import TOKEN_KINDS, DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.data.splits import held_out_size, names_of
from hfgpt2.data.store.cache import DataCache, beside, digest, file_digest, write_json
from hfgpt2.data.store.row_tokens import RECORD, ROWS, MaskedRow, RowTokens, is_whole, write_rows
from hfgpt2.data.store.token_files import open_token_file, read_sidecar
from hfgpt2.data.store.tokens import TokenFile
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.shipped import shipped
from hfgpt2.settings.task import TaskSettings
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

CUTS: tuple[Lost | None, ...] = (None, *get_args(Lost))
_LOSSES = {
    "turns": "lost old turns",
    "prompt": "lost the start of the prompt",
    "answer": "lost the end of the answer, and get no end token",
}
ROWS_AT_ONCE = 256
_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 64, 512
_MOST_HELD_OUT_ROWS = 2_000
_SHOWN_CHARACTERS = 600
_PLAIN, _CHAT = "plain", "chat"


class PreparedRows(TypedDict):
    """What `hfgpt2 prepare` fixed, and so what a run cannot change."""

    chat_template: str | None
    train_on_prompt: bool


class _CacheRecord(TypedDict):
    tokens: int
    rows: int
    digest: str
    skipped: dict[str, int]
    shapes: dict[str, int]
    forms: list[str]


def group_of(dialogue: Dialogue) -> int:
    return xxhash.xxh64_intdigest(dialogue.opening.strip().encode()) >> 1  # fits an int64


def prepared_rows(source: DataFile) -> PreparedRows | None:
    """None for any other file."""
    return (read_sidecar(Path(source.path)) or {}).get("rows") if source.kind == "bin" else None


class RowLoader:
    """It puts the chat template on the tokenizer, if a row needs one."""

    reader_type: ClassVar[type[DialogueReader]] = DialogueReader
    # Part of the cache's key. Raise the number when the same rows would give other ids or masks.
    format: ClassVar[tuple[str, int]] = ("answers", 1)
    takes_prepared: ClassVar[bool] = True

    def __init__(
        self,
        task: TaskSettings,
        data: DataSettings,
        tokenizer: PreTrainedTokenizerBase,
        block_size: int,
    ) -> None:
        self._task, self._data, self._tokenizer = task, data, tokenizer
        self.block_size = block_size
        self._reader = self.reader_type(data.encoding, task.prompt_column, task.completion_column)
        self._answers = AnswerEncoder(tokenizer)
        self.encoder = self._answers.encoder
        self._forms: set[str] = set()  # that the rows so far have had
        default = shipped("chat_template")[DEFAULT_TEMPLATE].read_text("utf-8")
        self._rules = digest(
            *(self.format, self.encoder.fingerprint, block_size, task.train_on_prompt),
            tokenizer.chat_template or default,
            *(bool(task.chat_template), task.prompt_column, task.completion_column, data.encoding),
        )

    @property
    def template(self) -> ChatTemplate | None:
        return self._answers.template if _CHAT in self._forms else None

    @property
    def sidecar(self) -> PreparedRows:
        return {
            "chat_template": self._tokenizer.chat_template if self.template else None,
            "train_on_prompt": self._task.train_on_prompt,
        }

    def fingerprint(self, sources: Sequence[DataFile], cache: DataCache) -> str:
        return digest(self._rules, [(source.kind, source.digest(cache)) for source in sources])

    def load(self, sources: Sequence[DataFile], cache: DataCache, vocab_size: int) -> RowTokens:
        if self.takes_prepared and all(map(prepared_rows, sources)):
            files = [self._open_prepared(source, cache, vocab_size) for source in sources]
            return self._not_too_long(RowTokens.beside(files), names_of(sources))
        self.check(sources)
        with cache.entry(f"rows-{self.fingerprint(sources, cache)}.bin") as path:
            record, dtype = beside(path, ".json"), self.encoder.dtype
            facts = json.loads(record.read_bytes()) if cache.is_fresh(record) else None
            if facts and is_whole(path, facts["tokens"], facts["rows"], dtype):
                logger.info("Using the cached tokens in %s.", path)
            else:
                write_json(record, facts := self._write(path, sources))
        tally = Tally(skipped=Counter(facts["skipped"]), shapes=Counter(facts["shapes"]))
        tally.report(names_of(sources))
        if not facts["rows"]:
            raise self._no_rows(sources)
        self._note_forms(facts["forms"])
        file = TokenFile(path, dtype, 0, facts["tokens"], facts["digest"], vocab_size=vocab_size)
        return RowTokens.beside([file])

    def check(self, sources: Sequence[DataFile]) -> None:
        """A wrong column in the last file should not surface after hours."""
        for source in sources:
            if source.kind not in (*TABLE_KINDS, "text") or prepared_rows(source):
                is_tokens = self.takes_prepared and source.kind in TOKEN_KINDS
                raise UserError(
                    f"{source.name}: --task {self._task.task} reads rows of prompts and answers. "
                    "Give JSON, CSV or Parquet files"
                    + (", or only files from `hfgpt2 prepare --task sft`." if is_tokens else ".")
                )
            if type(source) is DataFile:
                next(self.dialogues(source, Tally()), None)

    def dialogues(self, source: DataFile, tally: Tally) -> Iterator[Dialogue]:
        found = self._reader.answered(source, tally, streamed=self._data.streaming)
        # Who names a template wants it used.
        return map(Dialogue.as_chat, found) if self._task.chat_template else found

    def encode(self, dialogues: Sequence[Dialogue]) -> RowTokens:
        """In memory."""
        self._note_forms(map(_form, dialogues))
        return RowTokens.of(list(self._encoded(dialogues, Tally())))

    def require_text_kept(self, name: str, dialogues: Sequence[Dialogue]) -> None:
        spread = dialogues[:: -(-len(dialogues) // _SAMPLED_ROWS)]
        texts = [text for row in spread for text in (row.opening, row.answers[0])]
        require_text_kept(name, [text[:_SAMPLED_CHARACTERS] for text in texts], self.encoder)

    def show_example(self, row: MaskedRow) -> str:
        text = self._shown(row)
        logger.info("The first example, with what is learned inside [[ ]]: %r", text)
        return text

    def report(self, name: str, rows: RowTokens) -> dict[str, int]:
        """Say what there is to learn from, and return the counts."""
        tokens, targets = (int(rows.records[key].sum(dtype=int)) for key in ("length", "targets"))
        logger.info(
            "%s: %s, %s tokens, of which %s.",
            *(name, counted(len(rows), "row"), f"{tokens:,}"),
            counted(targets, "is a target", "are targets"),
        )
        cut = self.warn_of_cuts(name, rows)
        return {"rows": len(rows), "tokens": tokens, "targets": targets, "rows_cut": cut}

    def warn_of_cuts(self, name: str, rows: RowTokens) -> int:
        counts = np.bincount(rows.records["cut"], minlength=len(CUTS)).tolist()
        cut = {lost: count for lost, count in zip(CUTS, counts, strict=True) if lost and count}
        if cut:
            logger.warning(
                "%s: rows longer than --block_size: %s.",
                *(name, "; ".join(f"{count:,} {_LOSSES[lost]}" for lost, count in cut.items())),
            )
        return sum(cut.values())

    def _shown(self, row: MaskedRow) -> str:
        text = self._answers.marked(AnswerTokens(row.ids, row.is_target, 0, 0))
        if len(text) > _SHOWN_CHARACTERS:
            return f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        return text

    def _no_rows(self, sources: Sequence[DataFile]) -> UserError:
        return no_answers(sources)

    def _write(self, path: Path, sources: Sequence[DataFile]) -> _CacheRecord:
        tally, forms = Tally(), set[str]()

        def dialogues() -> Iterator[Dialogue]:
            for source in sources:
                found = self.dialogues(source, tally)
                if first := list(islice(found, _SAMPLED_ROWS)):
                    self.require_text_kept(source.name, first)
                for dialogue in chain(first, found):
                    forms.add(_form(dialogue))
                    yield dialogue

        shown = tqdm(dialogues(), "Tokenizing", unit=" rows", delay=1, mininterval=2)
        write_rows(path, self._encoded(shown, tally), self.encoder.dtype)
        with path.open("rb") as file:
            return {
                "tokens": path.stat().st_size // self.encoder.dtype.itemsize,
                "rows": beside(path, ROWS).stat().st_size // RECORD.itemsize,
                "digest": file_digest(file),
                "skipped": tally.skipped,
                "shapes": tally.shapes,
                "forms": sorted(forms),
            }

    def _encoded(self, dialogues: Iterable[Dialogue], tally: Tally) -> Iterator[MaskedRow]:
        rest, whole = iter(dialogues), self._task.train_on_prompt
        while some := list(islice(rest, ROWS_AT_ONCE)):
            groups = list(map(group_of, some))
            for row in self._answers.encode(some, self.block_size, train_on_prompt=whole):
                yield MaskedRow(row.ids, row.is_target, groups[row.row], CUTS.index(row.lost))

    def _note_forms(self, forms: Iterable[str]) -> None:
        if len(both := self._forms.union(forms)) > max(len(self._forms), 1):
            logger.warning(
                "some rows are plain prompts and some are conversations, so the model learns two "
                "formats. With --chat_template, all of them are conversations."
            )
        self._forms = both

    def _open_prepared(self, source: DataFile, cache: DataCache, vocab_size: int) -> TokenFile:
        task, stored = self._task, prepared_rows(source)
        assert stored is not None
        template = stored["chat_template"]
        is_settled = bool(task.chat_template) or (bool(template) and _CHAT in self._forms)
        for flag, differs in {
            "train_on_prompt": task.train_on_prompt and not stored["train_on_prompt"],
            "chat_template": is_settled and template != self._tokenizer.chat_template,
            "prompt_column": task.prompt_column,
            "completion_column": task.completion_column,
        }.items():
            if differs:
                raise UserError(
                    f"{source.name}: its rows are tokenized already, so --{flag} cannot change "
                    "them. Leave the flag out here, or give it to `hfgpt2 prepare`."
                )
        file = open_token_file(source, self.encoder, vocab_size, None, cache)
        if template:
            self._tokenizer.chat_template = template
        self._note_forms([_CHAT if template else _PLAIN])
        return file

    def _not_too_long(self, rows: RowTokens, name: str) -> RowTokens:
        if (longest := rows.records["length"].max()) > self.block_size:
            raise UserError(
                f"{name}: it has rows of {longest:,} tokens. Raise --block_size to that, or run "
                f"`hfgpt2 prepare` again with --block_size {self.block_size}."
            )
        return rows


def _form(dialogue: Dialogue) -> str:
    return _CHAT if dialogue.is_chat else _PLAIN


def no_answers(sources: Sequence[DataFile]) -> UserError:
    return UserError(f"{names_of(sources)}: no row has an answer. Give prompts with their answers.")


def hold_out(rows: RowTokens, data: DataSettings, name: str) -> tuple[RowTokens, RowTokens]:
    """Whole groups, in the order of their hashes: the same for every seed and order of the rows."""
    groups, sizes = np.unique(rows.records["group"], return_counts=True)
    if len(groups) < 2 or data.validation_split_percentage == 0:
        cause = "all its rows have one prompt" if len(groups) < 2 else "the share to hold out is 0"
        raise UserError(
            f"{name}: no row can be held out to evaluate on, since {cause}. Give a "
            "--validation_file, or train with --do_train alone."
        )
    wanted = max(held_out_size(len(rows), data, _MOST_HELD_OUT_ROWS), 1)
    # A common opening, such as "Hi", must not take most of the data with it.
    small = np.flatnonzero(sizes <= max(wanted, sizes.min()))
    count = min(int(np.searchsorted(sizes[small].cumsum(), wanted)) + 1, len(groups) - 1)
    is_held = np.isin(rows.records["group"], groups[small[:count]])
    logger.info(
        "%s held out for validation. None shares its prompt with a training row.",
        counted(int(is_held.sum()), "row is", "rows are"),
    )
    return rows.select(~is_held), rows.select(is_held)


def warn_of_shared_prompts(train: RowTokens, validation: RowTokens) -> None:
    if shared := int(np.isin(validation.records["group"], train.records["group"]).sum()):
        logger.warning(
            "%s of the %s %s a prompt that is also in the training data, so "
            "the model may look better than it is.",
            *(f"{shared:,}", counted(len(validation), "validation row")),
            "has" if shared == 1 else "have",
        )
