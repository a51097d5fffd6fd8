"""The weights that evaluated best. Each later checkpoint carries them as hard links, so that one
checkpoint, on the Hub or moved elsewhere, is all that a run needs."""

import logging
from pathlib import Path

from hfgpt2.storage import atomic, shards
from hfgpt2.storage.stored import ADAPTER_STEM, read_weights
from hfgpt2.training.resume.run_state import RunState

logger = logging.getLogger(__name__)

_FOLDER = "best"


class BestWeights:
    def __init__(self, run: RunState, checkpoint: Path | None) -> None:
        self._run = run
        self.saved_step: int | None = None
        if checkpoint:
            self.found_in(checkpoint)

    def found_in(self, checkpoint: Path) -> None:
        """Call with each checkpoint of the present step, once it is whole."""
        self.saved_step = self._run.best_step
        self._folder = checkpoint if self.saved_step == self._run.step else checkpoint / _FOLDER

    def carry_into(self, checkpoint: Path) -> None:
        if self._run.best_step not in (None, self._run.step):
            for file in self._folder.iterdir():
                if any(shards.is_shard_file(file.name, stem) for stem in ("model", ADAPTER_STEM)):
                    atomic.link_or_copy(file, checkpoint / _FOLDER / file.name)

    def read(self) -> shards.ShardReader:
        logger.info("Taking the best weights, those of step %d.", self.saved_step)
        return read_weights(self._folder)
