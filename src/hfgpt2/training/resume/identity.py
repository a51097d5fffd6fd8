"""What makes two commands the same run. Paths, cadences and kernels are no part of it."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hfgpt2.data.corpus import Corpus
from hfgpt2.data.order.blocks import Examples
from hfgpt2.data.order.mixture import ValidationParts
from hfgpt2.data.store.cache import digest as digest_of
from hfgpt2.data.store.cache import file_digest
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.sources import Source
from hfgpt2.settings.model import ModelSettings, full_name
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.sources.precedence import show
from hfgpt2.storage.stored import ADAPTER_CONFIG, find_model

_FLAGS = """
    model_type model_revision config_overrides max_positions add_tokens seed data_seed
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim_args weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm label_smoothing_factor neftune_noise_alpha
    dataloader_drop_last train_sampling_strategy packing max_train_samples metric_for_best_model
    greater_is_better""".split()  # noqa: SIM905
_DATA = "the training data"
_MODEL = "the starting model"
_TEACHER = "the teacher"
_WEIGHTS = "the starting weights"  # The first release's runs have only the part above.
_BEFORE_THEY_WERE_STORED = {
    _TEACHER: None,
    "--task": "clm",
    "--lora_rank": 0,
    "--start_token": False,
}
_SAMPLED_BYTES = 2**20
_SAMPLED_BLOCKS = 64


def identity(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    values, model = settings.by_flag(), settings.model
    sources = [model.base_model, model.config_name and full_name(model.config_name)]
    parts = {f"--{name}": values[name] for name in _FLAGS} | {
        "--block_size": corpus.block_size,
        "--start_token": corpus.start_id is not None,
        "--optim": values["optim"].removesuffix("_fused"),
        "the JSON's scheduler": settings.json_schedule,
        # It decays biases and norms too, which Trainer's does not.
        "the JSON's optimizer": settings.json_adam if values["weight_decay"] else None,
        _MODEL: [_content(source) for source in sources if source],
        _DATA: corpus.fingerprint,
        _TEACHER: _teacher_content(settings.teacher) if settings.teacher else None,
    }
    if model.base_model and Path(model.base_model).exists():
        parts[_WEIGHTS] = model_digest(Path(model.base_model))
    if settings.data.data_weights:
        parts["--data_weights"] = settings.data.shares
    parts |= settings.task.identity() | settings.lora.identity()
    # What `auto` or a JSON comes to may differ on the next machine, and that must not end the run.
    if settings.origins.get("precision") in ("flag", "recipe"):
        parts["--precision"] = settings.run.precision
    return json.loads(json.dumps(parts))


def with_start_of(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """The current identity, but with the model that the stored run started from."""
    rest = {name: value for name, value in current.items() if name not in (_MODEL, _WEIGHTS)}
    return rest | {name: stored[name] for name in (_MODEL, _WEIGHTS) if name in stored}


def with_data_of(stored: dict[str, Any], current: dict[str, Any], corpus: Corpus) -> dict[str, Any]:
    """The current identity, with the stored run's fingerprint if that stands for the same data."""
    is_renamed = stored[_DATA] != current[_DATA] and corpus.is_same_data(stored[_DATA])
    return current | {_DATA: stored[_DATA]} if is_renamed else current


def began_without_start_token(stored: dict[str, Any], current: dict[str, Any]) -> bool:
    """Whether that is the stored run's one difference. The starting model is not compared, since
    a run may have replaced it."""
    plain = with_start_of(stored, current) | {"--start_token": False}
    return not changes(stored, plain)


def starting_digest(settings: Settings, kernels: KernelChoice) -> str:
    """Of all that decides the starting model's outputs. The seed gives new tokens their rows."""
    model, values = settings.model, settings.by_flag()
    return digest_of(
        _versions(model),
        model.config_name and _content(full_name(model.config_name)),
        [values[name] for name in ("config_overrides", "max_positions", "add_tokens", "seed")],
        [values[name] for name in ("chat_template", "precision")],
        [settings.engine is None, kernels.fused_loss],  # each rounds 16 bits in its own way
    )


def _teacher_content(teacher: ModelSettings) -> str:
    """A Hub name as it is. An unfinished run's folder stands for its newest checkpoint."""
    path = Path(str(teacher.base_model))
    if not path.exists():
        return str(teacher.base_model)
    return model_digest(path if _model_files(path) else find_model(path).folder)


def _versions(model: ModelSettings) -> list[str]:
    """Of a model and, if it is an adapter, its base. The Hub's cache names a folder by commit."""
    source = Source.named_by(model, "model_name_or_path")
    assert source is not None
    found = []
    for each in (source,) if source.adapter_options is None else (source, source.base()):
        if Path(each.name).exists():
            found.append(model_digest(Path(each.name)))
        else:
            file = each.file("config.json") or each.file(ADAPTER_CONFIG)
            found.append(f"{each.name}@{file.parent.name if file else ''}")
    return found


def model_digest(path: Path) -> str:
    """Of every byte of a local model's config and weights."""
    stats = ((file, file.stat()) for file in _model_files(path))
    digests = (_digest(file, (s.st_ino, s.st_size, s.st_ctime_ns)) for file, s in stats)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


@cache
def _digest(file: Path, _version: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return file_digest(stream)


def validation_mark(corpus: Corpus) -> str | None:
    """Tells validation sets apart by their length and a few blocks, which is quick at any size."""
    return _mark(corpus.validation) if corpus.validation else None


def _mark(blocks: Examples) -> str:
    if isinstance(blocks, ValidationParts):
        marks = "".join(_mark(part.examples) for part in blocks.parts)
        return hashlib.sha256(marks.encode()).hexdigest()
    digest = hashlib.sha256(str(len(blocks)).encode())
    for index in range(len(blocks) - 1, -1, -max(1, len(blocks) // _SAMPLED_BLOCKS)):
        for part in blocks[index]:
            digest.update(np.asarray(part, "<i8").tobytes())
    return digest.hexdigest()


def changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """A part that the stored run does not know of is one that a later release added."""
    stored = _BEFORE_THEY_WERE_STORED | stored
    descriptions = {
        _DATA: "the training data, its held-out part or the tokenizer differs",
        _MODEL: "the starting model differs",
        _WEIGHTS: "the starting model differs",
        _TEACHER: "the teacher differs",
    }
    changed = [
        descriptions.get(name, f"{name} was {show(stored[name])}, now {show(value)}")
        for name, value in current.items()
        if stored.get(name, value) != value
    ]
    return list(dict.fromkeys(changed))


def has_other_data(stored: dict[str, Any], current: dict[str, Any]) -> bool:
    """Whether the data differs, while the model to start from does not."""
    differs = {name for name, value in current.items() if stored.get(name, value) != value}
    return _DATA in differs and differs.isdisjoint((_MODEL, _WEIGHTS))


def _model_files(path: Path) -> list[Path]:
    patterns = ("config.json", "model*.safetensors", "pytorch_model*.bin", "adapter_*")
    return [path] if path.is_file() else sorted(f for p in patterns for f in path.glob(p))


def _content(name: str) -> str:
    """A Hub name as it is. A local model by both ends of its files, as stored runs have it."""
    path = Path(name)
    if not path.exists():
        return name
    digest = hashlib.sha256()
    for file in _model_files(path):
        with file.open("rb") as stream:
            digest.update(stream.read(_SAMPLED_BYTES))
            stream.seek(max(0, file.stat().st_size - _SAMPLED_BYTES))
            digest.update(stream.read())
    return digest.hexdigest()
