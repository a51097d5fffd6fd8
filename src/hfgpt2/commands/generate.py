"""`hfgpt2 generate`: continue prompts, or turn input lines into output lines."""

import json
import logging
import secrets
import sys
from collections.abc import Iterable, Sized
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TextIO

from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hfgpt2.data.store.encoder import Encoder
from hfgpt2.errors import UserError
from hfgpt2.inference import outputs, proteins
from hfgpt2.inference.generation import Generator, check_decoding, choose_engine
from hfgpt2.inference.prompts import is_typed, read_prompts
from hfgpt2.inference.rounds import Rounds
from hfgpt2.models.heads import Head, head_of
from hfgpt2.models.serving import Served, find_served, load_served, serving_ranks
from hfgpt2.parallel.launcher import place
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.parallel.tensor_slices import check_launch, check_splittable
from hfgpt2.settings.commands.generation import DecodingSettings, PromptSettings, SamplingSettings
from hfgpt2.settings.commands.serving import ServingSettings, parse_serving
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.storage.output_file import output_file

logger = logging.getLogger(__name__)

_DESCRIPTION = "Continue prompts, or turn input lines into output lines with a model such as T5."
_MOST_USED = {
    "model_name_or_path": "a Hub name, output folder, checkpoint or adapter; by default, gpt2",
    **dict.fromkeys(["prompt", "prompt_file", "output_file", "num_return_sequences"], ""),
    **dict.fromkeys(["max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty"], ""),
    **dict.fromkeys(["stop_strings", "seed", "quantize", "json"], ""),
}
_SECTIONS = (ModelSettings, PromptSettings, SamplingSettings, DecodingSettings, ServingSettings)
_BATCHES_IN_A_ROUND = 16  # Within a round, a text that ends makes room for the next.


def main(argv: list[str]) -> None:
    model, texts, sampling, decoding, serving = parse_serving(
        argv, "hfgpt2 generate", _DESCRIPTION, *_SECTIONS, most_used=_MOST_USED
    )
    if serving.json and texts.output_format and not texts.output_file:
        raise UserError("--json and --output_format: both would print. Add --output_file.")
    served = find_served(model)
    if not served.config.is_encoder_decoder and head_of(served.config) != Head.CAUSAL:
        raise UserError(
            f"{served.source}: this model fills in or classifies text, and cannot write it. Name "
            "a causal model such as gpt2; for a classifier, see `hfgpt2 predict`."
        )
    check_splittable(served.config, serving.mp_size)
    check_launch(serving.mp_size)
    _generate(served, texts, sampling, decoding, serving)


def _generate(
    served: Served,
    texts: PromptSettings,
    sampling: SamplingSettings,
    decoding: DecodingSettings,
    serving: ServingSettings,
) -> None:
    has_encoder, marker = served.config.is_encoder_decoder, None
    if texts.form == "fasta" and not has_encoder:
        marker = Encoder(served.tokenizer).end_text
    with ExitStack() as stack:
        prompts: Iterable[str] = []
        output = outputs.Output()
        if place().rank == 0:
            if texts.output_file:
                read = user_path(texts.prompt_file or "/dev/stdin")
                file = stack.enter_context(output_file(texts.output_file, [read]))
                output = _output(texts.form, file, has_encoder)
            elif not serving.json:
                output = _output(texts.form, sys.stdout, has_encoder)
            prompts = read_prompts(texts, keep_empty=has_encoder)
        if texts.form == "fasta":
            proteins.check_prompts(prompts, marker)

        ranks = stack.enter_context(serving_ranks(serving))
        check_decoding(served.config, decoding, ranks.device, ranks.slices)
        drawn = ranks.on_first(lambda: secrets.randbelow(2**31))
        sampling = replace(sampling, seed=drawn if sampling.seed is None else sampling.seed)
        generator = _load(served, sampling, decoding, serving, ranks)

        copies = texts.num_return_sequences
        if copies > 1 and not generator.temperature:
            logger.warning("greedy decoding gives each prompt the same text %d times.", copies)
        total = len(prompts) * copies if isinstance(prompts, Sized) else None
        is_hidden = not (texts.output_file and total)
        progress = stack.enter_context(tqdm(total=total, unit="text", disable=is_hidden or None))
        round_size = decoding.per_device_eval_batch_size * _BATCHES_IN_A_ROUND * ranks.replicas
        rounds = Rounds(generator, ranks, output, progress, marker)
        rounds.run(prompts, copies=copies, round_size=copies if is_typed(texts) else round_size)
    if ranks.is_first:
        figures = rounds.figures() | {"seed": sampling.seed, "engine": generator.engine.name}
        _report(figures, output, texts, as_json=serving.json)


def _output(form: str, file: TextIO, has_encoder: bool) -> outputs.Output:
    if form == "text":
        return outputs.PlainText(file, by_lines=has_encoder)
    return outputs.Fasta(file) if form == "fasta" else outputs.JsonLines(file)


def _load(
    served: Served,
    sampling: SamplingSettings,
    decoding: DecodingSettings,
    serving: ServingSettings,
    ranks: Ranks,
) -> Generator:
    """The stock model is freed on return, if the C decoder has made its own copy."""
    auto_class = AutoModelForSeq2SeqLM if served.config.is_encoder_decoder else AutoModelForCausalLM
    model = load_served(served, serving, ranks, auto_class)
    engine = choose_engine(model, decoding, ranks.slices)
    generator = Generator(engine, model, served.tokenizer, sampling)
    drawing = f"temperature {generator.temperature:g}, --seed {sampling.seed}"
    logger.info("Running on %s; %s.", engine.name, drawing if generator.temperature else "greedy")
    return generator


def _report(
    figures: dict[str, Any], output: outputs.Output, texts: PromptSettings, *, as_json: bool
) -> None:
    logger.info(
        "%(new_tokens)d new tokens in %(seconds).2f s: %(tokens_per_second).1f tokens/s. Median "
        "latency: %(first_token_seconds).3f s to a text's first token, %(latency_seconds).2f s to "
        "its last. %(truncated_sequences)d of %(sequences)d reached --max_new_tokens.",
        figures,
    )
    if texts.output_file:
        logger.info("Wrote %s.", texts.output_file)
    elif as_json:
        figures["generations"] = list(map(outputs.record, output.results))
    if as_json:
        print(json.dumps(figures, indent=2))
