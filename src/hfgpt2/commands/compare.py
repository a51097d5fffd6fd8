"""`hfgpt2 compare`: train three times, on baseline, stock and optimized settings."""

import json
import logging
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from hfgpt2.errors import RunError, UserError
from hfgpt2.parallel.children import Outcome, run_on_every_rank
from hfgpt2.parallel.ranks import Ranks, joined
from hfgpt2.reports import comparison
from hfgpt2.settings import hardware
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.setups import setup_flags
from hfgpt2.settings.resolve import Settings, resolve
from hfgpt2.training.resume import output_folder

logger = logging.getLogger(__name__)

_TRAIN = [sys.executable, "-m", "hfgpt2", "train"]
_FAILURES = {
    Outcome.OUT_OF_MEMORY: "it ran out of memory",
    Outcome.KILLED: "it was killed, most likely for want of memory",
    Outcome.BAD_INPUT: "it cannot run with these settings",
    Outcome.FAILED: "it failed",
}


def main(argv: list[str]) -> None:
    settings = resolve(usages.compare().read(argv))
    if not settings.run.deepspeed:
        logger.info("No --deepspeed was given, so the stock and optimized runs use no ZeRO.")
    folder = settings.output_dir
    if not settings.run.output_dir:
        folder = folder.with_name(f"{folder.name}-compare")
    setups = setup_flags(settings, folder)

    # These processes only wait for their children, so they keep off the GPUs.
    timeout = settings.trainer.ddp_timeout
    group = joined("cpu", use_deepspeed=False, backend="gloo", timeout_seconds=timeout)
    with group as ranks, ExitStack() as held:
        ranks.on_first(lambda: _claim(folder, settings.run.overwrite_output_dir, held))
        outcomes = _train_each(setups, settings, ranks)
        ranks.on_first(lambda: _report(outcomes, settings, folder, ranks))


def _claim(folder: Path, overwrite: bool, held: ExitStack) -> None:
    if not overwrite and folder.is_dir() and any(folder.glob("[!.]*")):
        raise UserError(
            f"--output_dir {folder}: it is not empty. Choose another folder, or add "
            "--overwrite_output_dir, which replaces only what compare writes."
        )
    held.enter_context(output_folder.claimed(folder, overwrite=True))


def _train_each(
    setups: dict[str, list[str]], settings: Settings, ranks: Ranks
) -> dict[str, Outcome]:
    token = {"HF_TOKEN": settings.model.token} if settings.model.token else {}
    outcomes = {}
    for number, (name, flags) in enumerate(setups.items(), 1):
        logger.info("\nRun %d of %d: %s", number, len(setups), comparison.LABELS[name])
        outcomes[name] = run_on_every_rank([*_TRAIN, *flags], ranks, token)
        if number == 1 and outcomes[name] == Outcome.BAD_INPUT:
            sys.exit(UserError.exit_code)  # it has said why, and the others would say the same
    return outcomes


def _report(outcomes: dict[str, Outcome], settings: Settings, folder: Path, ranks: Ranks) -> None:
    figures = {
        name: {"failure": _FAILURES[outcome]} if outcome else comparison.read_run(folder / name)
        for name, outcome in outcomes.items()
    }
    conditions = {
        "hardware": hardware.describe(torch.device(settings.device_type)),
        "ranks": ranks.world_size,
        "precision": settings.precision,
    }
    report = comparison.write_report(folder, figures, conditions)
    print(json.dumps(report, indent=2) if settings.run.json else comparison.markdown(report))
    logger.info("The table, the metrics and four charts are in %s.", folder)

    for name, outcome in outcomes.items():
        # That stock settings do not fit is a finding. Any other failure is an error.
        too_large = outcome in (Outcome.OUT_OF_MEMORY, Outcome.KILLED) and name != "optimized"
        if outcome != Outcome.DONE and not too_large:
            raise RunError(f"the {name} run: {_FAILURES[outcome]}. Its messages are above.")
