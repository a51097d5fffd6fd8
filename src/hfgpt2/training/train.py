"""From settings to results: read the inputs, join the ranks, find the start, run, and publish."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial

from transformers import TrainerCallback

from hfgpt2.models.lora import check_lora
from hfgpt2.parallel import launcher
from hfgpt2.parallel.nodes import with_writers
from hfgpt2.parallel.ranks import Ranks, joined
from hfgpt2.parallel.swap_space import swap_space
from hfgpt2.planning import fitting
from hfgpt2.publishing import quota
from hfgpt2.publishing.hub import Hub
from hfgpt2.settings.optimizers import check_installed
from hfgpt2.settings.paths import require_utf8
from hfgpt2.settings.resolve import Settings
from hfgpt2.storage.replacing import finish_move
from hfgpt2.tasks.base import Inputs, task_named
from hfgpt2.training.evaluation import evaluate_only, store_evaluation
from hfgpt2.training.inputs import batch_plan, describe_model, load_inputs
from hfgpt2.training.memory import explained_out_of_memory
from hfgpt2.training.reporting.results import Results
from hfgpt2.training.reporting.samples import check_sampling
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.agreement import agreed_start
from hfgpt2.training.resume.checkpoints import WriteFailed
from hfgpt2.training.resume.start import Start
from hfgpt2.training.run import Listening, Run
from hfgpt2.training.schedule import note_default_rate
from hfgpt2.training.stopping import DataFailed, Interrupted, StopRequest

logger = logging.getLogger(__name__)


@dataclass
class Caller:
    """What the owner of the process adds to a run. By default it hears no signal."""

    launched_at: float = field(default_factory=time.time)  # a time budget counts from then
    listening: Listening = nullcontext
    callbacks: Sequence[TrainerCallback] = ()
    # The first rank calls it before the upload, which may take long, or fail.
    show: Callable[[Results], None] = lambda _: None
    may_train_again: bool = False  # whether the process goes on after the run
    stop: StopRequest | None = field(default=None, init=False)  # the run's own, once it has one

    @property
    def signal_number(self) -> int:
        """The signal that the run has held back, or 0. One may come too late to stop it."""
        return self.stop.signal_number if self.stop else 0

    @property
    def failure(self) -> Exception | None:
        return self.stop.failure if self.stop else None


def train(settings: Settings, caller: Caller | None = None) -> Results:
    """Every rank calls this. The results are what `--json` prints."""
    _check_flags(settings)
    tokenizer, config = describe_model(settings)
    read_inputs = cache(partial(load_inputs, settings, (tokenizer, config)))
    # Rows are quick to read, and mostly far shorter than the model's limit.
    longest_row = rows = None
    if task_named(settings.task.task).learns_rows:
        corpus = read_inputs().corpus
        longest_row, rows = corpus.description.get("longest_row"), corpus.row_sizes
    asked = settings
    if settings.run.auto_fit:
        settings = fitting.fitted_settings(settings, config, longest_row, rows=rows)
    fitting.warn_if_too_large(settings, config, longest_row, rows=rows)
    advice = partial(fitting.memory_advice, asked, config, longest_row, fitted=settings, rows=rows)
    work = _train if settings.trainer.do_train else _evaluate
    with explained_out_of_memory(advice), swap_space(settings.engine, settings.run.nvme_path):
        return work(settings, read_inputs, caller or Caller())


def _check_flags(settings: Settings) -> None:
    require_utf8("--add_tokens", " ".join(settings.model.add_tokens))
    if settings.trainer.do_train:
        require_utf8("--output_dir", settings.output_dir.absolute())  # as a checkpoint is loaded
        require_utf8("--prompt", settings.run.prompt)
        finish_move(settings.output_dir)  # It may hold the model that the run starts from.
        check_sampling(settings)
        check_installed(settings.trainer.optim)
        note_default_rate(settings)
        check_lora(settings.model, settings.lora, settings.output_dir)


def _train(settings: Settings, read_inputs: Callable[[], Inputs], caller: Caller) -> Results:
    folder, is_first = settings.output_dir, launcher.place().rank == 0
    claim = partial(output_folder.claimed, folder, overwrite=settings.run.overwrite_output_dir)
    with ExitStack() as held:
        hub = None
        if is_first:
            held.enter_context(claim())
        if is_first and settings.hub.push_to_hub:
            hub = Hub(settings.hub, folder, settings.model.token)
            hub.check_access()
        inputs = read_inputs()  # before the ranks meet, so that hours of it time nobody out
        try:
            with joined_ranks(settings, caller) as ranks:
                ranks = replace(with_writers(ranks, folder), stages=settings.run.pipeline_stages)
                ranks.on_writers(lambda: None if is_first else held.enter_context(claim()))
                start = _find_start(settings, inputs, ranks, hub)
                if start.finished:
                    results = start.record["results"]
                else:
                    results = _run(settings, inputs, start, ranks, hub, caller)
        except Exception:
            if hub:
                hub.wait()  # a stopped run's checkpoint may still be on its way
            raise
        try:
            if is_first:
                caller.show(results)
                if "warning" in results:  # last, where it is read
                    logger.warning("%s", results["warning"])
        finally:  # A closed pipe or a full disk under the output must not keep the model here.
            if hub and start.is_elsewhere:
                logger.warning(
                    "nothing was pushed. Run `hfgpt2 export --push_to_hub` on that node."
                )
            elif hub:
                logger.info("Pushed the model to %s.", hub.push_model(folder))
    return results


def _find_start(settings: Settings, inputs: Inputs, ranks: Ranks, hub: Hub | None) -> Start:
    """New, resumed from the folder or the Hub, or finished."""
    folder = settings.output_dir
    start = agreed_start(
        *(settings, inputs.corpus, ranks),
        fetch_checkpoint=lambda: hub.fetch_checkpoint(folder) if hub else None,
        remote_record=lambda: hub.latest_record(folder) if hub else {},
    )
    if start.finished:
        logger.info(
            "This run is already finished, and its model is in %s. To train it again, add "
            "--resume_from_checkpoint false.",
            folder,
        )
    return start


def _run(
    settings: Settings, inputs: Inputs, start: Start, ranks: Ranks, hub: Hub | None, caller: Caller
) -> Results:
    on_checkpoint = hub.push_checkpoint if hub else lambda _: None
    run = Run(settings, inputs, start, ranks, caller.launched_at, on_checkpoint, caller.callbacks)
    caller.stop = run.stop
    _warn_of_quotas(run, hub)
    try:
        results = run.train(caller.listening)
    except (Interrupted, DataFailed, WriteFailed):
        # All ranks get these. If one left now, the launcher would end the first in mid-upload.
        ranks.on_first(hub.wait if hub else lambda: None)
        raise
    finally:
        if caller.may_train_again:
            run.release_engine()
    if ranks.is_first:
        logger.info("The model is in %s.", settings.output_dir)
    return results


def _warn_of_quotas(run: Run, hub: Hub | None) -> None:
    settings, saver, data = run.settings, run.saver, run.inputs.corpus.train
    assert data is not None
    save, last = settings.save, run.limit or 0
    every = {
        "steps": save.save_steps if save.save_steps >= 1 else math.ceil(save.save_steps * last),
        "epoch": data.steps_per_epoch(batch_plan(settings, run.start.split, 0)),
    }.get(save.save_strategy)
    count = math.ceil((last - run.state.step) / every) if last and every else None
    saves = quota.Saves(save, count, settings.run.budget_seconds)
    quota.warn_of_drive_trash(settings.output_dir, saves, saver.checkpoint_bytes)
    if hub and hub.is_private:
        quota.warn_of_hub_quota(settings.hub, saves, saver.checkpoint_bytes, saver.model_bytes)


def _evaluate(settings: Settings, read_inputs: Callable[[], Inputs], caller: Caller) -> Results:
    if settings.hub.push_to_hub:
        logger.warning("--push_to_hub has no effect: nothing is trained. See `hfgpt2 export`.")
    if caller.callbacks:
        logger.warning("callbacks are not called: nothing is trained.")
    inputs = read_inputs()
    with joined_ranks(settings, caller) as ranks:
        results = evaluate_only(settings, inputs, ranks)
    if ranks.is_first:
        caller.show(results)
        store_evaluation(settings, results)
    return results


def joined_ranks(settings: Settings, caller: Caller) -> AbstractContextManager[Ranks]:
    return joined(
        settings.device_type,
        use_deepspeed=settings.engine is not None,
        backend=settings.trainer.ddp_backend,
        timeout_seconds=settings.trainer.ddp_timeout,
        # A launcher's ranks can meet only once.
        keep_group=caller.may_train_again and launcher.place().world_size > 1,
    )
