"""Which text or tokens a run reads, and how they become blocks."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag

_MINIMA = {
    "block_size": 3,
    "max_train_samples": 1,
    "max_eval_samples": 1,
    "preprocessing_num_workers": 1,
    "row_length": 2,
    "train_tokenizer": 257,  # every byte, and the end-of-text token
}


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    train_file: tuple[str, ...] = flag(
        (),
        "the training data: text, CSV, JSON, Parquet, FASTA or token files, quoted globs, "
        "folders, or - for standard input",
    )
    validation_file: tuple[str, ...] = flag(
        (),
        "the data to evaluate on, in the same forms as --train_file; by default a held-out part "
        "of the training data",
    )
    dataset_name: str | None = flag(
        None,
        "a Hub data set, such as openwebtext, or a data set's folder, in place of --train_file",
    )
    dataset_config_name: str | None = flag(
        None, "the data set's configuration, such as wikitext-2-raw-v1"
    )
    streaming: bool = flag(
        False, "tokenize the data as it is needed, without downloading or storing all of it"
    )
    block_size: int | None = flag(
        None,
        "tokens in each sequence, which is called a block; by default 1024, or the model's "
        "context if that is shorter",
    )
    packing: Literal["concatenate", "isolated"] = flag(
        "concatenate",
        "concatenate cuts the joined documents into blocks; isolated packs whole documents, which "
        "cannot attend to each other",
    )
    validation_split_percentage: float | None = flag(
        None,
        "the percentage of the training data to hold out for validation; by default 5, up to "
        "about 4 million tokens",
    )
    max_train_samples: int | None = flag(None, "train on only the first so many blocks or rows")
    max_eval_samples: int | None = flag(None, "evaluate on only the first so many blocks or rows")
    text_column: str | None = flag(
        None,
        "the column with the text, or a path in nested rows such as data.text; by default the "
        "column named text, or the only one with text",
    )
    line_by_line: bool = flag(False, "treat each line of a text file as a document")
    keep_linebreaks: bool = flag(True, "keep the line breaks of a text file")
    encoding: str = flag("utf-8", "the encoding of text, CSV, JSON and FASTA files")
    input_format: Literal["auto", "text", "csv", "json", "fasta"] = flag(
        "auto", "read the data in this format, whatever its file ending; useful for standard input"
    )
    row_length: int | None = flag(
        None, "tokens in each row of a GPT-Neo .map token file; by default 2048 or 2049"
    )
    train_tokenizer: int | None = flag(
        None,
        "train a new byte-level BPE tokenizer with this many tokens, for a model that starts from "
        "scratch",
    )
    preprocessing_num_workers: int | None = flag(
        None, "threads for tokenizing; by default one for each core"
    )
    overwrite_cache: bool = flag(
        False, "tokenize again instead of using the cache; edited data is noticed without this"
    )
    dataset_revision: str | None = flag(None, "the Hub data set's branch, tag or commit")
    start_token: bool = flag(
        True,
        "begin every block with the start token, for tokenizers that put one before each text, as "
        "Llama's does",
    )
    data_weights: tuple[float, ...] = flag(
        (),
        "one weight for each name in --train_file: the sources are mixed in these proportions, "
        "and each gets its own validation loss",
    )

    def __post_init__(self) -> None:
        for name, least in _MINIMA.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise UserError(f"--{name}: {value} is too small. Give at least {least}.")
        share = self.validation_split_percentage
        if share is not None and not 0 <= share < 100:
            raise UserError(
                f"--validation_split_percentage: {share:g} is out of range. "
                "Give at least 0 and less than 100."
            )
        if self.dataset_name and self.train_file:
            raise UserError("--dataset_name and --train_file both name training data. Drop one.")
        if self.dataset_name is not None and not self.dataset_name.strip():
            raise UserError("--dataset_name: the name is empty. Give a Hub data set or a folder.")
        for name in ("dataset_config_name", "dataset_revision"):
            if getattr(self, name) and not self.dataset_name:
                raise UserError(f"--{name}: no data set is named. Add --dataset_name.")
        if (*self.train_file, *self.validation_file).count("-") > 1:
            raise UserError("-: standard input can be read only once. Name a file for the rest.")
        if self.data_weights:
            self._check_weights()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(
                f"--encoding: {self.encoding!r} is unknown. Give one such as cp1252 or utf-16."
            ) from None

    def _check_weights(self) -> None:
        weights, count = self.data_weights, len(self.train_file)
        if self.dataset_name:
            raise UserError(
                "--data_weights: --dataset_name is one source. Run `hfgpt2 prepare` on each data "
                "set, and name their folders in --train_file."
            )
        if len(weights) != count or count < 2:
            raise UserError(
                f"--data_weights has {len(weights)}, and --train_file names {count}. Name two or "
                "more sources, and give a weight for each. A folder or a quoted glob is one source."
            )
        if min(weights) < 0 or not max(weights):
            raise UserError("--data_weights: make each 0 or more, and at least one above 0.")
        if len(self.validation_file) not in (0, 1, count):
            raise UserError(
                f"--validation_file: with --data_weights, name one for each of the {count} "
                "sources, in their order, or a single one for the whole run."
            )

    @property
    def shares(self) -> list[float]:
        """Of each source in a mixture. Weights of 7 3 and of 0.7 0.3 give the very same."""
        weights = [Fraction(str(weight)) for weight in self.data_weights]
        return [float(weight / sum(weights)) for weight in weights]

    @property
    def is_sample(self) -> bool:
        """No data was given, so the run uses the built-in sample."""
        return not (self.train_file or self.validation_file or self.dataset_name)
