"""What `hfgpt2 export` reads and writes."""

from dataclasses import dataclass
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class ExportSettings:
    """Export"""

    checkpoint: str = flag("", "a checkpoint, an output folder or a model folder", positional=True)
    output_dir: str | None = flag(None, "the model folder to write; leave it out to only push")
    overwrite_output_dir: bool = flag(False, "replace the model in a folder that is not empty")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "of the written weights; auto keeps them as they are stored"
    )
    config_name: str | None = flag(None, "the config, for a checkpoint that has none")
    tokenizer_name: str | None = flag(None, "the tokenizer, for a checkpoint that has none")
    trust_remote_code: bool = flag(False, "run code that comes with the model")

    def __post_init__(self) -> None:
        if not self.checkpoint:
            raise UserError("No checkpoint is named. Run: hfgpt2 export FOLDER --output_dir DIR")
