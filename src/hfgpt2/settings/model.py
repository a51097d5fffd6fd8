"""Which model and tokenizer a run starts from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.shipped import shipped

GPT2 = "openai-community/gpt2"
_SHORT_NAMES = {
    name: f"openai-community/{name}"
    for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "openai-gpt")
}
_SHORT_NAMES |= {"distilgpt2": "distilbert/distilgpt2", "t5-small": "google-t5/t5-small"}
_SHORT_NAMES |= {
    f"bert-{name}": f"google-bert/bert-{name}"
    for name in (
        *("base-uncased", "base-cased", "base-chinese", "base-multilingual-cased"),
        *("large-uncased", "large-cased"),
    )
}


def full_name(name: str) -> str:
    """A path made absolute, so that it never passes for a Hub id; or the Hub id, with its owner."""
    path = user_path(name)
    return str(path.absolute()) if path.exists() else _SHORT_NAMES.get(name.lower(), name)


def config_source(name: str) -> str:
    """As `full_name`, but the short name of a shipped config stands for that file."""
    is_shipped = name.lower() in (known := shipped("config_name")) and not Path(name).exists()
    return str(known[name.lower()]) if is_shipped else full_name(name)


@dataclass(frozen=True)
class ModelSettings:
    """Model"""

    model_name_or_path: str | None = flag(
        None, "the model to start from, as a Hub name or a folder; by default gpt2, or BERT for mlm"
    )
    model_type: str | None = flag(None, "train this architecture from scratch, such as gpt2")
    config_overrides: str | None = flag(
        None, "values to change in the model's config, such as n_layer=6,attn_pdrop=0"
    )
    config_name: str | None = flag(
        None,
        "a model config, as a Hub name, a path or a shipped name; without --model_name_or_path, "
        "training starts from random weights",
    )
    tokenizer_name: str | None = flag(
        None, "a tokenizer to use in place of the model's, as a Hub name, a folder or a file"
    )
    add_tokens: tuple[str, ...] = flag(
        (),
        "tokens to add to the tokenizer; the model's embeddings grow to hold them",
        verbatim=True,
    )
    max_positions: int | None = flag(None, "extend the model's context to this many tokens")
    cache_dir: str | None = flag(
        None, "the folder for downloads and tokenized data; by default Hugging Face's cache"
    )
    use_fast_tokenizer: bool = flag(
        True, "has no effect, since Transformers now has only fast tokenizers"
    )
    model_revision: str = flag("main", "the model's branch, tag or commit on the Hub")
    token: str | None = field(
        default=None,
        repr=False,
        metadata={"help": "a token for private Hub repositories; by default your login"},
    )
    trust_remote_code: bool = flag(False, "allow Python code that comes with the model to run")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = flag(
        None, "another way to give --precision; the saved weights stay float32"
    )

    def __post_init__(self) -> None:
        for name in ("model_name_or_path", "model_type", "config_name", "tokenizer_name"):
            value = getattr(self, name)
            if value is not None and not value.strip():
                raise UserError(f"--{name}: the value is empty. Give one, or leave the flag out.")
        if self.max_positions is not None and self.max_positions < 2:
            raise UserError(f"--max_positions: {self.max_positions} is too few. Give 2 or more.")
        if not all(self.add_tokens):
            raise UserError("--add_tokens: a token is empty. Quote each one, as in '<|user|>'.")
        _ = self.overrides

    @property
    def from_scratch(self) -> bool:
        return self.model_name_or_path is None and bool(self.model_type or self.config_name)

    @property
    def base_model(self) -> str | None:
        """The full Hub id or the absolute folder of the starting weights; None from scratch."""
        return None if self.from_scratch else full_name(self.model_name_or_path or GPT2)

    @property
    def overrides(self) -> dict[str, str]:
        """--config_overrides as keys and unparsed values."""
        pairs: dict[str, str] = {}
        item = ""
        for piece in (self.config_overrides or "").split(","):
            item += piece
            if item.count("[") > item.count("]"):  # The comma is inside a list.
                item += ","
                continue
            key, _, value = (part.strip() for part in item.partition("="))
            if item.strip() and not (key and value):
                break
            if key:
                pairs[key] = value
            item = ""
        if item:
            raise UserError(
                f"--config_overrides: {item.strip()!r} is not key=value. "
                "Write it like n_layer=6,attn_pdrop=0."
            )
        return pairs
