"""The flags of `predict`."""

from dataclasses import dataclass
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.fields import flag
from hfgpt2.settings.task import PAIR_HELP


@dataclass(frozen=True)
class PredictSettings:
    """Predictions"""

    test_file: tuple[str, ...] = flag(
        (), "the rows to classify: TSV, CSV, JSON Lines, or a text file with one row on each line"
    )
    output_file: str = flag("", "the TSV file to write, with a label for each row")
    output_prob: bool = flag(False, "add a column named prob, with the probability of each label")
    text_column: str | None = flag(None, "the column with the text; by default, text or text_a")
    text_pair_column: str | None = flag(None, PAIR_HELP)
    block_size: int | None = flag(
        None, "cut texts to this many tokens; by default the length used in training"
    )
    per_device_eval_batch_size: int = flag(32, "rows that a device classifies at once")
    encoding: str = flag("utf-8", "the encoding of --test_file")
    input_format: Literal["auto", "text", "csv", "json"] = flag(
        "auto",
        "read the rows in this format, whatever their file ending; useful for standard input",
    )

    def __post_init__(self) -> None:
        if not self.test_file:
            raise UserError("--test_file: it is missing. Name the rows to classify.")
        if not self.output_file:
            raise UserError("--output_file: it is missing. Name a file such as predictions.tsv.")
        if self.per_device_eval_batch_size < 1:
            raise UserError(
                f"--per_device_eval_batch_size: {self.per_device_eval_batch_size} is too small. "
                "Give at least 1."
            )
        DataSettings(block_size=self.block_size, encoding=self.encoding)  # checks them
