"""Tokenizers straight from a tokenizer.json or a SentencePiece model."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hfgpt2.compat.model_init import is_remote_tokenizer
from hfgpt2.errors import UserError
from hfgpt2.models.sources import Source, quiet
from hfgpt2.settings.paths import refuse_stand_in

log = logging.getLogger(__name__)

DEFINITION = "tokenizer.json"
SENTENCEPIECE_FILES = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
_USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "</s>", "<eos>", "[EOS]", "<|end_of_text|>"),
    "bos_token": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("<mask>", "[MASK]"),
}
# Keys of tokenizer_config.json that are meant to change the definition, and what each sets there.
_SWITCHES = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
_PROBES = (
    "The Quick fox's 12345 tails, DON'T they? (3.14)\n\nNext  line:\tend.",
    "Café naïve Straße. Привет, мир! 你好世界。こんにちは 안녕하세요 مرحبا नमस्ते \uff21\uff11 🙂",
)
_PROBED_TOKENS = 2000


def tokenizer_from_file(file: Path, source: Source) -> PreTrainedTokenizerBase:
    refuse_stand_in(file)
    if file.suffix.lower() == ".model":
        require_sentencepiece(source)
    with _reading(file), quiet():
        if file.suffix.lower() != ".model":
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=_definition(file))
        else:
            # Transformers converts only a file of this name, with no tokenizer.json beside it.
            with tempfile.TemporaryDirectory() as folder:
                shutil.copyfile(file, Path(folder, "tokenizer.model"))
                converted = PreTrainedTokenizerFast.from_pretrained(folder)
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=converted.backend_tokenizer, **converted.special_tokens_map
            )
    tokenizer.name_or_path = str(file)
    return _with_special_tokens(tokenizer)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises no narrower kind
        raise UserError(
            f"{file}: this is no tokenizer ({str(error)[:200]}). Name a tokenizer.json, a "
            "SentencePiece model, a BERT vocab.txt, or the folder that holds one."
        ) from error


def require_sentencepiece(source: Source) -> None:
    if not (find_spec("sentencepiece") and find_spec("google") and find_spec("google.protobuf")):
        raise UserError(
            f"{source}: its tokenizer is a SentencePiece model. Run `pip install sentencepiece "
            "protobuf`."
        )


def as_defined(
    built: PreTrainedTokenizerBase | None, file: Path, source: Source, end_id: object
) -> PreTrainedTokenizerBase:
    """Most of Transformers' classes take only the vocabulary from tokenizer.json, and bring rules
    of their own. `built` stays if it gives the file's ids. `end_id` is the model config's."""
    is_own_code = built is not None and is_remote_tokenizer(built)
    if is_own_code or type(built) is PreTrainedTokenizerFast:
        return built
    with source.reading("tokenizer"):
        defined = _definition(file)
        config = source.file("tokenizer_config.json")
        _apply_switches(defined, json.loads(config.read_bytes()) if config else {})
    if built is not None and _agree(built, defined):
        return built
    log.info("%s: following its %s, which its tokenizer class does not.", source, file.name)
    inputs = {} if built is None else {"model_input_names": built.model_input_names}
    tokenizer = source.load(PreTrainedTokenizerFast, "tokenizer", **inputs)
    backend = tokenizer.backend_tokenizer
    backend.normalizer, backend.pre_tokenizer = defined.normalizer, defined.pre_tokenizer
    return _with_special_tokens(tokenizer, end_id)


def _definition(file: Path) -> Tokenizer:
    defined = Tokenizer.from_file(str(file))
    defined.no_truncation()
    defined.no_padding()
    if getattr(defined.model, "dropout", None):  # it would give other ids each time
        defined.model.dropout = None
    return defined


def _apply_switches(defined: Tokenizer, config: dict[str, object]) -> None:
    for key, (part, name) in _SWITCHES.items():
        if config.get(key) is not None and hasattr(getattr(defined, part), name):
            setattr(getattr(defined, part), name, config[key])


def _agree(built: PreTrainedTokenizerBase, defined: Tokenizer) -> bool:
    """On several scripts, and on text that is made of the vocabulary's own words."""
    added, size = defined.get_added_tokens_decoder(), defined.get_vocab_size()
    reserved = {*added, *built.added_tokens_decoder}
    ids = [at for at in range(0, size, max(size // _PROBED_TOKENS, 1)) if at not in reserved]
    words = " ".join(defined.decode([at]).strip() for at in ids)
    try:
        return all(
            built(text, add_special_tokens=False, verbose=False)["input_ids"]
            == defined.encode(text, add_special_tokens=False).ids
            for text in (*_PROBES, " ".join(words.split()))
        )
    except Exception:  # The library's only kind, as for a class whose unknown token is missing.
        return False


def _with_special_tokens(
    tokenizer: PreTrainedTokenizerBase, end_id: object = None
) -> PreTrainedTokenizerBase:
    """A definition does not say which token is which. None is added, so no id changes."""
    known, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    ends = _USUAL_NAMES["eos_token"]
    if isinstance(end_id, int) and end_id in added:  # it may be stale, so usual names come first
        configured = added[end_id].content
        ends = (configured, *ends) if configured in ends else (*ends, configured)
    for role, names in (_USUAL_NAMES | {"eos_token": ends}).items():
        name = next((name for name in names if name in known), None)
        if name and getattr(tokenizer, role) is None:
            tokenizer.add_special_tokens({role: name})
    return tokenizer
