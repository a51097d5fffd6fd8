"""What `hfgpt2 export` reads and writes."""

from dataclasses import dataclass
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class ExportSettings:
    """Export"""

    checkpoint: str = flag(
        "",
        "what to export: a checkpoint, a run's folder, an adapter or a model folder",
        positional=True,
    )
    output_dir: str | None = flag(
        None, "the folder to write; without it, --push_to_hub uploads the model as it is"
    )
    overwrite_output_dir: bool = flag(False, "replace the model in a folder that is not empty")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "the type of the written weights; auto keeps them as they are stored"
    )
    config_name: str | None = flag(None, "the config, for a checkpoint that has none")
    tokenizer_name: str | None = flag(None, "the tokenizer, for a checkpoint that has none")
    trust_remote_code: bool = flag(False, "allow Python code that comes with the model to run")
    output_format: Literal["transformers", "gguf"] = flag(
        "transformers", "gguf writes model.gguf for llama.cpp, and a Modelfile for Ollama"
    )
    quantize: Literal["none", "int8"] = flag("none", "8-bit weights (Q8_0) in a GGUF file")

    def __post_init__(self) -> None:
        if not self.checkpoint:
            raise UserError("No checkpoint is named. Run: hfgpt2 export FOLDER --output_dir DIR")
        if self.output_format == "gguf" and not self.output_dir:
            raise UserError("--output_format gguf: it needs a folder. Add --output_dir DIR.")
        if self.quantize != "none" and self.output_format != "gguf":
            raise UserError("--quantize: only GGUF files are quantized. Add --output_format gguf.")
        if self.quantize != "none" and self.dtype != "auto":
            raise UserError("--quantize and --dtype: each sets the weights' type. Leave one out.")
