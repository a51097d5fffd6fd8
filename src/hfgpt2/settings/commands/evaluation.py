"""How `hfgpt2 eval` scores, and where the scores go."""

from dataclasses import dataclass
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.commands.generation import ChatSettings, SamplingSettings
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.fields import flag

_FOR_PLAIN_TEXT = ("stride", "last_word", "text_column", "line_by_line")


@dataclass(frozen=True)
class EvaluationSettings:
    """Scoring"""

    stride: int | None = flag(
        None,
        "score with a sliding window that moves by this many tokens, which gives each token more "
        "context; by default windows do not overlap",
    )
    per_document: bool = flag(
        False, "score each row, document or FASTA record alone, and list the scores"
    )
    last_word: bool = flag(False, "score only the last word of each row, as LAMBADA does")
    output_file: str | None = flag(
        None, "write the scores of --per_document to this file, as JSON Lines"
    )
    per_device_eval_batch_size: int | None = flag(
        None, "sequences that a device scores at once; by default 8 on a GPU and 2 on the CPU"
    )

    def __post_init__(self) -> None:
        for name in ("stride", "per_device_eval_batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"--{name}: {value} is too small. Give at least 1.")
        if self.stride and self.last_word:
            raise UserError("--stride: --last_word scores each row in one window. Drop --stride.")
        if self.output_file is not None and not self.per_document:
            raise UserError(
                "--output_file: it takes the scores of --per_document. Add that flag; for the "
                "totals in a file, use --json > FILE."
            )

    def batch_size(self, device_type: str) -> int:
        return self.per_device_eval_batch_size or (2 if device_type == "cpu" else 8)


@dataclass(frozen=True)
class AnswerSettings:
    """Rows of prompts and answers"""

    metric: tuple[str, ...] = flag(
        (),
        "generate answers and score them with exact_match, bleu, rouge, or a metric of the "
        "evaluate library",
    )
    task: Literal["clm", "sft"] | None = flag(
        None,
        "score all the text (clm) or only the answers (sft); by default chosen from the data's "
        "columns",
    )
    prompt_column: str | None = flag(
        None, "the column with the prompts; by default a usual name, such as prompt or instruction"
    )
    completion_column: str | None = flag(
        None,
        "the column with each row's answer, or its list of right answers; by default a usual "
        "name, such as completion or output",
    )

    def __post_init__(self) -> None:
        if not all(name.strip() for name in self.metric):
            raise UserError("--metric: a name is empty. Give exact_match, bleu or rouge.")


def wants_answers(
    how: EvaluationSettings,
    data: DataSettings,
    answering: AnswerSettings,
    chatting: ChatSettings,
    sampling: SamplingSettings,
) -> bool | None:
    """Whether the flags ask for the answers or for plain text. None leaves it to the columns."""
    if not answering.metric and (idle := _changed(sampling)):
        raise UserError(
            f"--{idle[0]}: nothing is generated without --metric. Add that, or drop it."
        )
    for_answers = [name for name in _changed(answering) + _changed(chatting) if name != "task"]
    for_text = [name for name in _changed(how) + _changed(data) if name in _FOR_PLAIN_TEXT]
    if answering.task:
        (for_answers if answering.task == "sft" else for_text).append(f"task {answering.task}")
    if for_answers and for_text:
        raise UserError(
            f"--{for_answers[0]} is for rows of prompts and answers, and --{for_text[0]} for plain "
            "text. Leave one out."
        )
    return bool(for_answers) if for_answers or for_text else None


def _changed(section: object) -> list[str]:
    return [name for name, value in vars(section).items() if value != getattr(type(section), name)]
