"""Write checkpoints that are whole or absent, and remove old ones only afterwards."""

import logging
import math
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from transformers import PreTrainedModel

from hfgpt2.errors import Diverged, RunError, UserError
from hfgpt2.models.adapters import has_adapter, save_adapter
from hfgpt2.models.weights.saving import save_model
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.optimizers import state_bytes
from hfgpt2.settings.run import SaveSettings
from hfgpt2.storage import atomic, manifest, shards
from hfgpt2.storage.record import read_record
from hfgpt2.storage.shards import Named
from hfgpt2.storage.stored import ADAPTER_STEM, read_weights
from hfgpt2.tasks.base import Inputs
from hfgpt2.training.engine.tensors import WholeTensors
from hfgpt2.training.resume import in_place, output_folder
from hfgpt2.training.resume.run_state import RunState
from hfgpt2.training.resume.shapes import ExpectedShapes

logger = logging.getLogger(__name__)

T = TypeVar("T")

OPTIMIZER = "optimizer"
_BEST = "best"
_SLOW_DISK_BYTES_PER_SECOND = 100e6


class WriteFailed(RunError):
    """The disk refused. What was saved before is untouched."""


@dataclass
class Saver:
    folder: Path
    settings: SaveSettings
    inputs: Inputs
    model: PreTrainedModel
    shapes: list[torch.Size]  # of the weights that are saved
    optim: str
    ranks: Ranks
    damaged: frozenset[Path]
    on_checkpoint: Callable[[Path], None]
    last_step: int | None  # of the newest checkpoint that holds the present state
    measured_seconds: float | None = None
    # Where the run keeps one checkpoint beyond its limit: that one's step, once there is one.
    spared_step: Callable[[], int | None] | None = None

    def __post_init__(self) -> None:
        self._expected = ExpectedShapes(self.model, self.inputs.config)

    @cached_property
    def model_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))

    @cached_property
    def checkpoint_bytes(self) -> int:
        vocabulary = self.inputs.config.get_text_config().vocab_size
        state = sum(state_bytes(self.optim, shape, vocabulary in shape) for shape in self.shapes)
        return self.model_bytes + (0 if self.settings.save_only_model else state)

    @property
    def expected_seconds(self) -> float:
        return self.measured_seconds or self.checkpoint_bytes / _SLOW_DISK_BYTES_PER_SECOND

    def save_checkpoint(
        self,
        step: int,
        best_step: int | None,
        unwanted_step: int | None,
        tensors: WholeTensors,
        add: Callable[[Path], None],
    ) -> None:
        """All ranks gather, and one writes on each disk. `add` puts in the small files."""
        began = time.perf_counter()
        path = output_folder.checkpoint_path(self.folder, step)
        weights = tensors.weights()
        optimizer = None if self.settings.save_only_model else tensors.optimizer_state()

        def write() -> None:
            if path.exists() and not output_folder.is_own_checkpoint(path):
                output_folder.move_aside(path)
            with atomic.whole_folder(path) as partial:
                self._write_model(partial, weights)
                if optimizer:
                    state = self._expected.checked_state(optimizer, self.optim)
                    shards.write_shards(partial, OPTIMIZER, _finite(state))
                add(partial)
                manifest.seal(partial)
            self.damaged -= {path}
            self.on_checkpoint(path)

        def prune() -> None:
            if unwanted_step in (present := self._removable()):
                atomic.remove_folder(present[unwanted_step])
            self._remove_old(step, best_step)

        self._in_step(write, path, weights, optimizer or iter(()))
        self._in_step(prune, self.folder)  # only now does every disk have the new one
        self.last_step, self.measured_seconds = step, time.perf_counter() - began
        logger.info("Saved %s.", path)

    def save_final_model(self, tensors: WholeTensors) -> list[str]:
        weights = tensors.weights()

        def write() -> list[str]:
            with in_place.noting_result(self.folder):
                return self._write_model(self.folder, weights)

        return self._in_step(write, self.folder, weights)

    def check_room(self, sure_saves: int, possible_saves: float, freed_bytes: int) -> None:
        """One more than are kept must fit, since the old one outlives the writing of the new."""
        beyond = self.settings.load_best_model_at_end + bool(self.spared_step)
        most = self.settings.keep + 1 + beyond if self.settings.keep else possible_saves
        free = shutil.disk_usage(self.folder).free + freed_bytes

        def needed(saves: float) -> float:
            return min(saves, most) * self.checkpoint_bytes + self.model_bytes

        def message(saves: float) -> str:
            return (
                f"{self.folder} has {free / 1e9:.3g} GB of disk free, and this run needs up to "
                f"{needed(saves) / 1e9:.3g} GB, at {self.checkpoint_bytes / 1e9:.3g} GB a "
                "checkpoint. Free some, lower --save_total_limit, or add --save_only_model."
            )

        if needed(sure_saves) > free:
            raise UserError(message(sure_saves))
        if free < needed(possible_saves) < float("inf"):
            logger.warning("%s", message(possible_saves))

    def _write_model(self, folder: Path, weights: Named) -> list[str]:
        weights = self._expected.checked_weights(weights)
        generation = getattr(self.model, "generation_config", None)
        if (template := self.inputs.corpus.chat_template) and generation:
            template.add_stop_tokens(generation)
        if has_adapter(self.model):
            own = generation if template else None
            return save_adapter(folder, _finite(weights), self.model, self.inputs.tokenizer, own)
        return save_model(
            folder,
            _finite(weights),
            config=self.inputs.config,
            generation_config=generation,
            tokenizer=self.inputs.tokenizer,
        )

    def _in_step(self, write: Callable[[], T], target: Path, *gathers: Iterator[object]) -> T:
        """A writer writes while the others feed its gathers. If it fails midway it must still
        finish them, or the others would wait for ever."""

        def finish_gathers() -> None:
            for gather in gathers:
                deque(gather, maxlen=0)

        def write_or_fail() -> T:
            try:
                return write()
            except OSError as error:
                raise WriteFailed(
                    f"cannot write {target}: {error.strerror}. Earlier checkpoints are intact: "
                    "free some disk, and run the same command to go on from the newest."
                ) from None
            finally:
                finish_gathers()

        if not self.ranks.is_writer:
            finish_gathers()
        return self.ranks.on_writers(write_or_fail)

    def _removable(self) -> dict[int, Path]:
        spared = self.spared_step() if self.spared_step else None
        return {s: p for s, p in output_folder.own_checkpoints(self.folder).items() if s != spared}

    def _remove_old(self, step: int, best_step: int | None) -> None:
        if not self.settings.keep:
            return
        older = {s: p for s, p in self._removable().items() if s < step}
        whole = [s for s, path in older.items() if path not in self.damaged]
        whole.sort(key=lambda s: s != best_step)  # the best takes one of the places
        kept = {best_step, *whole[: self.settings.keep - 1]}
        for old_step in older.keys() - kept:
            atomic.remove_folder(older[old_step])


def stored_optimizer_state(checkpoint: Path) -> shards.ShardReader | None:
    with suppress(FileNotFoundError):
        stored = shards.ShardReader(checkpoint, OPTIMIZER)
        # The first release could save an empty state for an optimizer that had one.
        if stored or not state_bytes(read_record(checkpoint)["settings"]["optim"], [1]):
            return stored
    return None


def _finite(tensors: Named) -> Named:
    # A plain loop: `yield from` would close the source, which other ranks are still feeding.
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            extremes = torch.stack(torch.aminmax(tensor))
            if not extremes.isfinite().all():
                raise Diverged(
                    f"training has diverged: {name} is not finite, so nothing was saved. Earlier "
                    "checkpoints are intact. Lower --learning_rate, or use --precision fp32."
                )
        yield name, tensor


class BestWeights:
    """The weights that evaluated best. Each later checkpoint carries them as hard links, so that
    one checkpoint, on the Hub or moved elsewhere, is all that a run needs."""

    def __init__(self, run: RunState, checkpoint: Path | None) -> None:
        self._run = run
        self.saved_step: int | None = None
        if checkpoint:
            self.found_in(checkpoint)

    def found_in(self, checkpoint: Path) -> None:
        """Call with each checkpoint of the present step, once it is whole."""
        self.saved_step = self._run.best_step
        self._folder = checkpoint if self.saved_step == self._run.step else checkpoint / _BEST

    def carry_into(self, checkpoint: Path) -> None:
        if self._run.best_step not in (None, self._run.step):
            for file in self._folder.iterdir():
                if any(shards.is_shard_file(file.name, stem) for stem in ("model", ADAPTER_STEM)):
                    atomic.link_or_copy(file, checkpoint / _BEST / file.name)

    def read(self) -> shards.ShardReader:
        logger.info("Taking the best weights, those of step %d.", self.saved_step)
        return read_weights(self._folder)
