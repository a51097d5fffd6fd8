"""`hfgpt2 generate`: continue prompts, or turn input lines into output lines."""

import json
import logging
import sys
from collections.abc import Iterable, Sized
from contextlib import ExitStack
from typing import Any, TextIO

from tqdm import tqdm

from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.inference import outputs, proteins
from hfgpt2.inference.chatting import Prompt, as_prompts, has_chats, open_chat
from hfgpt2.inference.generation import load_generator, writing_class
from hfgpt2.inference.prompts import is_typed, read_prompts
from hfgpt2.inference.rounds import Rounds, usual_round_size
from hfgpt2.models.serving import Served, find_served, serving_ranks
from hfgpt2.models.tensor_slices import check_launch, check_splittable
from hfgpt2.parallel.launcher import place
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.generation import (
    ChatSettings,
    DecodingSettings,
    PromptSettings,
    SamplingSettings,
    check_beams,
)
from hfgpt2.settings.commands.serving import ServingSettings, read_translated
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.sources.flags import build_section
from hfgpt2.storage.output_file import output_file
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    given = read_translated(usages.generate(), argv)
    model = build_section(ModelSettings, given)
    texts = build_section(PromptSettings, given)
    chatting = build_section(ChatSettings, given)
    sampling = build_section(SamplingSettings, given)
    decoding = build_section(DecodingSettings, given)
    serving = build_section(ServingSettings, given)
    if serving.json and texts.output_format and not texts.output_file:
        raise UserError("--json and --output_format: both would print. Add --output_file.")
    if texts.form == "fasta" and chatting.is_asked:
        raise UserError("--chat: a protein is no answer in a chat. Choose another --output_format.")
    check_beams(sampling, decoding, texts.num_return_sequences)
    served = find_served(model)
    writing_class(served)
    check_splittable(served.config, serving.mp_size)
    check_launch(serving.mp_size)
    _generate(served, texts, chatting, sampling, decoding, serving)


def _generate(
    served: Served,
    texts: PromptSettings,
    chatting: ChatSettings,
    sampling: SamplingSettings,
    decoding: DecodingSettings,
    serving: ServingSettings,
) -> None:
    has_encoder, marker = served.config.is_encoder_decoder, None
    if texts.form == "fasta" and not has_encoder:
        marker = Encoder(served.tokenizer).end_text
    with ExitStack() as stack:
        prompts: Iterable[Prompt] = []
        output = outputs.Output()
        if place().rank == 0:
            if texts.output_file:
                read = user_path(texts.prompt_file or "/dev/stdin")
                file = stack.enter_context(output_file(texts.output_file, [read]))
                output = _output(texts.form, file, has_encoder)
            elif not serving.json:
                output = _output(texts.form, sys.stdout, has_encoder)
            prompts = read_prompts(
                texts, keep_empty=has_encoder, cache_dir=served.source.settings.cache_dir
            )
            prompts = as_prompts(prompts, chatting, served)
        if texts.form == "fasta":
            proteins.check_prompts(prompts, marker)

        ranks = stack.enter_context(serving_ranks(serving))
        is_chat = ranks.on_first(lambda: has_chats(prompts, chatting))
        chat = open_chat(served, chatting) if is_chat else None
        sampling = ranks.on_first(sampling.with_seed)
        generator = load_generator(served, sampling, decoding, serving, ranks, chat)

        copies = texts.num_return_sequences
        total = len(prompts) * copies if isinstance(prompts, Sized) else None
        is_hidden = not (texts.output_file and total)
        progress = stack.enter_context(tqdm(total=total, unit="text", disable=is_hidden or None))
        round_size = usual_round_size(decoding, ranks)
        rounds = Rounds(generator, ranks, output, progress, marker)
        rounds.run(prompts, copies=copies, round_size=copies if is_typed(texts) else round_size)
    if ranks.is_first:
        figures = rounds.figures() | {"seed": sampling.seed, "engine": generator.engine.name}
        _report(figures, output, texts, as_json=serving.json)


def _output(form: str, file: TextIO, has_encoder: bool) -> outputs.Output:
    if form == "text":
        return outputs.PlainText(file, by_lines=has_encoder)
    return outputs.Fasta(file) if form == "fasta" else outputs.JsonLines(file)


def _report(
    figures: dict[str, Any], output: outputs.Output, texts: PromptSettings, *, as_json: bool
) -> None:
    logger.info(
        "%(new)s in %(seconds).2f s: %(tokens_per_second).1f tokens/s. Median "
        "latency: %(first_token_seconds).3f s to a text's first token, %(latency_seconds).2f s to "
        "its last. %(truncated_sequences)d of %(sequences)d reached --max_new_tokens.",
        figures | {"new": counted(figures["new_tokens"], "new token")},
    )
    if texts.output_file:
        logger.info("Wrote %s.", texts.output_file)
    elif as_json:
        figures["generations"] = list(map(outputs.record, output.results))
    if as_json:
        print(json.dumps(figures, indent=2))
