"""Describe a tokenizer so that llama.cpp gives the same ids, or refuse it.

A GGUF file holds the tokens and merges, but only names the rule that splits text into words."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GenerationConfig, PreTrainedTokenizerBase

from hfgpt2.data.chat_templates import ChatTemplate
from hfgpt2.data.conversations import Message
from hfgpt2.errors import UserError
from hfgpt2.models.end_tokens import end_id, with_end_token
from hfgpt2.publishing.export import Contents
from hfgpt2.publishing.gguf.architecture import SERVE_AS_IT_IS, USE_CONVERTER

log = logging.getLogger(__name__)

_Json = dict[str, Any]  # a part of tokenizer.json


def _split_by(digits: str) -> list[_Json]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}, _BYTES | {"use_regex": False}]


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
# llama.cpp's name for each pre-tokenizer, and whether it then takes known words without merging.
_RULES: dict[str, tuple[list[_Json], bool]] = {
    "gpt-2": ([_BYTES], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTES], False),
    "qwen2": (_split_by(r"\p{N}"), False),
    "llama-bpe": (_split_by(r"\p{N}{1,3}"), True),
}
_MOST_STOPS = 3  # the end of a text, of a turn and of a message


class Vocabulary:
    """Building one raises UserError for a tokenizer that llama.cpp cannot follow."""

    def __init__(self, model: Contents, folder: Path) -> None:
        self.tokenizer, self._folder = model.tokenizer, folder
        if not self.tokenizer.is_fast:
            raise self._refusal("it is written in Python, and has no tokenizer.json")
        definition = json.loads(self.tokenizer.backend_tokenizer.to_str())
        if _is_sentencepiece(definition):
            raise self._refusal(
                "it is of the SentencePiece kind, and llama.cpp puts spaces in other places for "
                "those",
                USE_CONVERTER,
            )
        self._check_model(definition["model"])
        self._check_normalizer(_steps(definition["normalizer"], "normalizers"))
        self._check_added_tokens()
        self.rule = self._rule(definition)
        self._merges = [" ".join(pair) for pair in definition["model"]["merges"]]
        self._tokens = self._listed(model.config.vocab_size)
        if (end := end_id(self.tokenizer)) is None:
            raise self._refusal("it has no end-of-text token, and llama.cpp would choose one")
        self._begin_id, self._appends_end = self._frame(end)
        self.template = ChatTemplate(self.tokenizer) if self.tokenizer.chat_template else None
        self.stop_ids = self._stops(model, end)

    @property
    def begin_text(self) -> str:
        """What llama.cpp puts before every prompt."""
        return "" if self._begin_id is None else self._tokens[self._begin_id][0]

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.rule)
        writer.add_token_list([text for text, _ in self._tokens])
        writer.add_token_types([kind for _, kind in self._tokens])
        writer.add_token_merges(self._merges)
        # Left out, the start token would be llama.cpp's default, which is an ordinary token.
        begins = (self._begin_id, self.tokenizer.bos_token_id, self.stop_ids[0])
        writer.add_bos_token_id(next(id_ for id_ in begins if id_ is not None))
        writer.add_add_bos_token(self._begin_id is not None)
        writer.add_add_eos_token(self._appends_end)
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, id_ in zip(adders, self.stop_ids, strict=False):
            add(id_)
        writer.add_array("tokenizer.ggml.eos_token_ids", self.stop_ids)  # Ollama's own key
        if self.tokenizer.pad_token_id is not None:
            writer.add_pad_token_id(self.tokenizer.pad_token_id)
        if self.template:
            writer.add_chat_template(_standing_alone(self.tokenizer))

    def _refusal(self, cause: str, fix: str = SERVE_AS_IT_IS) -> UserError:
        return UserError(
            f"{self._folder}: llama.cpp would not follow this model's tokenizer, because {cause}. "
            f"{fix}"
        )

    def _check_model(self, model: _Json) -> None:
        if model["type"] != "BPE":
            raise self._refusal(f"it is {model['type']}, and not a byte-level BPE")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(option):
                raise self._refusal(f"it sets {option}")
        if not model["merges"]:
            raise self._refusal("it has no merges, and llama.cpp needs at least one")
        if model.get("unk_token") and not model["vocab"].keys() >= set(ByteLevel.alphabet()):
            raise self._refusal(f"it writes {model['unk_token']} for bytes that llama.cpp drops")

    def _check_normalizer(self, steps: list[_Json]) -> None:
        kinds = [step["type"] for step in steps]
        if set(kinds) - {"NFC"}:
            raise self._refusal(f"its normalizer ({', '.join(kinds)}) changes the text first")
        if kinds:  # Qwen's has it, and nearly all text is in that form already.
            log.warning(
                "this tokenizer joins letters with their accents (Unicode NFC), and llama.cpp does "
                "not. Give llama.cpp text in that form, as keyboards type it."
            )

    def _check_added_tokens(self) -> None:
        if self.tokenizer.split_special_tokens:
            raise self._refusal("it sets split_special_tokens")
        added = list(self.tokenizer.added_tokens_decoder.values())
        for token in added:
            for option in ("lstrip", "rstrip", "single_word"):
                if getattr(token, option):
                    raise self._refusal(f"its added token {token.content!r} sets {option}")
        if overlap := _overlap([token.content for token in added]):
            log.warning(
                "two added tokens overlap in %r. In such text Transformers takes the first, and "
                "llama.cpp may take the second.",
                overlap,
            )

    def _rule(self, definition: _Json) -> str:
        steps = _steps(definition["pre_tokenizer"], "pretokenizers")
        for step in steps:
            step.pop("trim_offsets", None)  # It changes no id.
        skips_merges = bool(definition["model"].get("ignore_merges"))
        for name, rule in _RULES.items():
            if rule == (steps, skips_merges):
                return name
        if any(step.get("add_prefix_space") for step in steps):
            raise self._refusal("it sets add_prefix_space")
        kinds = ", ".join(step["type"] for step in steps) or "none"
        raise self._refusal(
            f"its pre-tokenizer ({kinds}{', with ignore_merges' * skips_merges}) splits text in "
            "another way than those of GPT-2, SmolLM2, Qwen and Llama 3",
            USE_CONVERTER,
        )

    def _listed(self, rows: int) -> list[tuple[str, gguf.TokenType]]:
        """One for each row of the embeddings, which may be padded."""
        known, added = self.tokenizer.get_vocab(), self.tokenizer.added_tokens_decoder
        if max(known.values()) >= rows:
            raise self._refusal(
                f"its ids reach {max(known.values())}, and the model has {rows} tokens",
                "Name the one that it was trained with in --tokenizer_name.",
            )
        texts = {id_: text for text, id_ in known.items()}
        tokens = []
        for id_ in range(rows):
            if id_ in added:
                is_special = added[id_].special
                kind = gguf.TokenType.CONTROL if is_special else gguf.TokenType.USER_DEFINED
                tokens.append((added[id_].content, kind))
            elif id_ in texts:
                tokens.append((texts[id_], gguf.TokenType.NORMAL))
            else:
                tokens.append((f"[unused row {id_}]", gguf.TokenType.UNUSED))
        return tokens

    def _frame(self, end: int) -> tuple[int | None, bool]:
        """The id that the tokenizer puts before a text, and whether it puts the end after it."""
        word = self._merges[0].partition(" ")[0]  # Any text that has tokens.
        framed = self.tokenizer(word, return_special_tokens_mask=True)
        ids, is_added = framed["input_ids"], framed["special_tokens_mask"]
        start = is_added.index(0) if 0 in is_added else len(ids)
        before, after = ids[:start], ids[start + is_added.count(0) :]
        if len(before) > 1 or after not in ([], [end]):
            added = " ".join(self.tokenizer.convert_ids_to_tokens([*before, *after]))
            raise self._refusal(f"it puts more than a start and an end around a text ({added})")
        return (before[0] if before else None), bool(after)

    def _stops(self, model: Contents, end: int) -> list[int]:
        """The tokenizer's end comes first, since templates call that one `eos_token`."""
        generation = model.generation_config or GenerationConfig.from_model_config(model.config)
        own = with_end_token(generation, model.config, self.tokenizer).eos_token_id
        found = [end, *self._end_of_turn(), *(own if isinstance(own, list) else [own])]
        stops = [id_ for id_ in dict.fromkeys(found) if id_ in range(len(self._tokens))]
        if len(stops) > _MOST_STOPS:
            lost = ", ".join(repr(self._tokens[id_][0]) for id_ in stops[_MOST_STOPS:])
            log.warning("GGUF holds three stop tokens, so llama.cpp may run on past %s.", lost)
        return stops

    def _end_of_turn(self) -> list[int]:
        if not self.template:
            return []
        try:
            prompt, end = self.template.prompt_text([Message("user", "Q")]), self.template.end_id
        except UserError as error:
            raise UserError(
                f"{self._folder}: its chat template cannot write a question and its answer. "
                "Correct or remove its chat_template.jinja."
            ) from error
        if not prompt.startswith(self.begin_text):
            log.warning(
                "llama.cpp will put %s before a chat too, which this model's template does not.",
                self.begin_text,
            )
        if self._appends_end:
            log.warning("llama.cpp will put the end token after a chat's prompt too.")
        return [end]


def _steps(part: _Json | None, key: str) -> list[_Json]:
    if part and part["type"] == "Sequence":
        return [step for inner in part[key] for step in _steps(inner, key)]
    return [part] if part else []


def _is_sentencepiece(definition: _Json) -> bool:
    """Such a tokenizer writes a space as this mark, in one of two places."""
    rules = [definition["normalizer"], definition["pre_tokenizer"]]
    return "\u2581" in json.dumps(rules, ensure_ascii=False)


def _overlap(tokens: Sequence[str]) -> str | None:
    """A text in which one token begins inside another that is no longer. llama.cpp looks for the
    longest first, and Transformers for the leftmost."""
    by_start: dict[str, list[str]] = {}
    for token in sorted(tokens, key=len, reverse=True):
        for length in range(1, len(token)):
            by_start.setdefault(token[:length], []).append(token)
    for first in tokens:
        for at in range(1, len(first)):
            for second in by_start.get(first[at:], [])[:2]:
                if second != first and len(second) >= len(first):
                    return first[:at] + second
    return None


def _standing_alone(tokenizer: PreTrainedTokenizerBase) -> str:
    """The chat template. Transformers gives it every special token by name, and llama.cpp only
    its own start and end."""
    source, named = tokenizer.get_chat_template(), tokenizer.special_tokens_map
    values = {name: text for name, text in named.items() if name not in ("bos_token", "eos_token")}
    if "bos_token" not in named:
        values["bos_token"] = ""
    settings = (
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for name, text in values.items()
        if re.search(rf"\b{re.escape(name)}\b", source)
    )
    return "".join(settings) + source
