"""Write a model with some of another's layers, one tensor at a time."""

import math
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig

from hfgpt2.errors import RunError, UserError
from hfgpt2.models.serving import Served, find_served
from hfgpt2.models.sources import Source
from hfgpt2.models.weights.files import Stored, StoredTensor, list_tensors
from hfgpt2.models.weights.fitting import is_old_mask
from hfgpt2.models.weights.saving import CONFIG, save_model
from hfgpt2.models.weights.shrinking import FewerLayers, layer_count, no_plain_list
from hfgpt2.publishing import card
from hfgpt2.publishing.destination import check_destination
from hfgpt2.settings.commands.shrink import ShrinkSettings
from hfgpt2.storage import atomic
from hfgpt2.wording import counted


def shrink_model(settings: ShrinkSettings, output: Path) -> str:
    """Returns what was kept, in words."""
    served = find_served(settings.source)
    source, config = served.source, served.config
    check_destination(output, Path(source.name), overwrite=settings.overwrite_output_dir)
    _require_plain(served)
    count = layer_count(config, source)
    fewer = FewerLayers.of(config, settings.kept_of(count), source)

    stored = _weights(source, config)
    layers = {name: fewer.layer_of(name) for name in stored}
    if (present := set(layers.values()) - {None}) != set(range(count)):
        if not present:
            raise no_plain_list(config, source)
        raise UserError(
            f"{source}: its config has {counted(count, 'layer')}, and its weights {len(present)}. "
            f"Restore the {CONFIG} that they were saved with."
        )
    kept = {name: stored[name] for name, at in layers.items() if at is None or at in fewer.kept}
    sizes = {name: math.prod(tensor.shape) for name, tensor in kept.items()}
    largest = max((name for name in kept if layers[name] is not None), key=sizes.__getitem__)
    generation = None
    if source.file("generation_config.json"):
        generation = source.load(GenerationConfig, "generation config")
    try:
        save_model(
            output,
            (fewer.moved(name, tensor.read()) for name, tensor in kept.items()),
            config=fewer.config,
            generation_config=generation,
            tokenizer=served.tokenizer,
            keep_architecture=True,
            dtype=_dtype(config, kept[largest]),
        )
        which = f"layer{'s' * (len(fewer.kept) > 1)} {', '.join(map(str, fewer.kept))} of {count}"
        atomic.write_text(output / card.NAME, _card(source, which))
    except OSError as error:
        raise RunError(f"--output_dir {output}: cannot write ({error.strerror}).") from error
    return f"{which}, {sum(sizes.values()):,} parameters"


def _require_plain(served: Served) -> None:
    source = served.source
    if getattr(served.config, "quantization_config", None):
        raise UserError(f"{source}: its weights are quantized. Name the original model.")
    if source.adapter_options or (served.stored and served.stored.zero_tag):
        raise UserError(
            f"{source}: it holds {'an adapter' if source.adapter_options else 'ZeRO shards'}. "
            "Make a plain model of it with `hfgpt2 export` first."
        )


def _weights(source: Source, config: PreTrainedConfig) -> Stored:
    """Without what old files have besides: causal masks, and a copy of a tied head."""
    if (stored := list_tensors(source, "model.safetensors", "pytorch_model.bin")) is None:
        raise UserError(
            f"{source}: it has no weights that can be read in parts. If they are in an old "
            "format, load the model in Transformers and save it again."
        )
    shape = (config.vocab_size, config.hidden_size)
    embedding, *heads = [name for name, tensor in stored.items() if tensor.shape == shape] or [""]
    for head in heads if getattr(config, "tie_word_embeddings", False) else ():
        if torch.equal(stored[head].read(), stored[embedding].read()):
            del stored[head]
    return {name: tensor for name, tensor in stored.items() if not is_old_mask(name)}


def _dtype(config: PreTrainedConfig, sample: StoredTensor) -> torch.dtype:
    """The config's, unless that would round the weights."""
    dtype, values = config.dtype or torch.float32, sample.read()
    return dtype if torch.equal(values.to(dtype).float(), values) else torch.float32


def _card(source: Source, kept: str) -> str:
    """A local folder's name stays private."""
    origin = "a larger model" if Path(source.name).exists() else f"`{source.name}`"
    return (
        "---\nlibrary_name: transformers\n---\n\n# A shrunken model\n\n"
        f"`hfgpt2 shrink` made it from {kept} of {origin}, counted from 0, with the same "
        "tokenizer. It has not been trained since, so fine-tune it before you use its output.\n"
    )
