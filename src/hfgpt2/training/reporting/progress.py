"""What the user sees while a run trains."""

import io
import logging
import sys

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import is_in_notebook

from hfgpt2.training.reporting.results import source_losses
from hfgpt2.training.resume.run_state import RunState

logger = logging.getLogger(__name__)

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"
_BAR_IN_A_LINE = "{percentage:.0f}% |{bar:10}| {remaining} left"
_FORMATS = {
    "loss": "loss {:.4f}",
    "grad_norm": "gradient norm {:.3g}",
    "learning_rate": "learning rate {:.3g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "eval_loss": "validation loss {:.4f}",
    "eval_perplexity": "perplexity {:,.2f}",
    "eval_accuracy": "accuracy {:.2%}",
    "eval_f1": "F1 {:.2%}",
    "eval_chosen_reward": "chosen reward {:+.3f}",
    "eval_rejected_reward": "rejected reward {:+.3f}",
}


class _TextBar:
    """Live on a terminal. A log file would keep each redraw, so there it ends each line."""

    def __init__(self, step: int, total: int) -> None:
        self._is_live = sys.stderr.isatty()
        self._bar = tqdm(
            total=total,
            initial=step,
            bar_format=_BAR if self._is_live else _BAR_IN_A_LINE,
            dynamic_ncols=self._is_live,
            file=sys.stderr if self._is_live else io.StringIO(),
        )

    def show(self, step: int, total: int, status: str) -> None:
        self._bar.total = total
        self._bar.set_postfix_str(status, refresh=False)
        if self._is_live:
            self._bar.update(step - self._bar.n)
        else:
            self._bar.n = step

    def end_of_line(self) -> list[str]:
        return [] if self._is_live else [str(self._bar)]

    def close(self) -> None:
        self._bar.close()


class _NotebookBar:
    """Plain HTML, which needs no widgets and stays in the saved notebook."""

    def __init__(self, step: int, total: int) -> None:
        from transformers.utils.notebook import NotebookProgressBar  # it imports IPython

        self._bar = NotebookProgressBar(total)
        self._bar.update(step)

    def show(self, step: int, total: int, status: str) -> None:
        self._bar.total = total
        self._bar.update(step, comment=status)

    def end_of_line(self) -> list[str]:
        return []

    def close(self) -> None:
        self._bar.update(self._bar.value, force_update=True)


class Progress(TrainerCallback):
    """It shows the steps that are booked, which on a GPU are one behind Trainer's count."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._bar: _TextBar | _NotebookBar | None = None
        self._status = ""

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, **__: object
    ) -> None:
        if self._bar is None and state.is_world_process_zero and not args.disable_tqdm:
            kind = _NotebookBar if is_in_notebook() else _TextBar
            self._bar = kind(self._run.step, self._run.planned_steps)

    def on_step_end(self, *_: object, **__: object) -> None:
        if (recent := self._run.since_log).steps:
            self._note(recent.mean_loss, recent.tokens_per_second)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: object,
    ) -> None:
        shown = [form.format(logs[key]) for key, form in _FORMATS.items() if key in logs]
        shown += [f"loss on {name} {logs[key]:.4f}" for name, key in source_losses(logs).items()]
        if self._bar and "loss" in logs:
            self._note(logs["loss"], logs["tokens_per_second"])
            shown += self._bar.end_of_line()
        if shown:
            logger.info("step %d: %s", state.global_step, ", ".join(shown))

    def close(self) -> None:
        if self._bar:
            self._bar.show(self._run.step, self._run.planned_steps, self._status)
            self._bar.close()

    def _note(self, loss: float, tokens_per_second: float) -> None:
        self._status = f"loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s"
        if skipped := self._run.skipped_steps:
            self._status += f", {skipped} skipped"
        if self._bar:
            self._bar.show(self._run.step, self._run.planned_steps, self._status)
