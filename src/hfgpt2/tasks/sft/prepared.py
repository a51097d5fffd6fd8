"""`hfgpt2 prepare --task sft`: train.bin and val.bin, each with its loss mask and row borders."""

import logging

from hfgpt2.data.corpus import DEFAULT_BLOCK_SIZE
from hfgpt2.data.splits import names_of
from hfgpt2.data.store.cache import digest
from hfgpt2.data.store.prepared import Preparation, Sidecars
from hfgpt2.data.store.row_tokens import write_rows
from hfgpt2.data.store.token_files import ROWS_SIDECAR_VERSION
from hfgpt2.settings.task import TaskSettings
from hfgpt2.tasks.sft.rows import RowLoader, hold_out, warn_of_shared_prompts

logger = logging.getLogger(__name__)


def prepare_rows(task: TaskSettings, job: Preparation) -> Sidecars:
    data = job.data
    block_size = data.block_size or min(DEFAULT_BLOCK_SIZE, job.tokenizer.model_max_length)
    loader = RowLoader(task, data, job.tokenizer, block_size)
    encoder, (train_files, validation_files) = loader.encoder, job.sources
    inputs = [loader.fingerprint(files, job.cache) for files in job.sources]
    key = digest(inputs, data.validation_split_percentage)
    with job.claimed(key) as work:
        if work is None:
            return job.written()
        parts = {"train.bin": (train := loader.load(train_files, work, encoder.size))}
        if validation_files:
            parts["val.bin"] = loader.load(validation_files, work, encoder.size)
            warn_of_shared_prompts(train, parts["val.bin"])
        elif data.validation_split_percentage != 0:
            parts["train.bin"], parts["val.bin"] = hold_out(train, data, names_of(train_files))
        loader.show_example(parts["train.bin"][0])
        sidecars = {}
        for name, rows in parts.items():
            counts = loader.report(name, rows)
            write_rows(work.folder / name, map(rows.__getitem__, range(len(rows))), encoder.dtype)
            sidecars[name] = job.sidecar(name, counts["tokens"], len(rows), encoder, key) | {
                "version": ROWS_SIDECAR_VERSION,
                "rows": {**loader.sidecar, "targets": counts["targets"], "block_size": block_size},
            }
        job.publish(sidecars, work)
        return job.written()
