"""Decide whether a command starts a run, continues one, or finds it finished."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hfgpt2.data.corpus import Corpus
from hfgpt2.errors import UserError
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.resolve import Settings
from hfgpt2.storage import manifest
from hfgpt2.storage.record import RunRecord, read_record
from hfgpt2.storage.stored import ADAPTER_CONFIG, StoredModel
from hfgpt2.training.batching import Split
from hfgpt2.training.clock import noted_seconds
from hfgpt2.training.inputs import asked_split, step_limit
from hfgpt2.training.resume import in_place, output_folder
from hfgpt2.training.resume.decay import before_decay
from hfgpt2.training.resume.identity import (
    changes,
    has_other_data,
    identity,
    validation_mark,
    with_data_of,
    with_start_of,
)
from hfgpt2.training.resume.run_state import RunState
from hfgpt2.training.resume.sequel import sequel_command
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    identity: dict[str, Any]
    split: Split
    # The record of the run that is continued or finished; empty for a new run.
    record: RunRecord = field(default_factory=RunRecord)
    state: RunState = field(default_factory=RunState)
    checkpoint: Path | None = None
    finished: bool = False
    replaces_run: bool = False
    damaged: frozenset[Path] = frozenset()
    is_elsewhere: bool = False  # the finished model is on another node's disk
    goes_back: bool = False  # to before the decay of a run that was shorter


def choose_start(
    settings: Settings,
    corpus: Corpus,
    world_size: int,
    fetch_checkpoint: Callable[[], Path | None],
    remote_record: Callable[[], RunRecord] = RunRecord,
) -> Start:
    """`remote_record` is the record of the checkpoint that would be fetched; empty if none."""
    return _Chooser(settings, corpus, world_size, fetch_checkpoint, remote_record).choose()


class _Chooser:
    def __init__(
        self,
        settings: Settings,
        corpus: Corpus,
        world_size: int,
        fetch_checkpoint: Callable[[], Path | None],
        remote_record: Callable[[], RunRecord],
    ) -> None:
        self.fetch_checkpoint, self.remote_record = fetch_checkpoint, remote_record
        self.settings, self.corpus, self.folder = settings, corpus, settings.output_dir
        self.identity = self.new_identity = identity(settings, corpus)
        self.asked = asked_split(settings, world_size)
        self.damaged: set[Path] = set()

    def choose(self) -> Start:
        record = read_record(self.folder)
        if self.settings.save.restart:
            return self._starting_over(record)
        if in_place.starts_from_own_result(self.folder, self.settings.model, record):
            self.identity = with_start_of(record["identity"], self.identity)
        if named := self.settings.save.named_checkpoint:
            return self._from_named(user_path(named), record)

        has_config = any((self.folder / name).exists() for name in ("config.json", ADAPTER_CONFIG))
        has_model = record.get("status") == "finished" and has_config
        if has_model and (changed := self._changes(record)):
            stored = record["identity"]
            if has_other_data(stored, with_data_of(stored, self.identity, self.corpus)):
                self._offer_sequel(f"with other settings: {'; '.join(changed)}", "on this data")
            return self._unless_on_hub(self._replacing("a finished run", changed))
        has_model = has_model and self._is_model_whole(record)
        if has_model and not self._is_longer(record):
            return self._finished(record)

        if checkpoint := self._newest_whole():
            if changed := self._changes(read_record(checkpoint)):
                return self._unless_on_hub(self._replacing("an unfinished run", changed))
            return self._from_newest(self._newer_from_hub(checkpoint) or checkpoint)
        if checkpoint := self.fetch_checkpoint():
            if changed := self._changes(read_record(checkpoint)):
                return self._replacing("an unfinished run", changed)
            return self._from_newest(checkpoint)
        if has_model:
            self._offer_sequel("that has no checkpoint to go on from", "with a new schedule")
            return self._replacing("a finished run", ["it has no checkpoint to go on from"])
        if record and not self._changes(record):
            if changes(self.identity, self.new_identity):
                raise UserError(
                    f"{self.folder} already holds this run's trained model in place of the one "
                    "that it started from; only its results were not written. To train that model "
                    "further, add --resume_from_checkpoint false --overwrite_output_dir."
                )
            logger.warning("%s has no whole checkpoint, so the run starts at step 0.", self.folder)
            state = RunState(seconds_used=noted_seconds(self.folder))
            return Start(self.identity, self.asked, state=state, damaged=frozenset(self.damaged))
        return self._starting_over(record)

    def _is_model_whole(self, record: RunRecord) -> bool:
        """The model card is the user's to delete."""
        names = set(record.get("files", [])) - {output_folder.CARD}
        missing = sorted(name for name in names if not (self.folder / name).exists())
        if missing:
            logger.warning("the run had finished, but %s is gone.", self.folder / missing[0])
        if fault := StoredModel(self.folder).weights_fault():
            if not missing:
                logger.warning("the run had finished, but its weights are damaged (%s).", fault)
            return False
        # Without a checkpoint to save it from again, sound weights are not worth a new run.
        return not (missing and output_folder.own_checkpoints(self.folder))

    def _newer_from_hub(self, checkpoint: Path) -> Path | None:
        """Asked before any upload, which would take the place of what the Hub holds."""
        if not (remote := self.remote_record()):
            return None
        if changed := self._changes(remote):
            self._allow_replacing("the Hub holds a checkpoint", changed, "--hub_model_id")
            return None
        step = RunState.read(checkpoint).step
        fetched = self.fetch_checkpoint() if remote["steps"] > step else None
        if fetched and RunState.read(fetched).step > step:  # the newest may have been damaged
            return None if self._changes(read_record(fetched)) else fetched
        return None

    def _unless_on_hub(self, new_run: Start) -> Start:
        """The folder has another run, which may go. This one may have begun on another machine."""
        remote = self.remote_record()
        if not remote or self._differences(remote, self.new_identity) or self._changes(remote):
            return new_run
        output_folder.clear_earlier_run(self.folder)
        self.damaged.clear()
        fetched = self.fetch_checkpoint()
        if not fetched or self._changes(read_record(fetched)):
            return new_run
        return self._continuing(fetched)

    def _starting_over(self, record: RunRecord) -> Start:
        has_weights = any(self.folder.glob("*model*.safetensors"))
        has_weights |= bool(output_folder.own_checkpoints(self.folder))
        if record and has_weights and (changed := self._changes(record)):
            return self._replacing("a run", changed)
        return self._new_run()

    def _finished(self, record: RunRecord) -> Start:
        was, now = record["global_batch"], self.asked.global_batch
        micro_batch = record["settings"]["per_device_train_batch_size"]
        # With no steps left to fit into memory, another micro-batch means another experiment.
        if self._is_other_batch(record) and self.asked.micro_batch != micro_batch:
            return self._replacing("a finished run", [f"the global batch was {was}, now {now}"])
        current = self.settings.by_flag()
        for name in ("precision", "attention", "fused_kernels"):
            if record["settings"][name] != current[name]:
                logger.warning("the results below are for --%s %s.", name, record["settings"][name])
        if self._is_other_validation(record):
            logger.warning(
                "the results below are not for this validation data. To score the model on it, "
                "give the folder as --model_name_or_path, with --do_eval alone."
            )
        if self.corpus.description.get("test_digest") not in (
            None,
            record["data"].get("test_digest"),
        ):
            logger.warning("the results below are not for this --test_file: see `hfgpt2 predict`.")
        return Start(self.identity, self.asked, record, finished=True)

    def _is_other_validation(self, record: RunRecord) -> bool:
        return validation_mark(self.corpus) not in (None, record["validation"])

    def _from_named(self, checkpoint: Path, record: RunRecord) -> Start:
        flag = f"--resume_from_checkpoint {checkpoint}"
        if not checkpoint.is_dir():
            raise UserError(f"{flag}: no such folder. Leave the flag out to take the newest.")
        if not output_folder.is_own_checkpoint(checkpoint):
            raise UserError(
                f"{flag}: this is not an hfgpt2 checkpoint. To train on from its weights, give it "
                "(after `hfgpt2 export`, if DeepSpeed wrote it) as --model_name_or_path."
            )
        if problem := manifest.damage(checkpoint):
            raise UserError(f"{flag}: {problem}. Name another checkpoint.")
        if changed := self._changes(read_record(checkpoint)):
            raise UserError(
                f"{flag}: it was saved with other settings: {'; '.join(changed)}. Restore them, "
                "or start a new run from its weights with --model_name_or_path."
            )
        is_inside = checkpoint.resolve().parent == self.folder.resolve()
        if record and not is_inside and (changed := self._changes(record)):
            self._replacing("a run", changed)
            return self._continuing(checkpoint, replaces_run=True)
        return self._continuing(checkpoint)

    def _newest_whole(self) -> Path | None:
        for checkpoint in output_folder.checkpoint_folders(self.folder).values():
            if not (problem := manifest.damage(checkpoint)):
                return checkpoint
            logger.warning("skipping %s: %s.", checkpoint, problem)
            self.damaged.add(checkpoint)
        return None

    def _from_newest(self, checkpoint: Path) -> Start:
        record, budget = read_record(checkpoint), self.settings.run.budget_seconds
        has_room = (self._limit(record) or math.inf) > RunState.read(checkpoint).planned_steps
        if self._has_grown(record) and has_room and (flat := before_decay(checkpoint, budget)):
            start = self._continuing(flat)
            return replace(start, state=replace(start.state, last_flat_step=None), goes_back=True)
        return self._continuing(checkpoint)

    def _continuing(self, checkpoint: Path, *, replaces_run: bool = False) -> Start:
        record, state = read_record(checkpoint), RunState.read(checkpoint)
        if not replaces_run:
            state.seconds_used = max(state.seconds_used, noted_seconds(self.folder))
        if state.last_evaluation and self._is_other_validation(record):
            logger.warning("the validation data has changed, so earlier scores no longer count.")
            state.first_evaluation = state.last_evaluation = state.best_evaluation = None
        if (was := record["precision"]) != self.settings.precision:
            logger.warning("the run was in %s, and goes on in %s.", was, self.settings.precision)
        split = self.asked.keeping(record["global_batch"])
        logger.info("Resuming from %s.", checkpoint)
        damaged = frozenset(self.damaged - {checkpoint})  # the Hub's copy may have mended it
        return Start(self.identity, split, record, state, checkpoint, False, replaces_run, damaged)

    def _replacing(self, what: str, changed: list[str]) -> Start:
        self._allow_replacing(f"{self.folder} holds {what}", changed, "--output_dir")
        return self._new_run()

    def _offer_sequel(self, cause: str, how: str) -> None:
        if not self.settings.run.overwrite_output_dir:
            raise UserError(
                f"{self.folder} holds a finished run {cause}. To train its model further {how}, "
                f"start a new run from it:\n\n  {sequel_command(self.settings)}\n\n"
                "To start afresh instead, choose another --output_dir, or add "
                "--overwrite_output_dir to replace that run."
            )

    def _allow_replacing(self, found: str, changed: list[str], flag: str) -> None:
        cause = f"{found} with other settings: {'; '.join(changed)}"
        if not self.settings.run.overwrite_output_dir:
            raise UserError(
                f"{cause}. Restore them, choose another {flag}, or add "
                "--overwrite_output_dir to replace that run."
            )
        logger.warning("%s. --overwrite_output_dir replaces it.", cause)

    def _new_run(self) -> Start:
        base = Path(self.settings.model.base_model or "").resolve()
        if base in (path.resolve() for path in output_folder.own_checkpoints(self.folder).values()):
            raise UserError(
                f"--model_name_or_path {base.name} is a checkpoint of the run that this one would "
                "replace. Choose another --output_dir."
            )
        return Start(self.new_identity, self.asked, replaces_run=True)

    def _differences(self, record: RunRecord, current: dict[str, Any]) -> list[str]:
        stored = record["identity"]
        return changes(stored, with_data_of(stored, current, self.corpus))

    def _changes(self, record: RunRecord) -> list[str]:
        changed = self._differences(record, self.identity)
        was, now = record["global_batch"], self.asked.global_batch
        # Another micro-batch or rank count is made up for. Another accumulation is meant.
        accumulation = record["settings"]["gradient_accumulation_steps"]
        if self._is_other_batch(record) and self.asked.accumulation != accumulation:
            changed.append(f"the global batch was {was}, now {now}")
        elif not changed:
            limit, before = self._limit(record), record["step_limit"] or record["steps"]
            if limit is not None and limit < before:
                changed.append(f"the run was {counted(before, 'step')} long, now {limit}")
        return changed

    def _is_other_batch(self, record: RunRecord) -> bool:
        """Not if only the ranks differ, however --auto_fit now splits each one's share."""
        was, asked = record["settings"], self.asked
        share = was["per_device_train_batch_size"] * was["gradient_accumulation_steps"]
        is_other_share = asked.micro_batch * asked.accumulation != share
        return is_other_share and asked.global_batch != record["global_batch"]

    def _is_longer(self, record: RunRecord) -> bool:
        wants_more = self._has_grown(record) or self._is_more_patient(record)
        return wants_more and (self._limit(record) or math.inf) > record["steps"]

    def _has_grown(self, record: RunRecord) -> bool:
        limit = self._limit(record) or math.inf
        budget = self.settings.run.budget_seconds or math.inf
        return limit > (record["step_limit"] or math.inf) or budget > (
            record["budget_seconds"] or math.inf
        )

    def _is_more_patient(self, record: RunRecord) -> bool:
        if not record["results"].get("stopped_early"):
            return False
        patience = self.settings.save.early_stopping_patience or math.inf
        return patience > record["settings"]["early_stopping_patience"]

    def _limit(self, record: RunRecord) -> int | None:
        return step_limit(self.settings, self.corpus, Split(record["global_batch"], 1, 1))
