"""The planner's part in `train`: --auto_fit, a warning before the run, and advice after it."""

import logging
import shlex
from dataclasses import replace

from transformers import PreTrainedConfig

from hfgpt2.data.corpus import RowSizes
from hfgpt2.parallel.launcher import place
from hfgpt2.planning import report
from hfgpt2.planning.cluster import this_cluster
from hfgpt2.planning.flags import changed_flags, changed_values, words_of
from hfgpt2.planning.inputs import planned_setup
from hfgpt2.planning.search import Plan, alternatives, fastest, leanest, plan_of, remedies
from hfgpt2.planning.setup import Setup
from hfgpt2.settings.resolve import Settings, with_changes

logger = logging.getLogger(__name__)

# After running out of memory the estimate is in doubt, so the next try must be clearly smaller.
_CLEARLY_SMALLER = 0.8
_SMALLER = 0.97
_BY_HAND = (
    "Lower --per_device_train_batch_size and raise --gradient_accumulation_steps by the same "
    "factor, or add --checkpointing full."
)


def fitted_settings(
    settings: Settings,
    config: PreTrainedConfig,
    longest_row: int | None = None,
    *,
    rows: RowSizes | None = None,
) -> Settings:
    """What --auto_fit makes of these settings."""
    changes = _fitted_values(settings, config, longest_row, rows)
    return with_changes(settings, changes, "auto_fit") if changes else settings


def fitted_flags(
    settings: Settings,
    config: PreTrainedConfig,
    longest_row: int | None = None,
    *,
    rows: RowSizes | None = None,
) -> list[str]:
    """The same, as words for a command line."""
    return words_of(_fitted_values(settings, config, longest_row, rows))


def _fitted_values(
    settings: Settings, config: PreTrainedConfig, longest_row: int | None, rows: RowSizes | None
) -> dict[str, object]:
    """The flags of the fastest settings that fit, or else of those that come nearest. They depend
    only on the settings, the config and the machine's whole memory."""
    if not (setup := _setup(settings, config, longest_row, rows)):
        if settings.trainer.do_train:
            logger.warning("--auto_fit changes nothing: the config does not give the model's size.")
        return {}
    plans = alternatives(setup)
    if not setup.shape.is_known:
        logger.warning("--auto_fit: %s", report.rough_note(setup))
        if plans[0].fits:
            return {}
    chosen = fastest(plans) or leanest(plans)
    flags = changed_values(settings, setup, chosen.setup)
    logger.info(
        "--auto_fit %s: about %s a device.",
        f"chose {report.describe(chosen.setup)}" if flags else "keeps these settings",
        report.size(chosen.memory.peak_bytes),
    )
    return flags


def warn_if_too_large(
    settings: Settings,
    config: PreTrainedConfig,
    longest_row: int | None = None,
    *,
    rows: RowSizes | None = None,
) -> None:
    setup = _setup(settings, config, longest_row, rows)
    if not setup or (plan := plan_of(setup)).fits:
        return
    if better := fastest(alternatives(setup)):
        advice = f"Add --auto_fit, or {_flags(settings, setup, better)}"
    else:
        advice = _other_ways(setup)
    rough = "" if setup.shape.is_known else f" Note that {report.rough_note(setup)}"
    logger.warning("this run is not expected to fit: %s.%s %s", report.need(plan), rough, advice)


def memory_advice(
    settings: Settings,
    config: PreTrainedConfig,
    longest_row: int | None = None,
    fitted: Settings | None = None,
    *,
    rows: RowSizes | None = None,
) -> str:
    """What to add to the command that gave `settings`, which --auto_fit made into `fitted`."""
    if not settings.trainer.do_train:
        return "Lower --per_device_eval_batch_size or --block_size."
    if not (setup := _setup(settings, config, longest_row, rows)):
        return _BY_HAND
    given = plan_of(_setup(fitted or settings, config, longest_row, rows) or setup)
    smaller = [plan for plan in alternatives(setup) if plan.fullness <= _SMALLER * given.fullness]
    clearly = [plan for plan in smaller if plan.fullness <= _CLEARLY_SMALLER * given.fullness]
    chosen = fastest(clearly) or (leanest(smaller) if smaller else None)
    opening = ""
    if given.fits:
        opening = (
            f"It was expected to fit ({report.need(given)}): is another program using memory? "
        )
    if not (chosen and chosen.fits):
        return opening + _other_ways(setup, was_expected_to_fit=given.fits)
    overruled = "--auto_fit false " if settings.run.auto_fit else ""
    return (
        f"{opening}With the same global batch, this should take about "
        f"{report.size(chosen.memory.peak_bytes)} a device: {overruled}"
        f"{_flags(settings, setup, chosen)}"
    )


def _setup(
    settings: Settings, config: PreTrainedConfig, longest_row: int | None, rows: RowSizes | None
) -> Setup | None:
    """Rows are packed, or padded only to each other, and are often far shorter than a block."""
    if not settings.trainer.do_train:
        return None
    here = place()
    cluster = this_cluster(settings.device_type, here.local_size, here.world_size)
    setup = planned_setup(settings, config, cluster)
    return replace(setup, length=longest_row, rows=rows) if setup and longest_row else setup


def _flags(settings: Settings, given: Setup, plan: Plan) -> str:
    return shlex.join(changed_flags(settings, given, plan.setup))


def _other_ways(setup: Setup, *, was_expected_to_fit: bool = False) -> str:
    ways = "" if was_expected_to_fit else "; ".join(text for text, _ in remedies(setup))
    ways = ways or "--lora_rank 16; a lower --block_size; a smaller model"
    return f"No other stage, checkpointing or micro-batch helps. With --auto_fit, try: {ways}."
