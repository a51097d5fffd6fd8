"""The tokenizer, the model's config and the data: all that is read before the ranks meet."""

import dataclasses
import math
from dataclasses import dataclass

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hfgpt2.data.corpus import Corpus, checked_block_size, load_corpus
from hfgpt2.data.inspection import show_example
from hfgpt2.data.labelled import labelled_corpus, read_labelled
from hfgpt2.data.masking import FRAME_TOKENS, Masker, masked_corpus
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.data.store.tokenizer_training import train_tokenizer
from hfgpt2.errors import UserError
from hfgpt2.models.classifiers import fit_for_rows, require_same_form, trained_length
from hfgpt2.models.configs import load_config, stored_config, usable_positions
from hfgpt2.models.heads import labels_of, set_labels
from hfgpt2.models.tokenizers import load_tokenizer, warn_of_foreign_tokenizer
from hfgpt2.settings.resolve import SAMPLE_ORIGIN, Settings
from hfgpt2.training.batching import Split


@dataclass(frozen=True)
class Inputs:
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    corpus: Corpus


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
    return tokenizer, load_config(model, tokenizer, settings.task.task)


def load_inputs(settings: Settings, described: Described | None = None) -> Inputs:
    model, data, task = settings.model, settings.data, settings.task
    tokenizer, config = described or describe_model(settings)
    if task.task == "classification":
        return Inputs(tokenizer, config, _labelled_corpus(settings, tokenizer, config))
    masker = Masker(tokenizer, task.mlm_probability) if task.task == "mlm" else None
    positions = usable_positions(config)
    if settings.origins.get("block_size") == SAMPLE_ORIGIN and positions and data.block_size:
        data = dataclasses.replace(data, block_size=min(data.block_size, positions))
    corpus = load_corpus(
        data,
        tokenizer,
        max_positions=positions,
        vocab_size=config.vocab_size,
        seed=_data_seed(settings),
        need_train=settings.trainer.do_train,
        need_validation=settings.trainer.do_eval,
        cache_dir=model.cache_dir,
        token=model.token,
        reserved_tokens=FRAME_TOKENS if masker else 0,
        pretrained=not model.from_scratch,
    )
    if corpus.train:
        show_example(corpus.first_example)
    return Inputs(tokenizer, config, masked_corpus(corpus, masker, tokenizer) if masker else corpus)


def _labelled_corpus(
    settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> Corpus:
    """The labels and the form of the rows go into the config and the tokenizer."""
    model, trainer = settings.model, settings.trainer
    known = [] if model.from_scratch else labels_of(stored_config(model))
    if not (known or trainer.do_train):
        raise UserError(
            f"--model_name_or_path {model.base_model}: this is no classifier yet, so there is "
            "nothing to evaluate. Add --do_train, or name a trained one."
        )
    asked = settings.data.block_size or trained_length(tokenizer, config)
    block_size = checked_block_size(asked, usable_positions(config))
    data = read_labelled(
        *(settings.data, settings.task, known),
        need_train=trainer.do_train,
        need_validation=trainer.do_eval,
        cache_dir=model.cache_dir,
        token=model.token,
    )
    if not trainer.do_train:
        require_same_form(config, data.has_pairs, "--validation_file")
    set_labels(config, data.labels)
    fit_for_rows(tokenizer, config, has_pairs=data.has_pairs, block_size=block_size)
    grouped = trainer.train_sampling_strategy not in ("random", "sequential")
    corpus = labelled_corpus(data, tokenizer, config, block_size, grouped=grouped)
    if corpus.train:
        show_example(corpus.first_example, data.parts["train"][0].label)
    return corpus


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
