"""Short ways from files to tokens and blocks."""

import os
import signal
from itertools import islice

import numpy as np

from hfgpt2.data.corpus import load_corpus
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.data.store import tokenizing
from hfgpt2.settings.data import DataSettings
from tests.support import tiny

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
WORDS = tiny.prose(40_000).split()


def documents(count, words=12):
    """Each is different, and carries its number."""
    return [f"{n} " + " ".join(WORDS[n : n + 1 + n * 7 % words]) for n in range(count)]


def load(
    folder, tokenizer, *files, evaluate=False, train=True, max_positions=64, cache=".cache", **flags
):
    settings = DataSettings(train_file=tuple(map(str, files)), **flags)
    return load_corpus(
        settings,
        tokenizer,
        max_positions=max_positions,
        vocab_size=len(tokenizer),
        seed=0,
        need_train=train,
        need_validation=evaluate,
        cache_dir=str(folder / cache),
        token=None,
    )


def flat(blocks):
    return np.concatenate([run for block in blocks for run in block]).tolist()


def tokens_of(folder, tokenizer, *files, **flags):
    return flat(load(folder, tokenizer, *files, **flags).train.blocks)


def encode(tokenizer, text):
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def encode_rows(tokenizer, rows):
    return [id_ for row in rows for id_ in [*encode(tokenizer, row), tokenizer.eos_token_id]]


def rows_of(batch):
    """Without padding or fillers. For concatenated blocks only."""
    rows = (tuple(row[row != -100].tolist()) for row in batch["labels"])
    return [row for row in rows if row]


def global_batches(data, count, *, micro=2, accumulation=2, world=1, start=0, at=None, **options):
    """Each step's sorted blocks over all ranks, with its position."""
    plans = [
        BatchPlan(
            **{"seed": 0} | options,
            micro_batch=micro,
            accumulation=accumulation,
            rank=rank,
            world_size=world,
        )
        for rank in range(world)
    ]
    found = []
    for steps in islice(zip(*(data.steps(plan, start, at) for plan in plans), strict=True), count):
        assert all(len(step.batches) == accumulation for step in steps)
        assert all(step.position == steps[0].position for step in steps)
        rows = [row for step in steps for batch in step.batches for row in rows_of(batch)]
        found.append((sorted(rows), steps[0].position))
    return found


def die_in_chunk(fatal):
    """For a launched process: small chunks, each saved, and a SIGKILL at the start of one."""
    tokenizing.CHUNK_CHARACTERS, tokenizing.SAVE_EVERY_SECONDS = 1000, 0
    real, started = tokenizing._map_chunk, []

    def map_chunk(*arguments):
        started.append(1)
        if len(started) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    tokenizing._map_chunk = map_chunk
