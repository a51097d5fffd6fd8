"""`hfgpt2.train`: the command's run, for a caller whose process goes on afterwards."""

import inspect
import logging
import signal
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack, get_type_hints

from transformers import TrainerCallback

from hfgpt2 import messages
from hfgpt2.compat.deepspeed_setup import loaded_accelerator
from hfgpt2.data.read.python_rows import PythonRows, check_rows, stored_rows
from hfgpt2.data.store.cache import DataCache
from hfgpt2.errors import RunError, UserError, causes
from hfgpt2.parallel.borrowing import borrowed_process
from hfgpt2.settings.keywords import TrainKeywords
from hfgpt2.settings.resolve import Settings, resolve, with_changes
from hfgpt2.tasks.choosing import with_chosen_task
from hfgpt2.training import train as training
from hfgpt2.training.reporting.callbacks import CallbackFailed
from hfgpt2.training.reporting.results import Results
from hfgpt2.training.stopping import DataFailed, Interrupted, StopRequest

logger = logging.getLogger(__name__)

_Data = PythonRows | Mapping[str, PythonRows]  # by name, for the sources of a mixture


@dataclass(frozen=True)
class FinishedRun:
    output_dir: Path  # absolute; `hfgpt2.load` and `from_pretrained` open it
    metrics: Results  # the keys of all_results.json
    sample: str | None = field(default=None, repr=False)  # what the model wrote after training


def train(
    *,
    train_data: _Data | None = None,
    validation_data: _Data | None = None,
    test_data: PythonRows | None = None,
    callbacks: Iterable[TrainerCallback | type[TrainerCallback]] | None = None,
    **flags: Unpack[TrainKeywords],
) -> FinishedRun:
    """Train as `hfgpt2 train` does. After an interruption, the same call goes on with the run.

    Args:
        train_data: strings, dicts, a DataFrame or a `datasets.Dataset`, in place of `train_file`.
            With `data_weights`, a dict that holds such rows under the name of each source.
        validation_data: the same, in place of `validation_file`.
        test_data: the same, in place of a classifier's `test_file`.
        callbacks: Transformers' `TrainerCallback`s.
        flags: those of the command, without their dashes. None leaves a flag unset.

    Raises:
        UserError: where the command would exit with 2. Its message names the flag.
        RunError: where the command would exit with 1.
        KeyboardInterrupt: once the interrupted run has been saved.
    """
    began = time.time()
    given = {"train": train_data, "validation": validation_data, "test": test_data}
    data = {part: rows for part, rows in given.items() if rows is not None}
    watchers = _instances(callbacks or [])
    with borrowed_process(), messages.logging_for_a_call(), _plain_errors():
        settings = with_chosen_task(_settings(flags, data))
        folder = settings.output_dir.absolute()
        results, signal_number = _until_stopped(settings, watchers, began)
    if signal_number:
        # It was only held back. Ctrl-C's usual handler now raises KeyboardInterrupt.
        signal.raise_signal(signal_number)
    if isinstance(results, Interrupted):
        raise results
    metrics = {name: value for name, value in results.items() if name != "sample"}
    return FinishedRun(folder, metrics, results.get("sample"))


def _instances(callbacks: Iterable[object]) -> list[TrainerCallback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for each in listed:
        if not issubclass(each if isinstance(each, type) else type(each), TrainerCallback):
            raise UserError(f"callbacks: {each!r:.80} is no transformers.TrainerCallback.")
    return [each() if isinstance(each, type) else each for each in listed]


def _settings(flags: Mapping[str, object], data: Mapping[str, _Data]) -> Settings:
    """Rows become files, so that they take the very path that a file takes."""
    sources = _sources(data, is_mixture=flags.get("data_weights") is not None)
    for part, named in sources.items():
        for rows in named.values():
            check_rows(f"{part}_data", rows)
        for rival in (f"{part}_file", *(["dataset_name"] if part == "train" else [])):
            if flags.get(rival) is not None:
                raise UserError(f"{part}_data and {rival} both give that data. Drop one.")
    # The flags come first: they may be wrong, and they say where the cache is.
    stand_ins = {f"{part}_file": [f"{part}_data"] * len(sources[part]) for part in data}
    settings = resolve({**flags, **stand_ins})
    if settings.engine and (loaded := loaded_accelerator()) != settings.device_type:
        raise UserError(
            f"--deepspeed: this process loaded DeepSpeed for {loaded}, so it cannot run on "
            f"{settings.device_type}. Restart Python, or leave the flag out."
        )
    if not data:
        return settings
    cache = DataCache.at(settings.model.cache_dir)
    files = {
        f"{part}_file": [
            stored_rows(f"{part}_data", rows, settings.data, cache, name)
            for name, rows in named.items()
        ]
        for part, named in sources.items()
    }
    return with_changes(settings, files, "flag")


def _sources(data: Mapping[str, _Data], *, is_mixture: bool) -> dict[str, dict[str, PythonRows]]:
    """Each part's rows, by the name of their source. Outside a mixture there is one, unnamed."""
    sources: dict[str, dict[str, PythonRows]] = {}
    for part, rows in data.items():
        if is_mixture and isinstance(rows, Mapping):
            sources[part] = {str(name): own for name, own in rows.items()}
            if list(sources[part]) != list(sources.get("train", sources[part])):
                raise UserError(f"{part}_data: give it the keys of train_data, in their order.")
        elif is_mixture and part == "train":
            raise UserError(
                "data_weights: give train_data as a dict with the rows of each source, as in "
                "{'books': books, 'news': news}."
            )
        else:
            sources[part] = {"": rows}
    return sources


def _until_stopped(
    settings: Settings, callbacks: list[TrainerCallback], began: float
) -> tuple[Results | Interrupted, int]:
    """With the signal that the run has held back, or 0."""
    caller = training.Caller(began, StopRequest.listening, callbacks, may_train_again=True)
    outcome: Results | Interrupted
    try:
        outcome = training.train(settings, caller)
    except Interrupted as stopped:
        logger.warning("%s", str(stopped))  # a stored record must not hold the traceback
        outcome = Interrupted(stopped.signal_number, ". The same call goes on with the run.")
    except DataFailed as stopped:
        if isinstance(failure := caller.failure, CallbackFailed):
            failure.error.add_note(f"hfgpt2: {stopped}")
            raise failure.error from None
        raise
    if isinstance(failure := caller.failure, CallbackFailed):
        failure.error.add_note(f"hfgpt2: the run has finished, in {settings.output_dir}.")
        raise failure.error
    return outcome, caller.signal_number


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        try:
            yield
        except Exception as error:
            if known := messages.explained(error):
                raise known from error
            raise
    except (RunError, KeyboardInterrupt) as error:
        # A notebook keeps the last traceback, whose variables would keep the model in memory.
        for cause in causes(error):
            traceback.clear_frames(cause.__traceback__)
        raise


def _spell_out_keywords() -> None:
    """Type checkers read `Unpack`, but a notebook's help and completion read the signature."""
    signature = inspect.signature(train)
    *own, _ = signature.parameters.values()
    flags = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in get_type_hints(TrainKeywords).items()
    )
    vars(train)["__signature__"] = signature.replace(parameters=[*own, *flags])


_spell_out_keywords()
