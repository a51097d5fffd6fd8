"""Upload folders in the background while their owner goes on, and may delete them."""

import logging
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from hfgpt2.storage import atomic

log = logging.getLogger(__name__)


class Uploader:
    """Runs `upload` on one folder at a time. Of those that wait their turn, the newest wins."""

    def __init__(self, upload: Callable[[Path], None], scratch: Path) -> None:
        self._upload = upload
        self._scratch = scratch
        self._changed = threading.Condition()
        self._waiting: Path | None = None
        self._busy = False
        self._count = 0

    def submit(self, folder: Path, files: list[str]) -> None:
        with self._changed:
            if self._waiting:
                log.info(
                    "The Hub is behind: %s is skipped for %s.", self._waiting.name, folder.name
                )
                shutil.rmtree(self._waiting.parent, ignore_errors=True)
                self._waiting = None
            if not self._busy:
                shutil.rmtree(self._scratch, ignore_errors=True)  # What a killed run left.
            self._count += 1
            snapshot = self._scratch / str(self._count) / folder.name
            try:
                for name in files:
                    atomic.link_or_copy(folder / name, snapshot / name)
            except OSError:
                shutil.rmtree(snapshot.parent, ignore_errors=True)
                raise
            self._waiting = snapshot
            if not self._busy:
                self._busy = True
                # A daemon, so that a run that is told to stop does not wait for the network.
                threading.Thread(target=self._work, name="hub-upload", daemon=True).start()

    def wait(self) -> None:
        with self._changed:
            if self._busy:
                log.info("Waiting for the upload to the Hub to end.")
            self._changed.wait_for(lambda: not self._busy)

    def _work(self) -> None:
        while snapshot := self._next():
            try:
                with disable_progress_bars():
                    self._upload(snapshot)
            except Exception as error:  # Nothing that happens here may stop the training.
                log.warning("%s was not uploaded (%s). Training goes on.", snapshot.name, error)
            finally:
                shutil.rmtree(snapshot.parent, ignore_errors=True)

    def _next(self) -> Path | None:
        with self._changed:
            snapshot, self._waiting = self._waiting, None
            if snapshot is None:
                shutil.rmtree(self._scratch, ignore_errors=True)
                self._busy = False
                self._changed.notify_all()
            return snapshot
