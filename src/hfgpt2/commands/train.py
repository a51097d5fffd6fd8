"""`hfgpt2 train`, which is also run_clm.py."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

from hfgpt2.errors import RunError
from hfgpt2.inference.generation import generate_text
from hfgpt2.models.heads import Head, head_of
from hfgpt2.models.lora import check_lora
from hfgpt2.models.weights.loading import load_model
from hfgpt2.parallel import launcher
from hfgpt2.parallel.nodes import with_writers
from hfgpt2.parallel.ranks import Ranks, joined
from hfgpt2.parallel.swap_space import swap_space
from hfgpt2.planning import fitting
from hfgpt2.planning.cluster import host_memory_bytes
from hfgpt2.publishing import card, quota
from hfgpt2.publishing.hub import Hub
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.optimizers import check_installed
from hfgpt2.settings.paths import require_utf8
from hfgpt2.settings.resolve import Settings, resolve_settings
from hfgpt2.storage import atomic
from hfgpt2.storage.replacing import finish_move
from hfgpt2.tasks.base import Inputs, task_named
from hfgpt2.tasks.choosing import with_chosen_task
from hfgpt2.training.evaluation_only import evaluate_only, store_evaluation
from hfgpt2.training.inputs import batch_plan, describe_model, load_inputs, step_limit
from hfgpt2.training.memory import explained_out_of_memory
from hfgpt2.training.reporting.results import Results, print_results, write_results
from hfgpt2.training.reporting.trackers import shield_from_trackers
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.agreement import agreed_start
from hfgpt2.training.resume.checkpoints import Saver, WriteFailed
from hfgpt2.training.resume.start import Start
from hfgpt2.training.run import Run
from hfgpt2.training.stopping import DataFailed, Interrupted

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    settings = with_chosen_task(resolve_settings(argv))
    require_utf8("--add_tokens", " ".join(settings.model.add_tokens))
    if settings.trainer.do_train:
        require_utf8("--output_dir", settings.output_dir.absolute())  # as a checkpoint is loaded
        require_utf8("--prompt", settings.run.prompt)
        finish_move(settings.output_dir)  # It may hold the model that the run starts from.
        check_installed(settings.trainer.optim)
        check_lora(settings.model, settings.lora, settings.output_dir)
    tokenizer, config = describe_model(settings)
    read_inputs = cache(partial(load_inputs, settings, (tokenizer, config)))
    # Labelled rows are quick to read, and mostly far shorter than the model's limit.
    is_rows = task_named(settings.task.task).learns_rows
    longest_row = read_inputs().corpus.description.get("longest_row") if is_rows else None
    asked = settings
    if settings.run.auto_fit:
        settings = fitting.fitted_settings(settings, config, longest_row)
    fitting.warn_if_too_large(settings, config, longest_row)
    advice = partial(fitting.memory_advice, asked, config, longest_row, fitted=settings)
    with explained_out_of_memory(advice), swap_space(settings.engine, settings.run.nvme_path):
        (_train if settings.trainer.do_train else _evaluate)(settings, read_inputs)


def _evaluate(settings: Settings, read_inputs: Callable[[], Inputs]) -> None:
    if settings.hub.push_to_hub:
        logger.warning("--push_to_hub has no effect: nothing is trained. See `hfgpt2 export`.")
    inputs = read_inputs()
    with _joined(settings) as ranks:
        results = evaluate_only(settings, inputs, ranks)
    if ranks.is_first:
        print_results(results, as_json=settings.run.json)
        store_evaluation(settings, results)


def _train(settings: Settings, read_inputs: Callable[[], Inputs]) -> None:
    folder, is_first = settings.output_dir, launcher.place().rank == 0
    claim = partial(output_folder.claimed, folder, overwrite=settings.run.overwrite_output_dir)
    with ExitStack() as held:
        hub = None
        if is_first:
            held.enter_context(claim())
        if is_first and settings.hub.push_to_hub:
            hub = Hub(settings.hub, folder, settings.model.token)
            hub.check_access()
        # Before the ranks meet, so that hours of tokenizing time nobody out.
        inputs = read_inputs()
        try:
            with _joined(settings) as ranks:
                ranks = replace(with_writers(ranks, folder), stages=settings.run.pipeline_stages)
                ranks.on_writers(lambda: None if is_first else held.enter_context(claim()))
                has_model, show_results = _run_or_report(settings, inputs, ranks, hub)
        except Exception:
            if hub:
                hub.wait()  # a stopped run's checkpoint may still be on its way
            raise
        try:
            if is_first:
                show_results()
        finally:  # A closed pipe or a full disk under the output must not keep the model here.
            if hub and not has_model:
                logger.warning(
                    "nothing was pushed. Run `hfgpt2 export --push_to_hub` on that node."
                )
            elif hub:
                logger.info("Pushed the model to %s.", hub.push_model(folder))


def _run_or_report(
    settings: Settings, inputs: Inputs, ranks: Ranks, hub: Hub | None
) -> tuple[bool, Callable[[], None]]:
    """Returns whether this node's folder holds the run's model, and what prints its results."""
    folder, show = settings.output_dir, partial(print_results, as_json=settings.run.json)

    def fetch_checkpoint() -> Path | None:
        return hub.fetch_checkpoint(folder) if hub else None

    def remote_record() -> dict[str, Any]:
        return hub.latest_record(folder) if hub else {}

    start = agreed_start(settings, inputs.corpus, ranks, fetch_checkpoint, remote_record)
    if start.finished:
        logger.info(
            "This run is already finished, and its model is in %s. To train it again, add "
            "--resume_from_checkpoint false.",
            folder,
        )
        return not start.is_elsewhere, partial(show, start.record["results"])

    on_checkpoint = hub.push_checkpoint if hub else lambda _: None
    run = Run(settings, inputs, start, ranks, launcher.launch_time(), on_checkpoint)
    shield_from_trackers(run.trainer)
    _warn_of_quotas(settings, inputs, start, run.saver, hub)
    try:
        results = run.train()
    except (Interrupted, DataFailed, WriteFailed):
        # All ranks get these. If one left now, the launcher would end the first in mid-upload.
        ranks.on_first(hub.wait if hub else lambda: None)
        raise
    try:
        sample = _sample(settings, inputs, run, results)
    except (RunError, RuntimeError, ValueError, MemoryError) as error:
        logger.warning("the model is saved, but there is no sample: %s", error)
        sample = None
    if ranks.is_writer:
        _write_reports(folder, run, results)
    if ranks.is_first:
        logger.info("The model is in %s.", folder)
    return True, partial(show, results, sample=sample)


def _warn_of_quotas(
    settings: Settings, inputs: Inputs, start: Start, saver: Saver, hub: Hub | None
) -> None:
    assert inputs.corpus.train is not None
    save, budget = settings.save, settings.run.budget_seconds
    last = step_limit(settings, inputs.corpus, start.split) or 0
    every = {
        "steps": save.save_steps if save.save_steps >= 1 else math.ceil(save.save_steps * last),
        "epoch": inputs.corpus.train.steps_per_epoch(batch_plan(settings, start.split, 0)),
    }.get(save.save_strategy)
    count = math.ceil((last - start.state.step) / every) if last and every else None
    saves = quota.Saves(save, count, budget)
    quota.warn_of_drive_trash(settings.output_dir, saves, saver.checkpoint_bytes)
    if hub and hub.is_private:
        quota.warn_of_hub_quota(settings.hub, saves, saver.checkpoint_bytes, saver.model_bytes)


def _sample(settings: Settings, inputs: Inputs, run: Run, results: Results) -> str | None:
    is_sharded = settings.zero_stage == 3
    is_wanted = settings.run.sample_tokens and head_of(inputs.config) == Head.CAUSAL
    if not is_wanted or not (run.ranks.is_first or is_sharded):
        return None
    generation = generate_text(
        run.model if run.ranks.stages == 1 else _saved_model(settings, inputs, run),
        inputs.tokenizer,
        settings.run.prompt,
        max_new_tokens=settings.run.sample_tokens,
        seed=settings.trainer.seed,
        stop_at_end=False,
        synced=is_sharded,
        fused_kernels=settings.kernels.fused_kernels,
    )
    results["generation_latency_seconds"] = generation.seconds
    results["generation_tokens_per_second"] = generation.new_tokens / generation.seconds
    return settings.run.prompt + generation.text


def _saved_model(settings: Settings, inputs: Inputs, run: Run) -> Any:
    """A pipeline's first rank has only its own stage, so it loads the whole on its CPU."""
    used = psutil.Process().memory_info().rss * launcher.place().local_size
    free = min(psutil.virtual_memory().available, host_memory_bytes() - used)
    if 2.5 * run.saver.model_bytes > free:  # the C decoder makes a copy
        raise RunError("it is too large for one process. See `hfgpt2 generate --mp_size`.")
    return load_model(ModelSettings(str(settings.output_dir)), inputs.config, inputs.tokenizer)


def _write_reports(folder: Path, run: Run, results: Results) -> None:
    from hfgpt2.reports.charts import plot_run  # matplotlib would slow the start

    record: dict[str, Any] = run.record | {"status": "finished", "results": results}
    earlier, written = set(record["files"]), set(record.pop("model_files"))
    if card.NAME in earlier:
        card.write_card(folder, record)
        written.add(card.NAME)
    else:
        logger.warning("%s is not ours, so it stays in place of a model card.", folder / card.NAME)
    output_folder.remove_files(folder, earlier - written)
    write_results(folder, results)
    run.trainer.state.save_to_json(folder / output_folder.TRAINER_STATE)
    plot_run(run.trainer.state.log_history, folder / output_folder.CHART)
    # Last, since this is what says that the run is finished.
    atomic.write_json(folder / output_folder.RECORD, record | {"files": sorted(written)})


def _joined(settings: Settings) -> Any:
    return joined(
        settings.device_type,
        use_deepspeed=settings.engine is not None,
        backend=settings.trainer.ddp_backend,
        timeout_seconds=settings.trainer.ddp_timeout,
    )
