"""`hfgpt2 plan`: will it fit, how long will it take, and which settings should I use?"""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import torch

from hfgpt2.errors import UserError
from hfgpt2.parallel.launcher import place
from hfgpt2.planning import flags, search
from hfgpt2.planning.cluster import Cluster, named_cluster, this_cluster
from hfgpt2.planning.inputs import planned_config, planned_setup, planned_steps
from hfgpt2.planning.report import Report, rough_note
from hfgpt2.planning.setup import Setup
from hfgpt2.settings import hardware
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.plan import PlanSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.settings.resolve import Settings, resolve
from hfgpt2.settings.sources.flags import build_section, flags_of
from hfgpt2.settings.sources.recipe import read_recipe
from hfgpt2.settings.sources.spellings import ALIASES
from hfgpt2.settings.train_flags import name_lone_file, train_flags
from hfgpt2.storage import atomic
from hfgpt2.tasks.base import task_named
from hfgpt2.tasks.choosing import with_chosen_task

logger = logging.getLogger(__name__)

# With no data named, train would run its small sample, which nobody needs a plan for.
_SOME_DATA = {"train_file": "DATA"}


def main(argv: list[str]) -> None:
    if place().rank == 0:
        report, as_json = make_report(argv)
        print(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())


def make_report(argv: list[str]) -> tuple[Report, bool]:
    argv = name_lone_file(argv)
    given, own = usages.plan().read(argv), flags_of(PlanSettings)
    argv = flags.with_flags(argv, [])
    early = _with_recipe(given)
    if not early.keys() & {"train_file", "validation_file", "dataset_name"}:
        argv, given = [*argv, *flags.words_of(_SOME_DATA)], given | _SOME_DATA
    options = build_section(PlanSettings, given)
    cluster = _cluster(options, use_cpu=bool(early.get("use_cpu")))
    for_train = {name: value for name, value in given.items() if name not in own}
    settings = resolve(for_train, machine=cluster.machine)
    if _has_local_data(settings):  # nothing is downloaded for a plan
        settings = with_chosen_task(settings)
    setup = _setup(settings, cluster)

    plans = search.alternatives(setup)
    candidates = [plan for plan in plans if plan.setup.sharding or not options.write_json]
    if not candidates:
        raise UserError(
            f"--write_json: --optim {setup.optim} runs without ZeRO, so there is no JSON to write. "
            "Leave the flag out."
        )
    best, added, command = search.fastest(candidates), [], None
    if best:
        added = flags.changed_flags(settings, setup, best.setup, options.write_json)
        command = flags.command(argv, added, own, cluster)
    if options.write_json:
        _write(user_path(options.write_json), settings, best)
    others = search.tips(best) if best else search.remedies(setup)
    steps, budget = planned_steps(settings, setup), settings.run.budget_seconds
    return Report(plans[0], best, added, command, others, steps, budget), settings.run.json


def _has_local_data(settings: Settings) -> bool:
    data = settings.data
    files = [*data.train_file, *data.validation_file, *filter(None, [data.dataset_name])]
    return bool(files) and all(user_path(name).exists() for name in files)


def _with_recipe(given: dict[str, Any]) -> dict[str, object]:
    """The hardware must be known before the other settings can be resolved for it."""
    recipe = read_recipe(given["recipe"], train_flags()) if "recipe" in given else {}
    return {ALIASES.get(name, name): value for name, value in (recipe | given).items()}


def _cluster(options: PlanSettings, *, use_cpu: bool) -> Cluster:
    if options.hardware is None:
        device_type, here = hardware.device_type(use_cpu), place()
        hardware.check_cards(device_type, here.local_size)
        per_node, devices = here.local_size, here.world_size
        if device_type == "cuda" and devices == 1:
            per_node = devices = torch.cuda.device_count()
        cluster = this_cluster(device_type, per_node, devices)
    else:
        cluster = named_cluster(options.hardware)
        if use_cpu and not cluster.card.is_cpu:
            raise UserError(f"--use_cpu and --hardware {options.hardware} disagree. Give one.")
    host_bytes = options.host_bytes or cluster.host_bytes
    return dataclasses.replace(cluster, host_bytes=host_bytes, network_gbps=options.network_gbps)


def _setup(settings: Settings, cluster: Cluster) -> Setup:
    if not settings.trainer.do_train:
        raise UserError(
            "--do_eval alone trains nothing, and plans are for training. Add --do_train."
        )
    config = planned_config(settings)
    if not (setup := planned_setup(settings, config, cluster)):
        raise UserError(
            f"the config of this {config.model_type} model gives no width, depth and vocabulary "
            "above 0 to plan by. Check --config_name and --config_overrides."
        )
    if setup.attention == "flash_attn" and not (
        cluster.card.has_flash_attention and setup.compute_bytes == 2
    ):
        raise UserError(
            "--attention flash_attn needs an Ampere card or a newer one, and bf16 or fp16. Use "
            "--attention flash, which takes the best kernel that the card has."
        )
    if task_named(setup.task).learns_rows and not settings.data.block_size:
        logger.warning(
            "planning for rows of %d tokens. If yours are shorter, give the longest as "
            "--block_size, or train with --auto_fit, which measures them.",
            setup.length,
        )
    if not setup.shape.is_known:
        logger.warning("%s", rough_note(setup))
    return setup


def _write(path: Path, settings: Settings, best: search.Plan | None) -> None:
    if path.exists():
        raise UserError(f"--write_json {path}: it exists already. Name a new file.")
    if best is None:
        logger.warning("nothing fits, so %s is not written.", path)
        return
    try:
        atomic.write_json(path, flags.zero_json(settings, best.setup))
    except OSError as error:
        raise UserError(f"--write_json {path}: {error.strerror}. Name another file.") from None
    logger.info("Wrote %s.", path)
