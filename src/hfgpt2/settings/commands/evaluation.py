"""How `hfgpt2 eval` scores, and where the scores go."""

from dataclasses import dataclass

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class EvaluationSettings:
    """Scoring"""

    stride: int | None = flag(None, "move the window by so many tokens; by default, a whole block")
    per_document: bool = flag(False, "score each row or document alone, and list the scores")
    last_word: bool = flag(False, "score only the last word of each row, as LAMBADA does")
    output_file: str | None = flag(None, "write the list of --per_document here, as JSON Lines")
    per_device_eval_batch_size: int | None = flag(
        None, "blocks in a batch; by default 8 on a GPU and 2 on the CPU"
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
