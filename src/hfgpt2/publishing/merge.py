"""Merge an adapter and its base model into a plain model folder, one tensor at a time."""

from pathlib import Path

from hfgpt2.errors import RunError, UserError
from hfgpt2.models.configs import stored_config
from hfgpt2.models.heads import head_of
from hfgpt2.models.sources import Source
from hfgpt2.models.tokenizers import load_tokenizer
from hfgpt2.models.weights.loading import empty_model, weight_stream
from hfgpt2.models.weights.saving import save_model
from hfgpt2.publishing import card
from hfgpt2.publishing.export import Contents, chosen_dtype, finite
from hfgpt2.settings.commands.export import ExportSettings
from hfgpt2.settings.model import ModelSettings, full_name
from hfgpt2.storage.record import read_record
from hfgpt2.storage.stored import StoredModel


def export_merged(stored: StoredModel, output: Path, settings: ExportSettings) -> str:
    """Return the base model's name."""
    model = read_merged(stored, output, settings)
    try:
        save_model(
            output,
            finite(model.weights, stored.folder),
            config=model.config,
            generation_config=model.generation_config,
            tokenizer=model.tokenizer,
            dtype=chosen_dtype(stored, settings),
        )
        record = read_record(stored.folder)
        card.write_card(output, record and record | {"merged": True}, head_of(model.config))
    except OSError as error:
        raise RunError(f"--output_dir {output}: cannot write ({error.strerror}).") from error
    return model.origin.name


def read_merged(stored: StoredModel, output: Path, settings: ExportSettings) -> Contents:
    model = ModelSettings(
        str(stored.folder),
        config_name=settings.config_name,
        tokenizer_name=settings.tokenizer_name,
        trust_remote_code=settings.trust_remote_code,
    )
    base = Source("the adapter", full_name(str(stored.folder)), model).base()
    if Path(base.name).resolve() == output.resolve():
        raise UserError(f"--output_dir {output}: it holds the base model. Name a new folder.")
    tokenizer, config = load_tokenizer(model), stored_config(model)
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    weights = weight_stream(model, config, new_head=False)
    generation_config = getattr(empty_model(model, config), "generation_config", None)
    return Contents(base, config, generation_config, tokenizer, weights)
