"""Load the tokenizer that the flags name."""

import logging
from contextlib import suppress
from pathlib import Path

from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from hfgpt2.compat.error_messages import asks_for_trust
from hfgpt2.errors import UserError
from hfgpt2.models.configs import stored_config
from hfgpt2.models.sources import Source
from hfgpt2.models.tokenizer_files import (
    DEFINITION,
    SENTENCEPIECE_FILES,
    as_defined,
    require_sentencepiece,
    tokenizer_from_file,
)
from hfgpt2.models.word_pieces import find_vocabulary, vocabulary_tokenizer
from hfgpt2.settings.model import GPT2, ModelSettings
from hfgpt2.settings.paths import refuse_stand_in

log = logging.getLogger(__name__)

_AITEXTGEN_FILE = "aitextgen.tokenizer.json"
_USUAL_PADDING = _RENAMED_SHARE = 0.02


def load_tokenizer(settings: ModelSettings) -> PreTrainedTokenizerBase:
    source = Source.named_by(settings, "tokenizer_name", "model_name_or_path")
    tokenizer = _tokenizer_in(source or Source.named_by(settings, "config_name"))
    if tokenizer is None and source is None:
        log.info("No tokenizer is named, so this run uses GPT-2's (see --tokenizer_name).")
        source = Source("--tokenizer_name", GPT2, ModelSettings(cache_dir=settings.cache_dir))
        tokenizer = _tokenizer_in(source)
    if tokenizer is None:
        raise UserError(
            f"{source}: it has no tokenizer. Name the one that it was trained with in "
            "--tokenizer_name: a Hub name, a folder, or a file such as aitextgen.tokenizer.json."
        )
    if not settings.use_fast_tokenizer:
        log.info("--use_fast_tokenizer false has no effect: the slow tokenizers are gone.")
    if settings.add_tokens:
        before = len(tokenizer)
        # Adding a token again would strip it of its flags, such as being special.
        present = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in settings.add_tokens if token not in present])
        log.info(
            "--add_tokens: %d of %d are new.", len(tokenizer) - before, len(settings.add_tokens)
        )
    if settings.max_positions:
        tokenizer.model_max_length = max(tokenizer.model_max_length, settings.max_positions)
    return tokenizer


def warn_of_foreign_tokenizer(settings: ModelSettings, tokenizer: PreTrainedTokenizerBase) -> None:
    """Some mean it, as when they move a model to another language."""
    model = Source.named_by(settings, "model_name_or_path")
    named = Source.named_by(settings, "tokenizer_name")
    if not (model and named) or model.name == named.name:
        return
    own = None
    with suppress(UserError):  # which may be why another is named
        own = _tokenizer_in(model)
    if own is None:
        size = stored_config(settings).get_text_config().vocab_size
        # A model's table may be padded, and a tokenizer may have gained some tokens.
        if abs(tokenizer.vocab_size - size) <= max(size * _USUAL_PADDING, 128):
            return
        cause = f"it has {tokenizer.vocab_size:,} tokens and the model {size:,}"
    else:
        theirs = {id_: token for token, id_ in own.get_vocab().items()}
        ours = {id_: token for token, id_ in tokenizer.get_vocab().items() if id_ in theirs}
        changed = [id_ for id_, token in ours.items() if theirs[id_] != token]
        if len(changed) <= len(ours) * _RENAMED_SHARE:
            return
        last = max(changed)
        cause = (
            f"{len(changed):,} of its ids differ from the model's own: {last} is {ours[last]!r}, "
            f"not {theirs[last]!r}"
        )
    log.warning(
        "%s is not the tokenizer that %s was trained with: %s. Its ids mean something else to the "
        "model, which must then learn them anew. Unless you mean that, use the model's own.",
        *(named, model.name, cause),
    )


def _tokenizer_in(source: Source | None) -> PreTrainedTokenizerBase | None:
    if source is None:
        return None
    source = source.for_tokenizer()
    # AutoTokenizer would swallow a failure to read the config, which is the better message.
    config = None if source.flag == "--tokenizer_name" else source.load(AutoConfig, "config")
    path = Path(source.name)
    is_bert = config is None or config.model_type in ("bert", "megatron-bert")
    if is_bert and (vocabulary := find_vocabulary(path)):
        return vocabulary_tokenizer(vocabulary)
    if path.is_file():
        return tokenizer_from_file(path, source) if config is None else None
    for name in (DEFINITION, "tokenizer_config.json"):  # Transformers would go on without them
        refuse_stand_in(path / name)
    is_bare = not any(any(path.glob(name)) for name in ("tokenizer*", "vocab.*", "*.model"))
    tokenizer = None if is_bare and path.is_dir() else _declared(source, config)
    if tokenizer is None and (file := _lone_file(source, config)):
        log.info("%s: its tokenizer is %s.", source, file)
        return tokenizer_from_file(file, source)
    if tokenizer is None:
        source.refuse_stand_ins("tokenizer")
    return tokenizer


def _declared(source: Source, config: PreTrainedConfig | None) -> PreTrainedTokenizerBase | None:
    options = {} if config is None else {"config": config}
    end_id = getattr(config, "eos_token_id", None)
    try:
        tokenizer = source.load(AutoTokenizer, "tokenizer", **options)
    except UserError as error:
        if asks_for_trust(error) or not _is_reachable(source):
            raise
        if definition := source.file(DEFINITION):
            return as_defined(None, definition, source, end_id)
        if any(map(source.file, SENTENCEPIECE_FILES)):
            require_sentencepiece(source)
        if _lone_file(source, config) and not source.file("tokenizer_config.json"):
            return None
        raise
    if definition := source.file(DEFINITION):
        return as_defined(tokenizer, definition, source, end_id)
    # Given only a config, Transformers makes a tokenizer that turns any text into nothing.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) else None


def _is_reachable(source: Source) -> bool:
    with suppress(UserError):
        return Path(source.name).is_dir() or bool(source.file("config.json"))
    return False


def _lone_file(source: Source, config: PreTrainedConfig | None) -> Path | None:
    """A tokenizer that no config names. aitextgen leaves its own beside the model's folder."""
    folder = Path(source.name)
    if not folder.is_dir():
        return next(filter(None, map(source.file, SENTENCEPIECE_FILES)), None)
    files = [*folder.glob("*.tokenizer.json"), *folder.glob("*.model")]
    if len(files) > 1:
        raise UserError(
            f"{source}: it has several tokenizers, {', '.join(sorted(f.name for f in files))}. "
            "Name one with --tokenizer_name."
        )
    beside = folder.parent / _AITEXTGEN_FILE
    if not files and source.flag == "--model_name_or_path" and config and beside.is_file():
        # It may be left from another model.
        return beside if len(tokenizer_from_file(beside, source)) == config.vocab_size else None
    return files[0] if files else None
