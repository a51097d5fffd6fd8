"""What `hfgpt2 plan` reads: a config, and the sizes of files. No weights, and no data."""

import dataclasses
import logging
import math

from transformers import PreTrainedConfig

from hfgpt2.data.corpus import checked_block_size
from hfgpt2.errors import UserError
from hfgpt2.models.configs import check_shape, stored_config
from hfgpt2.models.fast.choice import COMPILING_SECONDS, seconds_saved_by_compiling
from hfgpt2.models.heads import require_head
from hfgpt2.models.lora import check_adaptable
from hfgpt2.models.overrides import apply_overrides
from hfgpt2.models.sources import Source, quiet
from hfgpt2.models.tokenizers import load_tokenizer
from hfgpt2.planning.cluster import Cluster
from hfgpt2.planning.setup import Setup, setup_of
from hfgpt2.planning.shape import shape_of
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.shipped import shipped
from hfgpt2.tasks.base import task_named
from hfgpt2.tasks.distillation import about_the_teacher

logger = logging.getLogger(__name__)

# Published models whose shapes are shipped, so that their plans need no network.
_SHIPPED = {
    "nferruz/protgpt2": "protgpt2",
    "eleutherai/gpt-neo-2.7b": "gpt-neo-2.7b",
    "huggingfacetb/smollm2-135m": "smollm2-135m",
    "huggingfacetb/smollm2-135m-instruct": "smollm2-135m",
    "qwen/qwen3-0.6b": "qwen3-0.6b",
    **{f"openai-community/gpt2{size}": f"gpt2{size}" for size in ("", "-medium", "-large", "-xl")},
}
_FAST_CARD = 100_000  # tokens a second, as `train` guesses under a time budget
_BYTES_PER_TOKEN = {".bin": 2, ".map": 2, ".txt": 4, ".csv": 4, ".jsonl": 4, ".json": 4}


def planned_config(settings: Settings) -> PreTrainedConfig:
    """The config with the sizes that train would give it."""
    model = settings.model
    config = _stored_or_shipped(model)
    if model.overrides:
        with quiet():
            config = apply_overrides(config, model.overrides)
    source = Source.named_by(settings.model, "config_name", "model_name_or_path", "model_type")
    require_head(config, task_named(settings.task.task).head, source)
    if vocabulary := _new_vocabulary(settings):
        config.vocab_size = vocabulary
    if model.from_scratch:
        check_shape(config)
    if settings.lora.lora_rank:
        check_adaptable(settings.model, settings.lora, config)
    positions = getattr(config, "max_position_embeddings", None)
    if positions and model.max_positions:
        positions = max(model.max_positions, 0 if model.from_scratch else positions)
        config.max_position_embeddings = positions
    checked_block_size(settings.data.block_size, positions)
    return config


def _stored_or_shipped(model: ModelSettings) -> PreTrainedConfig:
    name = None if model.config_name else _SHIPPED.get((model.base_model or "").lower())
    if name and model.model_revision == "main":
        model = dataclasses.replace(model, config_name=str(shipped("config_name")[name]))
    return stored_config(model)


def _new_vocabulary(settings: Settings) -> int | None:
    """A model made from --model_type alone takes its tokenizer's."""
    model = settings.model
    if not model.from_scratch or model.config_name or "vocab_size" in model.overrides:
        return None
    if settings.data.train_tokenizer or not model.tokenizer_name:
        return settings.data.train_tokenizer
    try:
        return len(load_tokenizer(model))
    except UserError as error:
        logger.warning("planning for the architecture's usual vocabulary. %s", error)
        return None


def planned_setup(settings: Settings, config: PreTrainedConfig, cluster: Cluster) -> Setup | None:
    """Compiled where the run is known to be long enough for `train` to choose that."""
    setup = setup_of(settings, config, cluster)
    if setup and settings.teacher:
        with about_the_teacher():
            teacher = shape_of(_stored_or_shipped(settings.teacher))
        if not teacher:
            return None
        setup = dataclasses.replace(setup, teacher_shape=teacher)
    if not setup or setup.on_cpu or settings.kernels.torch_compile is not None:
        return setup
    steps, seconds = planned_steps(settings, setup), settings.run.budget_seconds
    limits = (steps and steps * setup.accumulation * setup.tokens, seconds and seconds * _FAST_CARD)
    elements = min(filter(None, limits), default=0) * setup.shape.layers * setup.shape.width
    saved = seconds_saved_by_compiling(elements, 1e9 * cluster.card.memory_gb_per_second)
    can_compile = setup.fuses_layers and not setup.has_stock_attention and cluster.card.has_triton
    return dataclasses.replace(setup, compiled=can_compile and saved >= COMPILING_SECONDS)


def planned_steps(settings: Settings, setup: Setup) -> int | None:
    """From the flags, or roughly from the training files' sizes; None where neither tells."""
    trainer, data = settings.trainer, settings.data
    if trainer.max_steps > 0:
        return trainer.max_steps
    if settings.run.time_budget and "num_train_epochs" not in settings.origins:
        return None
    files = [user_path(name) for name in data.train_file]
    sources = sum(map(bool, data.data_weights)) or 1
    blocks: list[float] = [data.max_train_samples * sources] if data.max_train_samples else []
    is_packed = not task_named(setup.task).learns_rows
    if is_packed and files and all(f.suffix in _BYTES_PER_TOKEN and f.is_file() for f in files):
        tokens = sum(file.stat().st_size / _BYTES_PER_TOKEN[file.suffix] for file in files)
        blocks.append(tokens / setup.length)
    if not blocks:
        return None
    return math.ceil(trainer.num_train_epochs * math.ceil(min(blocks) / setup.global_batch))
