"""Trainer, with a public hook where it has only a private one."""

from typing import Any

from transformers import Trainer


class TrainerWithSaveHook(Trainer):
    def save_checkpoint(self) -> None:
        raise NotImplementedError

    def _save_checkpoint(self, *_args: Any, **_kwargs: Any) -> None:
        self.save_checkpoint()
