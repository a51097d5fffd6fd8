"""Make a search's trials, each as an ordinary run in this process, and keep their results."""

import dataclasses
import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypedDict

import torch
from pydantic import TypeAdapter

from hfgpt2.data.corpus import Corpus
from hfgpt2.errors import Diverged, UserError
from hfgpt2.notes import each_note_once
from hfgpt2.parallel import launcher
from hfgpt2.parallel.borrowing import borrowed_process
from hfgpt2.parallel.nodes import with_writers
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.commands.trials import trial_base, trial_settings
from hfgpt2.settings.commands.tune import TuneSettings
from hfgpt2.settings.resolve import Settings, with_changes
from hfgpt2.settings.run import duration_seconds
from hfgpt2.storage import atomic
from hfgpt2.training.batching import Split
from hfgpt2.training.inputs import asked_split, load_inputs, step_limit
from hfgpt2.training.reporting.results import Results
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.identity import changes, identity, validation_mark
from hfgpt2.training.run import Listening
from hfgpt2.training.stopping import Interrupted
from hfgpt2.training.train import Caller, joined_ranks, train
from hfgpt2.training.tuning.rounds import TIMING, Search, Trial
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

NAME = "tune.json"
VERSION = 1
_GO_ON = ". Run the same command to go on with the search."
# Evaluations take about a tenth of the search, within these bounds on their blocks.
_BLOCKS_TRAINED_FOR_ONE_SCORED, _FEWEST_SCORED, _MOST_SCORED = 50, 64, 512


class _Stored(TypedDict):
    version: int
    identity: dict[str, object]
    trials: list[dict[str, float]]


@contextmanager
def searched(
    settings: Settings, options: TuneSettings, listening: Listening
) -> Iterator[list[Trial]]:
    """Every rank calls this. The block gets all the trials, and runs with the folder held."""
    base, folder = trial_base(settings), options.folder(settings)
    overwrite, is_first = settings.run.overwrite_output_dir, launcher.place().rank == 0
    with ExitStack() as held:
        if is_first:
            _refuse_foreign_files(folder, overwrite)
            held.enter_context(output_folder.claimed(folder, overwrite=True))
        corpus = load_inputs(base).corpus
        split = asked_split(settings, launcher.place().world_size // settings.run.pipeline_stages)
        search = _search(settings, options, step_limit(settings, corpus, split))
        base = _with_short_evaluations(base, search, split)
        marks = _identity(base, corpus, search, split)

        ranks = Ranks(0, 1, torch.device("cpu"))
        if launcher.place().world_size > 1:  # They can meet only once, so the trials share this.
            ranks = with_writers(held.enter_context(joined_ranks(base, Caller())), folder)
        done = ranks.on_first(lambda: _stored_trials(folder, marks, overwrite))
        if done is None:
            ranks.on_writers(lambda: _keep(folder, marks, []))
        trials = list(done or [])
        quiet = held.enter_context(ExitStack())
        quiet.enter_context(each_note_once(apart_from=logger))
        while trial := search.next_trial(trials):
            own = folder / f"trial-{trial.round}-{trial.learning_rate:g}"
            run_steps = search.steps_of_run(trials)
            shortened = trial_settings(base, trial.learning_rate, trial.steps, run_steps, own)
            trial, signal_number = _make(trial, shortened, listening)
            trials.append(trial)
            trials[:] = ranks.on_first(trials.copy)  # the ranks' clocks differ
            ranks.on_writers(lambda: _keep(folder, marks, trials))
            _announce(trial)
            if late_signal := int(ranks.max(signal_number)[0]):
                raise Interrupted(late_signal, _GO_ON)
        quiet.close()
        yield trials


def _search(settings: Settings, options: TuneSettings, run_steps: int | None) -> Search:
    rates, run_seconds = options.rates(settings), settings.run.budget_seconds
    if not options.multiple:
        return Search(rates, run_steps, run_seconds, None, duration_seconds(options.budget))
    if run_seconds:
        return Search(rates, run_steps, run_seconds, None, options.multiple * run_seconds)
    return Search(rates, run_steps, None, options.multiple * (run_steps or 0), None)


def _with_short_evaluations(base: Settings, search: Search, split: Split) -> Settings:
    if base.data.max_eval_samples:
        return base
    blocks = (search.run_steps or 0) * split.global_batch // _BLOCKS_TRAINED_FOR_ONE_SCORED
    blocks = min(max(blocks, _FEWEST_SCORED), _MOST_SCORED) if search.run_steps else _MOST_SCORED
    logger.info("Each trial is scored with --max_eval_samples %d.", blocks)
    return with_changes(base, {"max_eval_samples": blocks}, "tune")


def _identity(base: Settings, corpus: Corpus, search: Search, split: Split) -> dict[str, object]:
    marks = identity(base, corpus) | {
        "--learning_rates": search.rates,
        "--budget, in steps or seconds,": [search.budget_steps, search.budget_seconds],
        "the run's length, in steps and seconds,": [search.run_steps, search.run_seconds],
        "the global batch": split.global_batch,
        "the validation data": validation_mark(corpus),
    }
    del marks["--learning_rate"]
    return json.loads(json.dumps(marks))


def _make(trial: Trial, settings: Settings, listening: Listening) -> tuple[Trial, int]:
    """With a signal that came too late to stop the trial, or 0."""
    began = time.perf_counter()

    def drop_verdict(results: Results) -> None:
        results.pop("warning", None)  # some trials are meant to do harm

    caller = Caller(listening=listening, show=drop_verdict, may_train_again=True)
    try:
        with borrowed_process():
            results = train(settings, caller)
        loss, train_seconds = results["eval_loss"], results["train_runtime"]
    except Diverged:
        loss, train_seconds = None, 0.0
    except Interrupted as stopped:
        raise Interrupted(stopped.signal_number, _GO_ON) from None
    seconds = max(time.perf_counter() - began, train_seconds)  # it may have been resumed
    made = dataclasses.replace(trial, eval_loss=loss, seconds=seconds, train_seconds=train_seconds)
    return made, caller.signal_number


def _announce(trial: Trial) -> None:
    if trial.round == TIMING:
        logger.info("A first trial of %s took %.1f s.", counted(trial.steps, "step"), trial.seconds)
        return
    result = "diverged" if trial.eval_loss is None else f"validation loss {trial.eval_loss:.4f}"
    logger.info(
        "Round %d, rate %g, %s: %s.",
        *(trial.round, trial.learning_rate, counted(trial.steps, "step"), result),
    )


def _refuse_foreign_files(folder: Path, overwrite: bool) -> None:
    has_files = folder.is_dir() and any(folder.glob("[!.]*"))
    if has_files and not (overwrite or (folder / NAME).exists()):
        raise UserError(
            f"--tune_dir {folder}: it is not empty. Choose another folder, or add "
            "--overwrite_output_dir, which replaces only what tune writes."
        )


def _stored_trials(folder: Path, marks: dict[str, object], overwrite: bool) -> list[Trial] | None:
    """None where a new search begins."""
    if not (path := folder / NAME).exists():
        return None
    try:
        stored: _Stored = json.loads(path.read_bytes())
        if stored["version"] > VERSION:
            raise UserError(f"{path}: a newer hfgpt2 wrote it. Upgrade hfgpt2.")
        trials = TypeAdapter(list[Trial]).validate_python(stored["trials"])
        changed = changes(stored["identity"], marks)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        changed = [f"{NAME} is damaged"]
    if not changed:
        logger.info("%s has %s of this search already.", folder, counted(len(trials), "trial"))
        return trials
    cause = f"{folder} holds another search: {'; '.join(changed)}"
    if not overwrite:
        raise UserError(f"{cause}. Choose another --tune_dir, or add --overwrite_output_dir.")
    logger.warning("%s. --overwrite_output_dir replaces it.", cause)
    return None


def _keep(folder: Path, marks: dict[str, object], trials: list[Trial]) -> None:
    """Only the results are of use, so the trials' models go once those are on the disk."""
    results = [dataclasses.asdict(trial) for trial in trials]
    atomic.write_json(folder / NAME, _Stored(version=VERSION, identity=marks, trials=results))
    for each in folder.glob("trial-*"):
        if (each / output_folder.RECORD).exists():
            atomic.remove_folder(each)
