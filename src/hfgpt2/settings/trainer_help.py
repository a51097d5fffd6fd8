"""What `--help` and the flag reference say of the flags that come from TrainingArguments."""

from dataclasses import dataclass

from hfgpt2.compat.trainer_source import declared_fields
from hfgpt2.settings.fields import flag
from hfgpt2.settings.sources.flags import Flag, flags_of
from hfgpt2.settings.trainer import Strategy

OTHERS_HEADING = "More from TrainingArguments"
_KINDS = {"bool": bool, "int": int, "float": float, "dict": dict}


@dataclass(frozen=True)
class CommonTrainerFlags:
    """Batches, optimizer, evaluation and logging

    For help only: the installed TrainingArguments gives the types and defaults that count.
    """

    per_device_train_batch_size: int = flag(
        8, "sequences that a device takes at once (a micro-batch); lower it if memory runs out"
    )
    gradient_accumulation_steps: int = flag(1, "micro-batches on each device in an optimizer step")
    num_train_epochs: float = flag(3.0, "passes over the training data")
    max_steps: int | None = flag(None, "train for this many optimizer steps, in place of epochs")
    learning_rate: float = flag(5e-5, "the learning rate at the schedule's peak")
    lr_scheduler_type: str = flag(
        "linear",
        "the learning rate's schedule, such as cosine, constant, cosine_with_min_lr or "
        "warmup_stable_decay",
    )
    lr_scheduler_kwargs: dict[str, object] | None = flag(
        None, 'the schedule\'s options as JSON, such as {"min_lr": 6e-5}'
    )
    warmup_steps: float = flag(0, "steps of warm-up, or a share of the run if below 1")
    optim: str | None = flag(
        None,
        "the optimizer, such as adafactor, adamw_8bit, sgd, sm3 or muon; by default "
        "adamw_torch_fused, or adamw_torch without --fused_kernels",
    )
    optim_args: str | None = flag(None, "the optimizer's options, such as momentum=0.9 for muon")
    weight_decay: float = flag(0.0, "the optimizer's weight decay")
    adam_beta1: float = flag(0.9, "the decay rate of AdamW's mean of gradients")
    adam_beta2: float = flag(0.999, "the decay rate of AdamW's mean of squared gradients")
    max_grad_norm: float = flag(1.0, "clip the gradients to this norm; 0 turns clipping off")
    bf16: bool = flag(False, "the same as --precision bf16")
    fp16: bool = flag(False, "the same as --precision fp16")
    do_train: bool | None = flag(
        None, "train; with neither this flag nor --do_eval, a run both trains and evaluates"
    )
    do_eval: bool | None = flag(
        None, "evaluate before and after training; without --do_train, only evaluate"
    )
    eval_strategy: Strategy = flag(
        "no",
        "whether to evaluate during training too, and when. --eval_steps implies steps, and a "
        "classifier evaluates after each epoch",
    )
    eval_steps: float | None = flag(
        None, "evaluate every so many steps, or a share of the run if below 1"
    )
    per_device_eval_batch_size: int | None = flag(
        None, "sequences that a device evaluates at once; by default, as many as in training"
    )
    metric_for_best_model: str | None = flag(
        None, "what the best weights are chosen by; by default loss, or a classifier's accuracy"
    )
    logging_steps: float | None = flag(
        None,
        "log every so many steps, or a share of the run if below 1; by default about 50 times a "
        "run, and at least every 500 steps",
    )
    report_to: tuple[str, ...] = flag((), "also log to these, such as tensorboard or wandb")
    run_name: str | None = flag(None, "the run's name in the services of --report_to")
    seed: int = flag(42, "seeds new weights, dropout and the order of the data")
    use_cpu: bool = flag(False, "run on the CPU although there is a GPU")
    ddp_timeout: int = flag(1800, "seconds that a process waits for the others")
    ddp_find_unused_parameters: bool | None = flag(
        None, "let DDP look for weights that got no gradient; by default false"
    )


def outlined_trainer_flags() -> dict[str, Flag] | None:
    """The installed version's flags, without importing it. Their types are too rough to parse
    values by. None if its source does not show them."""
    declared, common = declared_fields() or {}, flags_of(CommonTrainerFlags)
    if not common.keys() <= declared.keys():
        return None
    for name, field in declared.items():
        kind = _KINDS.get(field.annotation.split()[0], str)
        bare = "true" if kind is bool else None
        common.setdefault(
            name, Flag(name, kind, field.default, field.help, OTHERS_HEADING, bare=bare)
        )
    return common
