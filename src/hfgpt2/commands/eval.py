"""`hfgpt2 eval`: loss, perplexity, bits per byte and accuracy of a causal language model."""

import logging
import sys
import time
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm
from transformers import AutoModelForCausalLM

from hfgpt2.data.dialogue_rows import DialogueReader
from hfgpt2.data.scored import (
    Scored,
    ScoredFiles,
    answer_rows,
    holds_answers,
    load_scored,
    window_size,
)
from hfgpt2.errors import UserError
from hfgpt2.inference.answers import Answers
from hfgpt2.inference.figures import Sums, sums_by_item
from hfgpt2.inference.scoring import prepare_scoring, score_windows
from hfgpt2.models.configs import require_causal
from hfgpt2.models.serving import find_served, load_served, serving_ranks
from hfgpt2.models.tensor_slices import check_launch, check_splittable
from hfgpt2.parallel.launcher import place
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.reports.scores import ScoreReport
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.evaluation import AnswerSettings, EvaluationSettings, wants_answers
from hfgpt2.settings.commands.generation import ChatSettings, DecodingSettings, SamplingSettings
from hfgpt2.settings.commands.serving import ServingSettings, read_translated
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.sources.flags import build_section
from hfgpt2.storage.output_file import output_file
from hfgpt2.training.memory import peak_memory_bytes

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    given = read_translated(usages.evaluate(), argv)
    how = build_section(EvaluationSettings, given)
    serving = build_section(ServingSettings, given)
    named = build_section(ModelSettings, given)
    data = build_section(DataSettings, given)
    speed = build_section(KernelSettings, given)
    answering = build_section(AnswerSettings, given)
    chatting = build_section(ChatSettings, given)
    sampling = build_section(SamplingSettings, given)
    asks_for_answers = wants_answers(how, data, answering, chatting, sampling)
    served = find_served(named)
    require_causal(served.config, served.source)
    check_splittable(served.config, serving.mp_size)
    check_launch(serving.mp_size)
    # Before the ranks meet, so that long tokenizing times nobody out.
    files, answers, metrics = ScoredFiles.find(data, named), None, None
    reader = DialogueReader(data.encoding, answering.prompt_column, answering.completion_column)
    if holds_answers(reader, files) if asks_for_answers is None else asks_for_answers:
        answers = Answers(answer_rows(reader, files, data), chatting, served)
        scored = answers.scored(window_size(how, data, served.config))
        if answering.metric:
            metrics = answers.metrics(answering.metric, trust_remote_code=named.trust_remote_code)
    else:
        scored = load_scored(how, data, named, served.tokenizer, served.config, files)
    written_to = how.output_file if place().rank == 0 else None
    with (
        nullcontext() if written_to is None else output_file(written_to, files.paths) as file,
        serving_ranks(serving) as ranks,
    ):
        model = load_served(served, serving, ranks, AutoModelForCausalLM)
        report = ScoreReport(as_json=serving.json, documents_file=file)
        written = {}
        if answers and metrics:  # first, since a model that is ready to score cannot generate
            decoding = DecodingSettings(
                per_device_eval_batch_size=how.per_device_eval_batch_size
                or DecodingSettings.per_device_eval_batch_size,
                fused_kernels=speed.fused_kernels,
            )
            written = answers.write(model, sampling, decoding, metrics, ranks)
        results = _evaluate(model, served.tokenizer, scored, answers, how, speed, ranks, report)
    if ranks.is_first:
        report.totals(results | written)


def _evaluate(
    model: Any,
    tokenizer: Any,
    scored: Scored,
    answers: Answers | None,
    how: EvaluationSettings,
    speed: KernelSettings,
    ranks: Ranks,
    report: ScoreReport,
) -> dict[str, Any]:
    kernels = prepare_scoring(model, speed, ranks)
    precision = next(name for name, dtype in DTYPES.items() if dtype == model.dtype)
    logger.info("Evaluating in %s. Kernels: %s.", precision, kernels.describe())

    began, total = time.perf_counter(), Sums()
    batch_tokens = how.batch_size(ranks.device.type) * scored.block_size
    scores = score_windows(model, kernels, scored.windows, batch_tokens, ranks)
    vocab_size = model.config.get_text_config().vocab_size
    items = sums_by_item(scores, tokenizer, vocab_size, whole_words=how.last_word)
    lists_on_terminal = how.per_document and how.output_file is None and sys.stdout.isatty()
    hidden = lists_on_terminal or not ranks.is_first or None
    for window, sums in tqdm(items, "evaluating", scored.items, leave=False, disable=hidden):
        total.add(sums)
        figures = sums.figures()  # on every rank, so that all stop at a loss that is no number
        if how.per_document and ranks.is_first:
            row = {"document": window.item, **figures, "text": window.text}
            row |= answers.written_for(window.item) if answers else {}
            report.document(row | ({"id": next(scored.ids)} if scored.ids else {}))
    seconds = time.perf_counter() - began
    if not total.tokens:
        raise UserError("--validation_file: it leaves no token to predict. Give more text.")
    return {
        **total.figures(),
        **({"words": total.guesses} if how.last_word else {}),
        "method": scored.method,
        "precision": precision,
        "seconds": seconds,
        "tokens_per_second": total.tokens / seconds,
        "peak_memory_bytes": peak_memory_bytes(ranks),
    }
