"""`hfgpt2 tune`: find a run's learning rate by short trials."""

import dataclasses
import json
import logging
from collections.abc import Sequence

from hfgpt2.commands.train import choose_allocator, listening
from hfgpt2.parallel.launcher import place
from hfgpt2.planning import flags
from hfgpt2.planning.cluster import this_cluster
from hfgpt2.reports.charts import plot_rates
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.tune import TuneSettings
from hfgpt2.settings.resolve import Settings, resolve
from hfgpt2.settings.sources.flags import build_section, flags_of
from hfgpt2.settings.train_flags import name_lone_file
from hfgpt2.tasks.choosing import with_chosen_task
from hfgpt2.training.tuning.rounds import TIMING, Trial, best_rate
from hfgpt2.training.tuning.trials import VERSION, searched
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

CHART = "tune.png"


def main(argv: list[str]) -> None:
    argv = name_lone_file(argv)
    given, own = usages.tune().read(argv), flags_of(TuneSettings)
    options = build_section(TuneSettings, given)
    settings = with_chosen_task(resolve({k: v for k, v in given.items() if k not in own}))
    choose_allocator(settings)
    with searched(settings, options, listening) as trials:
        rate = best_rate(trials)
        if place().rank == 0:
            _report(trials, rate, _command(argv, settings, rate), settings, options)


def _command(argv: list[str], settings: Settings, rate: float) -> str:
    added: dict[str, object] = {"learning_rate": rate}
    if "auto_fit" in settings.given:  # a plan's command has no need of it
        added["auto_fit"] = str(settings.run.auto_fit).lower()
    cluster = this_cluster(settings.device_type, place().local_size, place().world_size)
    return flags.command(argv, flags.words_of(added), flags_of(TuneSettings), cluster)


def _report(
    trials: Sequence[Trial], rate: float, command: str, settings: Settings, options: TuneSettings
) -> None:
    rates, chart = options.rates(settings), options.folder(settings) / CHART
    scored = [trial for trial in trials if trial.round != TIMING]
    rounds: dict[str, dict[float, float | None]] = {}
    for trial in scored:
        rounds.setdefault(counted(trial.steps, "step"), {})[trial.learning_rate] = trial.eval_loss
    plot_rates(rounds, rate, chart)
    if settings.run.json:
        listed = [dataclasses.asdict(trial) for trial in scored]
        report = {"version": VERSION, "learning_rate": rate, "command": command, "trials": listed}
        print(json.dumps(report, indent=2))
    else:
        print(f"Validation loss:\n\n{_table(rounds, rates)}\n")
        print(f"The best rate is {rate:g}. Train with:\n\n  {command}")
    logger.info("The trials took %.0f s. The chart is %s.", sum(t.seconds for t in trials), chart)
    if rate in (rates[0], rates[-1]):
        logger.warning(
            "%g is the %s rate that was tried, so the best may lie beyond it. Tune again around "
            "it, with --learning_rate %g and another --tune_dir.",
            *(rate, "lowest" if rate == rates[0] else "highest", rate),
        )


def _table(rounds: dict[str, dict[float, float | None]], rates: Sequence[float]) -> str:
    def cell(losses: dict[float, float | None], rate: float) -> str:
        if rate not in losses:
            return ""
        return "diverged" if losses[rate] is None else f"{losses[rate]:.4f}"

    rows = [["Rate", *rounds]]
    rows += [[f"{rate:g}", *(cell(losses, rate) for losses in rounds.values())] for rate in rates]
    return "\n".join("".join(text.rjust(15) for text in row).rstrip() for row in rows)
