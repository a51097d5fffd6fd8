"""Write a plain Transformers folder from a stream of weights."""

import copy
import inspect
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.compat.error_messages import os_errors
from hfgpt2.errors import UserError
from hfgpt2.models.end_tokens import with_end_token
from hfgpt2.models.families import name_in_files
from hfgpt2.models.heads import head_of, set_head
from hfgpt2.models.sources import quiet
from hfgpt2.models.weights.files import unwrapped
from hfgpt2.storage import atomic, shards
from hfgpt2.storage.replacing import move_in

CONFIG = "config.json"


def save_model(
    folder: str | Path,
    tensors: Iterable[tuple[str, torch.Tensor]],
    *,
    config: PreTrainedConfig,
    generation_config: GenerationConfig | None,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype = torch.float32,
    keep_architecture: bool = False,
) -> list[str]:
    """Save a model among the folder's other files, and return the names written.

    Pass the config as it was loaded: Trainer turns `use_cache` off in the model's own.
    """
    folder = Path(folder)
    with atomic.scratch_folder(folder / "model") as staged, quiet():
        shards.write_shards(staged, "model", _converted(tensors, config, dtype))
        _write_config(staged, config, dtype, keep_architecture)
        if generation_config is not None:
            generation_config = with_end_token(generation_config, config, tokenizer)
            # Its save_pretrained refuses sampling values that many published models carry.
            generation_config.to_json_file(staged / "generation_config.json")
        with os_errors(folder):
            tokenizer.save_pretrained(staged)
        atomic.sync_tree(staged)
        return move_in(staged, folder)


def _converted(
    tensors: Iterable[tuple[str, torch.Tensor]], config: PreTrainedConfig, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        result = tensor.detach().to(dtype) if tensor.is_floating_point() else tensor
        if dtype == torch.float16 and (result.isinf() & tensor.isfinite()).any():
            raise UserError(f"--dtype float16: {name} has values too large for it. Use bfloat16.")
        yield name_in_files(unwrapped(name), config), result


def _write_config(
    folder: Path, config: PreTrainedConfig, dtype: torch.dtype, keep_architecture: bool
) -> None:
    config = copy.deepcopy(config)
    config.dtype = dtype
    config.name_or_path = ""
    if not (keep_architecture and config.architectures):
        set_head(config, head_of(config))
    if config.model_type == "gpt2":
        config.n_ctx = config.n_positions  # llama.cpp reads it.
    config.save_pretrained(folder)
    if config.is_remote_code():
        # The model's own code, which Transformers keeps beside the config's.
        for code in Path(inspect.getfile(type(config))).parent.glob("[!_]*.py"):
            shutil.copyfile(code, folder / code.name)
