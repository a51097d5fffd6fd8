"""Which prompts go through a chat template, and which template a trained model is asked with."""

import copy
import logging
from collections.abc import Iterable, Mapping, Sized
from typing import NamedTuple

from hfgpt2.data.answer_tokens import AnswerEncoder
from hfgpt2.data.chat_templates import DEFAULT_TEMPLATE, use_template
from hfgpt2.data.conversations import Dialogue
from hfgpt2.errors import UserError
from hfgpt2.models.serving import Served
from hfgpt2.settings.commands.generation import ChatSettings

logger = logging.getLogger(__name__)

Prompt = str | Dialogue  # plain text to continue, or turns to answer

# A model that was never tuned on the default template goes on to write the user's part.
_NEXT_TURNS = ("\nUser:", "\nAssistant:")
_ANSWER_TOKENS = 512


class Chat(NamedTuple):
    encoder: AnswerEncoder
    stop_strings: tuple[str, ...] = ()


def open_chat(served: Served, settings: ChatSettings) -> Chat:
    if served.config.is_encoder_decoder:
        raise UserError(
            f"{served.source}: an encoder-decoder model does not chat. Give it plain prompts, with "
            "`hfgpt2 generate`."
        )
    tokenizer, name = copy.copy(served.tokenizer), settings.chat_template
    is_untuned = not (name or tokenizer.chat_template)
    if is_untuned:
        logger.warning(
            "%s has no chat template, so it was probably never taught to answer. Turns are written "
            "as 'User: ...' and 'Assistant: ...'; --chat_template names another form.",
            served.source.name,
        )
    template = use_template(
        tokenizer, DEFAULT_TEMPLATE if is_untuned else name, may_add_tokens=False
    )
    _ = template.end_id  # A broken template shows here, before the weights are read.
    return Chat(AnswerEncoder(tokenizer, template), _NEXT_TURNS if is_untuned else ())


def chat_defaults(served: Served, given: Mapping[str, object]) -> dict[str, object]:
    """An answer ends by itself, and a cut one is of little use."""
    positions = getattr(served.config, "max_position_embeddings", None) or 2 * _ANSWER_TOKENS
    # Beam search sets the whole of this aside, and a conversation needs room too.
    share = 2 if given.get("num_beams", 1) == 1 else 4
    return {"max_new_tokens": min(_ANSWER_TOKENS, positions // share)}


def in_form(dialogue: Dialogue, settings: ChatSettings, served: Served) -> Dialogue:
    """As the flags ask. Where they say nothing, instructions and conversations are chats."""
    if settings.is_asked:
        return dialogue.as_chat(settings.system_prompt)
    if isinstance(dialogue.prompt, str) or (
        settings.chat is None and not served.config.is_encoder_decoder
    ):
        return dialogue
    if len(dialogue.prompt) > 1:
        cause = "--chat false is given" if settings.chat is False else "this model does not chat"
        raise UserError(f"{dialogue.place}: it has several turns, and {cause}. Give one prompt.")
    return Dialogue(dialogue.prompt[0].content, dialogue.answers, dialogue.place)


def as_prompts(given: Iterable[Prompt], settings: ChatSettings, served: Served) -> Iterable[Prompt]:
    """A list for a list. Prompts that are being typed are taken one by one."""
    dialogues = (Dialogue(each) if isinstance(each, str) else each for each in given)
    formed = (in_form(dialogue, settings, served) for dialogue in dialogues)
    prompts: Iterable[Prompt] = (d.prompt if isinstance(d.prompt, str) else d for d in formed)
    if isinstance(given, Sized):
        prompts = list(prompts)
    if (
        served.tokenizer.chat_template
        and settings.chat is None
        and not has_chats(prompts, settings)
    ):
        logger.warning(
            "this model has a chat template, and may answer plain text with nothing. --chat asks "
            "through the template, as `hfgpt2 chat` does; --chat false hides this note."
        )
    return prompts


def has_chats(prompts: Iterable[Prompt], settings: ChatSettings) -> bool:
    listed = prompts if isinstance(prompts, Sized) else ()
    return settings.is_asked or any(not isinstance(prompt, str) for prompt in listed)
