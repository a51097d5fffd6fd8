"""Find and load a trained model for `eval`, `generate` and `predict`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hfgpt2.compat.deepspeed_setup import prepare_deepspeed
from hfgpt2.compat.swapping import variable_set
from hfgpt2.errors import UserError
from hfgpt2.models.adapters import stored_vocabulary
from hfgpt2.models.configs import stored_config
from hfgpt2.models.sources import Source
from hfgpt2.models.tensor_slices import check_launch, check_splittable, slicing
from hfgpt2.models.tokenizers import load_tokenizer, warn_of_foreign_tokenizer
from hfgpt2.models.weights.files import held, unwrapped
from hfgpt2.models.weights.fitting import by_model_names, fitted
from hfgpt2.models.weights.loading import empty_model, fill, weight_stream, weights_for
from hfgpt2.parallel import cores
from hfgpt2.parallel.launcher import place
from hfgpt2.parallel.ranks import Ranks, joined
from hfgpt2.settings import hardware
from hfgpt2.settings.commands.serving import ServingSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.storage.shards import Named
from hfgpt2.storage.stored import StoredModel, find_model

_TIMEOUT_SECONDS = 1800  # Trainer's


@dataclass(frozen=True)
class Served:
    """A model whose weights have not been read yet."""

    source: Source
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stored: StoredModel | None  # None for a Hub name, or a folder in the old pickled format


@contextmanager
def serving_ranks(serving: ServingSettings) -> Iterator[Ranks]:
    """Each `--mp_size` neighbouring ranks hold one copy of the model, and must get equal inputs."""
    slices = serving.mp_size
    check_launch(slices)
    device_type = hardware.device_type(serving.use_cpu)
    hardware.check_cards(device_type, place().local_size)
    if slices > 1:
        prepare_deepspeed(device_type)
    with joined(
        device_type, use_deepspeed=slices > 1, backend=None, timeout_seconds=_TIMEOUT_SECONDS
    ) as ranks:
        yield replace(ranks, slices=slices)


@contextmanager
def own_process(serving: ServingSettings) -> Iterator[Ranks]:
    """For a call from Python: no group is joined, and the process is left as it was found."""
    device_type = hardware.device_type(serving.use_cpu)
    hardware.check_cards(device_type, 1)
    cards = [torch.cuda.current_device()] if device_type == "cuda" else []
    threads = torch.get_num_threads()
    with variable_set("DS_ACCELERATOR", device_type), torch.random.fork_rng(cards):
        if cores.THREADS not in os.environ:  # PyTorch does not see a container's quota
            torch.set_num_threads(min(threads, cores.cores_of_a_rank(1)))
        try:
            yield Ranks(0, 1, torch.device(device_type, *cards))
        finally:
            torch.set_num_threads(threads)


def find_served(settings: ModelSettings) -> Served:
    """A Hub name, a model folder, a run's output folder, a checkpoint or an adapter."""
    if settings.from_scratch:
        raise UserError(
            "--model_name_or_path: it is missing, and a config alone has no weights. Name a "
            "trained model."
        )
    if stored := _stored(Path(str(settings.base_model))):
        settings = replace(settings, model_name_or_path=str(stored.folder))
    source = Source.named_by(settings, "model_name_or_path")
    assert source is not None
    config, tokenizer = stored_config(settings), load_tokenizer(settings)
    if source.adapter_options is not None:
        # As in training, the tokens that come with an adapter may have no stored rows.
        own = 0 if settings.tokenizer_name else len(tokenizer)
        config.vocab_size = max(config.vocab_size, stored_vocabulary(source), own)
    if len(tokenizer) > (vocabulary := config.get_text_config().vocab_size):
        raise UserError(
            f"{source}: the tokenizer has {len(tokenizer):,} tokens and the model only "
            f"{vocabulary:,}. Name the one that it was trained with in --tokenizer_name."
        )
    warn_of_foreign_tokenizer(settings, tokenizer)
    return Served(source, config, tokenizer, stored)


def _stored(folder: Path) -> StoredModel | None:
    if not folder.is_absolute() or not folder.is_dir():
        return None
    is_old_model = any(folder.glob("pytorch_model*")) and not (folder / "run.json").exists()
    return None if is_old_model else find_model(folder)


def load_served(
    served: Served, serving: ServingSettings, ranks: Ranks, auto_class: Any
) -> PreTrainedModel:
    """The stock model in evaluation mode, on this rank's device and in the precision asked for."""
    check_splittable(served.config, ranks.slices)
    dtype = hardware.DTYPES[hardware.usable_precision(serving.precision, ranks.device.type, set())]
    model = empty_model(served.source.settings, served.config, auto_class)
    weights = _placed(_weights(served, model, auto_class), ranks.device, dtype)
    fill(model, slicing(model, weights, ranks) if ranks.slices > 1 else weights)
    model.config.dtype = dtype
    return model.to(ranks.device).eval().requires_grad_(False)


def _weights(served: Served, empty: PreTrainedModel, auto_class: Any) -> Named:
    source, config = served.source, served.config
    if not (served.stored and served.stored.zero_tag):
        return weight_stream(source.settings, config, auto_class=auto_class, new_head=False)
    tensors = {unwrapped(name): value for name, value in served.stored.weights()}
    named = by_model_names(held(tensors), empty, source)
    return weights_for(empty, fitted(named, empty, config, source, new_head=False))


def _placed(weights: Named, device: torch.device, dtype: torch.dtype) -> Named:
    for name, value in weights:
        # T5's feed-forward outputs overflow fp16, so Transformers too keeps them in fp32.
        is_kept = dtype == torch.float16 and name.endswith(".wo.weight")
        yield name, value.to(device, dtype if value.is_floating_point() and not is_kept else None)
