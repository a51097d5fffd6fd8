"""What `hfgpt2 shrink` reads, keeps and writes."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag
from hfgpt2.settings.model import ModelSettings

_EXAMPLE = "hfgpt2 shrink gpt2 --num_layers 4 --output_dir small"


@dataclass(frozen=True)
class ShrinkSettings:
    """Shrink"""

    model: str = flag(
        "", "the model to shrink: a Hub name, a model folder or a run's folder", positional=True
    )
    model_name_or_path: str = flag("", "the same as MODEL")
    num_layers: int | None = flag(
        None, "keep this many layers, evenly spaced from the first to the last"
    )
    keep_layers: tuple[str, ...] = flag(
        (), "keep these layers instead, counted from 0, as in 0-2,6,11"
    )
    output_dir: str = flag("", "the model folder to write")
    overwrite_output_dir: bool = flag(False, "replace the model in a folder that is not empty")
    tokenizer_name: str | None = flag(None, "the tokenizer, for a model that has none")
    cache_dir: str | None = flag(None, "the folder for downloads; by default Hugging Face's cache")
    model_revision: str = flag("main", "the model's branch, tag or commit on the Hub")
    token: str | None = field(
        default=None,
        repr=False,
        metadata={"help": "a token for private Hub repositories; by default your login"},
    )
    trust_remote_code: bool = flag(False, "allow Python code that comes with the model to run")

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.model_name_or_path):
            raise UserError(f"Name one model, as in: {_EXAMPLE}")
        if (self.num_layers is None) == (not self.keep_layers):
            raise UserError(f"Give either --num_layers or --keep_layers, as in: {_EXAMPLE}")
        if self.num_layers is not None and self.num_layers < 1:
            raise UserError(f"--num_layers: {self.num_layers} is too few. Give 1 or more.")
        if not self.output_dir:
            raise UserError("--output_dir: it is missing. Name a folder for the smaller model.")
        if self.keep_layers:
            self._named_spans()

    @property
    def source(self) -> ModelSettings:
        return ModelSettings(
            self.model or self.model_name_or_path,
            tokenizer_name=self.tokenizer_name,
            cache_dir=self.cache_dir,
            model_revision=self.model_revision,
            token=self.token,
            trust_remote_code=self.trust_remote_code,
        )

    def kept_of(self, count: int) -> list[int]:
        """The layers to keep of a model that has `count`."""
        if (wanted := self.num_layers) is None:
            spans = self._named_spans()
            if (last := spans[-1][-1]) >= count:
                raise UserError(
                    f"--keep_layers: there is no layer {last}. The model has 0 to {count - 1}."
                )
            return [layer for span in spans for layer in span]
        if wanted > count:
            raise UserError(f"--num_layers {wanted}: the model has only {count}. Give fewer.")
        return [round(place * (count - 1) / max(1, wanted - 1)) for place in range(wanted)]

    def _named_spans(self) -> list[range]:
        text = re.sub(r"\s*-\s*", "-", " ".join(self.keep_layers).strip("[]() "))
        spans = []
        for word in text.replace(",", " ").split() or [text]:
            if not (ends := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)):
                raise UserError(
                    f"--keep_layers: {word!r} is no layer. Count from 0, as in 0-2,6,11."
                )
            spans.append(range(int(ends[1]), int(ends[2] or ends[1]) + 1))
        if not all(spans) or any(one.stop > later.start for one, later in pairwise(spans)):
            raise UserError("--keep_layers: name each layer once, in rising order.")
        return spans
