"""Make nodes with disks of their own agree on the run, and on where it goes on from."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hfgpt2.data.corpus import Corpus
from hfgpt2.errors import UserError
from hfgpt2.parallel.nodes import send_folder
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.resolve import Settings
from hfgpt2.storage import manifest
from hfgpt2.storage.record import RunRecord
from hfgpt2.training.inputs import asked_split, step_limit
from hfgpt2.training.resume import output_folder
from hfgpt2.training.resume.identity import changes, identity, validation_mark
from hfgpt2.training.resume.start import Start, choose_start

logger = logging.getLogger(__name__)

# They make no other run, but ranks that differ in one would wait for each other for ever.
_IN_STEP = """
    per_device_train_batch_size gradient_accumulation_steps per_device_eval_batch_size precision
    checkpointing pipeline_stages time_budget sample_tokens do_eval eval_strategy eval_steps
    logging_strategy logging_steps save_strategy save_steps save_minutes save_only_model
    load_best_model_at_end""".split()  # noqa: SIM905


def agreed_start(
    settings: Settings,
    corpus: Corpus,
    ranks: Ranks,
    fetch_checkpoint: Callable[[], Path | None],
    remote_record: Callable[[], RunRecord] = RunRecord,
) -> Start:
    """Each writer judges its own folder. The run goes on from the newest checkpoint of any."""
    if ranks.world_size > 1:  # On one node too: srun and mpirun can give each task its own flags.
        _require_one_run(settings, corpus, ranks)
    is_named = settings.save.named_checkpoint is not None

    def choose() -> Start | None:
        if not ranks.is_writer:
            return None
        own = settings
        if is_named and not ranks.is_first:  # it need only be on the first node
            save = dataclasses.replace(settings.save, resume_from_checkpoint=None)
            own = dataclasses.replace(settings, save=save)
        return choose_start(own, corpus, ranks.replicas, fetch_checkpoint, remote_record)

    starts = {rank: start for rank, start in enumerate(ranks.on_each(choose)) if start}
    leader = 0 if is_named or starts[0].finished else max(starts, key=lambda n: _worth(starts[n]))
    start, own = starts[leader], starts[ranks.writer]
    if start.finished and leader:
        logger.warning("the finished model is on the node of rank %d.", leader)
    if start.finished:
        return dataclasses.replace(start, is_elsewhere=not own.finished)
    if len(starts) == 1:
        ranks.on_each(lambda: _require_visible(start.checkpoint))
        return start
    if start.checkpoint is None:
        return own
    checkpoint = _on_every_disk(start, own, leader, settings.output_dir, ranks)
    is_replaced = start.replaces_run and ranks.writer == leader
    return dataclasses.replace(
        start, checkpoint=checkpoint, damaged=own.damaged - {checkpoint}, replaces_run=is_replaced
    )


def _require_visible(checkpoint: Path | None) -> None:
    if checkpoint and not checkpoint.is_dir():
        raise UserError(
            f"{checkpoint}: this node does not see it. Copy it to a disk that all nodes share, as "
            "they do --output_dir."
        )


def _worth(start: Start) -> tuple[int, bool]:
    """At one step a checkpoint beats a finished run: going on gives every node the model."""
    return start.record["steps"] if start.finished else start.state.step, not start.finished


def _on_every_disk(start: Start, own: Start, leader: int, folder: Path, ranks: Ranks) -> Path:
    held = ranks.on_each(lambda: _tensor_files(own.checkpoint) if ranks.is_writer else None)
    if all(files in (None, held[leader]) for files in held):
        assert own.checkpoint is not None
        return own.checkpoint
    target = output_folder.checkpoint_path(folder, start.state.step)
    is_missing = held[ranks.writer] != held[leader]
    receives = is_missing and ranks.is_writer
    logger.info("Copying %s from rank %d to the nodes that lack it.", target.name, leader)
    if receives and own.replaces_run:
        output_folder.clear_earlier_run(folder)
    if receives and target.exists() and not output_folder.is_own_checkpoint(target):
        output_folder.move_aside(target)
    send_folder(ranks, leader, start.checkpoint, target if receives else None)
    return target if is_missing else own.checkpoint or target


def _tensor_files(checkpoint: Path | None) -> dict[str, Any]:
    """The others hold times, which differ from node to node."""
    files = manifest.listed_files(checkpoint) if checkpoint else {}
    return {name: file for name, file in files.items() if name.endswith(".safetensors")}


def _require_one_run(settings: Settings, corpus: Corpus, ranks: Ranks) -> None:
    split, values = asked_split(settings, ranks.replicas), settings.by_flag()
    own = identity(settings, corpus) | {f"--{name}": values[name] for name in _IN_STEP}
    own |= {
        "the validation data": validation_mark(corpus),
        "the number of steps": step_limit(settings, corpus, split),
        "the ZeRO stage": settings.zero_stage,
    }
    first, *others = ranks.on_each(lambda: own)
    for rank, other in enumerate(others, 1):
        if changed := changes(first, other):
            raise UserError(
                f"rank {rank} has another run than rank 0: {'; '.join(changed)}. Give every node "
                "the same command and copies of the same files; --auto_fit needs equal nodes too. "
                "For tasks of srun or mpirun that are meant as separate runs, set WORLD_SIZE=1."
            )
