"""The tokenizer, the model's config and the data: all that is read before the ranks meet."""

import logging
import math

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.data.store.tokenizer_training import train_tokenizer
from hfgpt2.errors import UserError
from hfgpt2.models.configs import load_config
from hfgpt2.models.tokenizers import load_tokenizer, warn_of_foreign_tokenizer
from hfgpt2.settings.resolve import Settings, with_changes
from hfgpt2.storage.record import earlier_record
from hfgpt2.tasks.base import Inputs, task_named
from hfgpt2.tasks.distillation import check_teacher
from hfgpt2.tasks.mixing import load_task_data
from hfgpt2.training.batching import Split
from hfgpt2.training.resume.identity import began_without_start_token, identity

logger = logging.getLogger(__name__)

Described = tuple[PreTrainedTokenizerBase, PreTrainedConfig]


def describe_model(settings: Settings) -> Described:
    model, data = settings.model, settings.data
    if data.train_tokenizer:
        if not model.from_scratch or model.tokenizer_name:
            raise UserError(
                "--train_tokenizer makes the vocabulary of a new model. Give --model_type gpt2, "
                "and neither --model_name_or_path nor --tokenizer_name."
            )
        tokenizer = train_tokenizer(data, cache_dir=model.cache_dir, token=model.token)
        tokenizer.add_tokens(list(model.add_tokens))
    else:
        tokenizer = load_tokenizer(model)
        warn_of_foreign_tokenizer(model, tokenizer)
    task = task_named(settings.task.task)
    task.fit_tokenizer(settings.task, tokenizer)
    config = load_config(model, tokenizer, task.head)
    if settings.teacher:
        check_teacher(settings, tokenizer, config)
    return tokenizer, config


def load_inputs(settings: Settings, described: Described | None = None) -> Inputs:
    tokenizer, config = described or describe_model(settings)
    task = task_named(settings.task.task)
    corpus = load_task_data(task, settings, tokenizer, config)
    if _goes_on_without_start_token(settings, corpus):
        logger.warning("this run began with no start token on its blocks, and goes on that way.")
        plain = with_changes(settings, {"start_token": False}, "run")
        corpus = load_task_data(task, plain, tokenizer, config)
    return Inputs(tokenizer, config, corpus)


def _goes_on_without_start_token(settings: Settings, corpus: Corpus) -> bool:
    if corpus.start_id is None or "start_token" in settings.origins:
        return False
    stored = earlier_record(settings).get("identity")
    return stored is not None and began_without_start_token(stored, identity(settings, corpus))


def asked_split(settings: Settings, world_size: int) -> Split:
    trainer = settings.trainer
    return Split(
        trainer.per_device_train_batch_size, trainer.gradient_accumulation_steps, world_size
    )


def batch_plan(settings: Settings, split: Split, rank: int) -> BatchPlan:
    return BatchPlan(
        seed=_data_seed(settings),
        micro_batch=split.micro_batch,
        accumulation=split.accumulation,
        rank=rank,
        world_size=split.world_size,
        shuffle=settings.trainer.train_sampling_strategy != "sequential",
        drop_last=settings.trainer.dataloader_drop_last,
    )


def step_limit(settings: Settings, corpus: Corpus, split: Split) -> int | None:
    """The most steps that the flags allow; None where the time budget alone decides."""
    trainer = settings.trainer
    assert corpus.train is not None
    per_epoch = corpus.train.steps_per_epoch(batch_plan(settings, split, rank=0))
    if trainer.max_steps > 0:
        return trainer.max_steps
    if not per_epoch or (settings.run.time_budget and "num_train_epochs" not in settings.origins):
        return None
    return math.ceil(trainer.num_train_epochs * per_epoch)


def _data_seed(settings: Settings) -> int:
    seed = settings.trainer.data_seed
    return settings.trainer.seed if seed is None else seed
