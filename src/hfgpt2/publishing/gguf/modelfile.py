"""Ollama's Modelfile. Ollama takes a Go template, which is built here from what the Jinja one
writes between messages."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedConfig

from hfgpt2.data.conversations import Message
from hfgpt2.errors import UserError
from hfgpt2.publishing.gguf.vocabulary import Vocabulary

log = logging.getLogger(__name__)

NAME = "Modelfile"
_MARK = "\ue000text\ue001"  # stands for a message; private-use characters are in no template
_QUESTION, _ANSWER, _SYSTEM = (Message(role, _MARK) for role in ("user", "assistant", "system"))
# What a template changes if it escapes a message or replaces parts of it.
_VARIED = f'{_MARK} "Aa" <b> & \\ é\r\n\n\t  {_MARK}'
_AS_IT_IS = "{{ .Prompt }}"
_CHAT_START = "{{ $answered := false }}"


class _Joints(NamedTuple):
    """The text around the messages of a conversation."""

    opening: str
    before_answer: str
    before_question: str
    closing: str  # after the last question
    around_system: tuple[str, str] | None  # in place of the opening; None if it takes no such turn
    trims_answers: bool


def modelfile_text(config: PreTrainedConfig, vocabulary: Vocabulary, model_file: str) -> str | None:
    """None, with a note, where Ollama would give other results than the model's."""
    joints = _joints(vocabulary) if vocabulary.template else None
    cause = _engine_difference(config, vocabulary)
    if vocabulary.template and not joints:
        cause = cause or (
            "this chat template does more than put fixed text between messages, so you would have "
            "to translate it into Ollama's TEMPLATE yourself"
        )
    if cause:
        log.warning("no %s is written, because %s. llama.cpp is not affected.", NAME, cause)
        return None
    template = _go_template(joints) if joints else _AS_IT_IS
    lines = [f"FROM ./{model_file}", f'TEMPLATE """{template}"""']
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's 1.1 would change even greedy text.
    added = vocabulary.tokenizer.added_tokens_decoder
    for word in (added[id_].content for id_ in vocabulary.stop_ids if id_ in added):
        # A Modelfile has no escapes. The ids in the model's file stop it too.
        if word.isprintable() and '"' not in word:
            lines.append(f'PARAMETER stop "{word}"')
    return "\n".join(lines) + "\n"


def is_exported(path: Path) -> bool:
    """Whether an export wrote this Modelfile, and not the user."""
    starts = (f'\nTEMPLATE """{start}'.encode() for start in (_AS_IT_IS + '"""', _CHAT_START))
    return path.is_file() and any(start in path.read_bytes() for start in starts)


def _engine_difference(config: PreTrainedConfig, vocabulary: Vocabulary) -> str | None:
    """Ollama runs Qwen3 on code of its own, and the other families on llama.cpp's."""
    if config.model_type != "qwen3":
        return None
    if vocabulary.rule != "qwen2":
        return "Ollama splits text for every Qwen3 as Qwen's tokenizer does, and this one differs"
    if config.rope_parameters["rope_type"] == "yarn":
        return "Ollama leaves YaRN's scaling of attention out of a Qwen3"
    return None


def _joints(vocabulary: Vocabulary) -> _Joints | None:
    def prompt(*messages: Message) -> str:
        assert vocabulary.template
        # Ollama adds the start token by itself.
        return vocabulary.template.prompt_text(messages).removeprefix(vocabulary.begin_text)

    def around(*first: Message) -> list[list[str]]:
        """Of conversations of one, two and three questions."""
        earlier = [(_QUESTION, _ANSWER) * count for count in range(3)]
        return [prompt(*first, *turns, _QUESTION).split(_MARK) for turns in earlier]

    def keeps_text(*messages: Message) -> bool:
        varied = (Message(message.role, _VARIED) for message in messages)
        return prompt(*varied) == prompt(*messages).replace(_MARK, _VARIED)

    try:
        plain = around()
        is_kept = keeps_text(_QUESTION, _ANSWER, _QUESTION)
        spaced = prompt(_QUESTION, Message("assistant", f" {_MARK}"), _QUESTION)
    except UserError:
        return None
    if len(plain[1]) != 4 or not is_kept:
        return None
    opening, before_answer, before_question, closing = plain[1]
    rests = [[before_answer, before_question] * count + [closing] for count in range(3)]
    if plain != [[opening, *rest] for rest in rests]:
        return None
    around_system = None
    with suppress(UserError):  # some refuse a system prompt, and some leave it out
        if (guided := around(_SYSTEM)) != plain:
            if len(guided[0]) != 3 or not keeps_text(_SYSTEM, _QUESTION):
                return None
            around_system = (guided[0][0], guided[0][1])
            if guided != [[*around_system, *rest] for rest in rests]:
                return None
    trims = spaced == _MARK.join(plain[1])
    return _Joints(opening, before_answer, before_question, closing, around_system, trims)


def _go_template(joints: _Joints) -> str:
    lines = [_CHAT_START]
    if joints.around_system:
        before, after = map(_literal, joints.around_system)
        lines += [
            "{{- if .System }}" + before + "{{ .System }}" + after,
            "{{- else }}" + _literal(joints.opening),
            "{{- end }}",
        ]
    else:
        lines[0] += _literal(joints.opening)
    answer = "{{- .Content }}"
    if joints.trims_answers:
        # Such a model may open its answers with a space, and Ollama sends them back with it.
        is_spaced = '{{- if eq (printf "%.1s" .Content) " " }}'
        answer = is_spaced + "{{ slice .Content 1 }}{{ else }}{{ .Content }}{{ end }}"
    lines += [
        "{{- range .Messages }}",
        '{{- if eq .Role "user" }}',
        "{{- if $answered }}" + _literal(joints.before_question) + "{{ end }}{{ .Content }}",
        "{{- $answered = false }}",
        '{{- else if eq .Role "assistant" }}' + _literal(joints.before_answer),
        answer,
        "{{- $answered = true }}",
        "{{- end }}",
        "{{- end }}",
        "{{- if not $answered }}" + _literal(joints.closing) + "{{ end }}",
    ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """As a Go string in plain ASCII, so that it can neither end the TEMPLATE nor act in it."""

    def escaped(character: str) -> str:
        if " " <= character <= "~" and character not in '"\\':
            return character
        code = ord(character)
        return (
            "\\n" if character == "\n" else f"\\u{code:04x}" if code < 1 << 16 else f"\\U{code:08x}"
        )

    return '{{ "' + "".join(map(escaped, text)) + '" }}' if text else ""
