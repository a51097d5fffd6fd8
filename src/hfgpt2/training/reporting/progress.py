"""What the user sees while a run trains."""

import io
import logging
import sys
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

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
}


class Progress(TrainerCallback):
    """A live bar on a terminal. A log file would keep each redraw, so there it ends each line."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._is_live = sys.stderr.isatty()
        self._bar: tqdm | None = None

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        if self._bar is None and state.is_world_process_zero and not args.disable_tqdm:
            self._bar = tqdm(
                total=self._run.planned_steps,
                initial=self._run.step,
                bar_format=_BAR if self._is_live else _BAR_IN_A_LINE,
                dynamic_ncols=self._is_live,
                file=sys.stderr if self._is_live else io.StringIO(),
            )

    def advance(self) -> None:
        """Call when a step has been booked."""
        if self._bar is None:
            return
        recent, skipped = self._run.since_log, self._run.skipped_steps
        status = f"loss {recent.mean_loss:.3f}, {recent.tokens_per_second:,.0f} tokens/s"
        self._bar.total = self._run.planned_steps
        self._bar.set_postfix_str(status + (f", {skipped} skipped" if skipped else ""), False)
        if self._is_live:
            self._bar.update()
        else:
            self._bar.n += 1

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: Any,
    ) -> None:
        shown = [form.format(logs[key]) for key, form in _FORMATS.items() if key in logs]
        if self._bar is not None and not self._is_live and "loss" in logs:
            shown.append(str(self._bar))
        if shown:
            logger.info("step %d: %s", state.global_step, ", ".join(shown))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
