"""Take prompts through the model in rounds, shared among its copies, and keep the figures."""

import itertools
import logging
import statistics
import time
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple

import torch.distributed as dist
from tqdm import tqdm

from hfgpt2.inference import proteins
from hfgpt2.inference.chatting import Prompt
from hfgpt2.inference.continuation import Continuation
from hfgpt2.inference.generation import Generation, Generator
from hfgpt2.inference.outputs import Output, Result
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands.generation import DecodingSettings

logger = logging.getLogger(__name__)

_BATCHES_IN_A_ROUND = 16  # Within a round, a text that ends makes room for the next.


class Job(NamedTuple):
    prompt: Prompt
    number: int
    copy: int


def usual_round_size(decoding: DecodingSettings, ranks: Ranks) -> int:
    return decoding.per_device_eval_batch_size * _BATCHES_IN_A_ROUND * ranks.replicas


def write_all(
    generator: Generator,
    prompts: Sequence[Prompt],
    decoding: DecodingSettings,
    ranks: Ranks,
    progress: tqdm,
    *,
    copies: int = 1,
) -> list[Result]:
    """The results in order, on the first rank."""
    output, size = Output(), usual_round_size(decoding, ranks)
    Rounds(generator, ranks, output, progress, None).run(prompts, copies=copies, round_size=size)
    return output.results


class Rounds:
    """Every rank runs it. Only the first needs the prompts, and only its output gets results."""

    def __init__(
        self, generator: Generator, ranks: Ranks, output: Output, progress: tqdm, marker: str | None
    ) -> None:
        """With a `marker`, the texts are proteins."""
        self._generator, self._ranks, self._marker = generator, ranks, marker
        self._output, self._progress = output, progress
        self._numbers = itertools.count()  # A later run draws other random numbers.
        self._seconds = 0.0
        self._new_tokens = self._truncated = 0
        self._latencies: list[float] = []
        self._first_latencies: list[float] = []

    def run(self, prompts: Iterable[Prompt], *, copies: int, round_size: int) -> None:
        ranks = self._ranks
        if copies > 1 and not self._generator.temperature and self._generator.beams == 1:
            logger.warning("greedy decoding gives each prompt the same text %d times.", copies)
        numbered = zip(prompts, self._numbers, strict=False)
        waiting = (Job(prompt, n, copy) for prompt, n in numbered for copy in range(copies))
        count = ranks.on_first(lambda: len(prompts) if isinstance(prompts, Sized) else 0)
        self._generator.expect(count * copies // ranks.replicas)
        while jobs := ranks.on_first(lambda: list(itertools.islice(waiting, round_size))):
            start = time.perf_counter()
            unwritten = self._run_own(jobs[ranks.replica :: ranks.replicas])
            if ranks.replicas > 1:
                shares: list[list[Result]] = [[] for _ in range(ranks.world_size)]
                dist.all_gather_object(shares, unwritten)
                shares = shares[:: ranks.slices]
                unwritten = [shares[n % len(shares)][n // len(shares)] for n in range(len(jobs))]
            self._seconds += time.perf_counter() - start
            for result in unwritten:
                self._write(result)
        self._output.close()

    def figures(self) -> dict[str, float]:
        """Latencies are medians, each from when its text joined the batch."""
        return {
            "sequences": len(self._latencies),
            "truncated_sequences": self._truncated,
            "new_tokens": self._new_tokens,
            "seconds": self._seconds,
            "tokens_per_second": self._new_tokens / self._seconds if self._seconds else 0,
            "latency_seconds": statistics.median(self._latencies or [0]),
            "first_token_seconds": statistics.median(self._first_latencies or [0]),
        }

    def _run_own(self, jobs: list[Job]) -> list[Result]:
        """Returns the results that it could not write as they came."""
        marker, written = self._marker, 0
        rows = [
            self._generator.start(
                proteins.laid_out(str(prompt), marker) if marker else prompt, number, copy
            )
            for prompt, number, copy in jobs
        ]

        def write_so_far() -> None:
            nonlocal written
            while self._ranks.replicas == 1 and written < len(rows):
                job, row = jobs[written], rows[written]
                if not row.finish:
                    return self._output.show(job.prompt, row.settled_text)
                self._write(self._result(job, row))
                written += 1

        self._generator.run(rows, write_so_far)
        return list(map(self._result, jobs[written:], rows[written:]))

    def _result(self, job: Job, row: Continuation) -> Result:
        generation = Generation(row.text, len(row.ids), row.seconds, row.first_token_seconds)
        is_truncated, protein = row.finish == "length", None
        if marker := self._marker:
            residues, unknown = proteins.residues_of(f"{job.prompt}{row.text}", marker)
            perplexity = self._generator.perplexity(proteins.scored_text(residues, marker))
            protein = proteins.Protein(residues, perplexity, is_truncated, unknown)
        return Result(job.prompt, generation, is_truncated, protein)

    def _write(self, result: Result) -> None:
        if not self._ranks.is_first:
            return
        self._output.add(result)
        self._progress.update()
        self._truncated += result.is_truncated
        if result.generation.new_tokens:
            self._new_tokens += result.generation.new_tokens
            self._latencies.append(result.generation.seconds)
            self._first_latencies.append(result.generation.first_token_seconds)
