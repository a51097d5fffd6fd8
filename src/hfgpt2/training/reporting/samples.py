"""What the model writes, during training and after it."""

import html
import logging
import math
import textwrap
from collections.abc import Callable, Iterable
from functools import cached_property, partial

from transformers import PreTrainedModel, TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

from hfgpt2.data.answer_tokens import AnswerEncoder
from hfgpt2.data.conversations import Dialogue
from hfgpt2.errors import RunError, UserError
from hfgpt2.inference.chatting import Chat
from hfgpt2.inference.generation import Generation, generate_text
from hfgpt2.models.heads import Head
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.task import refusal
from hfgpt2.tasks.base import Inputs, task_named

logger = logging.getLogger(__name__)

FAILURES = (RunError, RuntimeError, ValueError, MemoryError)  # none of which is worth the run
_TAG = "train/sample"


def check_sampling(settings: Settings) -> None:
    run, task = settings.run, task_named(settings.task.task)
    if not run.sample_steps:
        return
    if task.head != Head.CAUSAL:
        raise refusal(settings.task, "sample_steps", "trains a model that writes no text")
    if run.pipeline_stages > 1:
        raise UserError(
            "--sample_steps: no rank of a pipeline holds the whole model. Leave the flag out, and "
            "run `hfgpt2 generate` on the checkpoints."
        )
    if not run.sample_tokens:
        raise UserError("--sample_steps has nothing to show with --sample_tokens 0. Drop one.")
    if task.learns_rows and not run.prompt:
        raise UserError("--sample_steps: this model learns to answer. Give it a --prompt.")


class Samples:
    """Every sample has the same prompt and random draws, so they differ only as the model does.
    The draws come from a generator of their own."""

    def __init__(self, settings: Settings, inputs: Inputs, ranks: Ranks) -> None:
        self._settings, self._inputs, self._ranks = settings, inputs, ranks
        self._task, self._is_sharded = task_named(settings.task.task), settings.zero_stage == 3
        self._trackers: dict[str, Callable[[str, int], None]] = {}
        self._shown_step: int | None = None
        self._noted: set[str] = set()

    @property
    def are_written_here(self) -> bool:
        is_wanted = bool(self._settings.run.sample_tokens) and self._task.head == Head.CAUSAL
        return is_wanted and (self._ranks.is_first or self._is_sharded)

    def send_to(self, callbacks: Iterable[TrainerCallback]) -> None:
        for callback in callbacks:
            if isinstance(callback, TensorBoardCallback):
                self._trackers["TensorBoard"] = partial(_to_tensorboard, callback)
            elif isinstance(callback, WandbCallback):
                self._trackers["W&B"] = _to_wandb

    def is_due(self, step: int, planned_steps: int) -> bool:
        if not (every := self._settings.run.sample_steps) or step == self._shown_step:
            return False
        return step % (every if every >= 1 else math.ceil(every * planned_steps)) == 0

    def show(self, model: PreTrainedModel, step: int) -> None:
        self._shown_step = step
        if not self.are_written_here:
            return
        try:
            # Our decoders would take the run's memory, for a copy of the weights or a CUDA graph.
            text, _ = self.write(model, fused_kernels=False)
        except FAILURES as error:
            self._note_once("writing a sample", error)
            return
        if not self._ranks.is_first:
            return
        logger.info("step %d: sample %r", step, text)
        for name, send in self._trackers.items():
            try:
                send(text, step)
            except Exception as error:
                self._note_once(f"sending a sample to {name}", error)

    def write(self, model: PreTrainedModel, *, fused_kernels: bool) -> tuple[str, Generation]:
        """The text includes the prompt."""
        run, chat = self._settings.run, self._chat
        generation = generate_text(
            model,
            self._inputs.tokenizer,
            Dialogue(run.prompt).as_chat() if chat else run.prompt,
            max_new_tokens=run.sample_tokens,
            seed=self._settings.trainer.seed,
            stop_at_end=run.sample_stops_at_end,
            synced=self._is_sharded,
            fused_kernels=fused_kernels,
            chat=chat,
        )
        return run.prompt + ("\n\n" if chat else "") + generation.text, generation

    @cached_property
    def _chat(self) -> Chat | None:
        template = self._inputs.corpus.chat_template
        if not (template and self._settings.run.prompt):
            return None
        return Chat(AnswerEncoder(self._inputs.tokenizer, template))

    def _note_once(self, work: str, error: Exception) -> None:
        if work not in self._noted:
            logger.warning("%s failed (%s). Training goes on.", work, error)
        self._noted.add(work)


def _to_tensorboard(callback: TensorBoardCallback, text: str, step: int) -> None:
    # It renders Markdown, where an indented block is shown as it is.
    callback.tb_writer.add_text(_TAG, textwrap.indent(text, "    "), step)
    callback.tb_writer.flush()


def _to_wandb(text: str, step: int) -> None:
    import wandb

    page = wandb.Html(f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>')
    wandb.log({_TAG: page, "train/global_step": step})
