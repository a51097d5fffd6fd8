"""The flags of `train` as typed keywords, for editors to show. A test keeps the two in step."""

import os
from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict

import torch

from hfgpt2.settings.kernels import Attention, Checkpointing
from hfgpt2.settings.task import TaskName

PathName: TypeAlias = str | os.PathLike[str]


class TrainKeywords(TypedDict, total=False):
    """Other spellings of a flag work as well, although they are not listed here."""

    # Run
    output_dir: PathName | None
    overwrite_output_dir: bool
    deepspeed: PathName | dict[str, object] | None
    nvme_path: PathName | None
    auto_fit: bool
    pipeline_stages: int
    run_type: Literal["baseline", "optimized"] | None
    recipe: PathName | None
    precision: Literal["auto", "bf16", "fp16", "fp32"]
    time_budget: str | None
    prompt: str
    sample_tokens: int
    sample_stops_at_end: bool
    sample_steps: float | None
    keep_deepspeed_engine: bool

    # Model
    model_name_or_path: PathName | None
    model_type: str | None
    config_overrides: str | None
    config_name: PathName | None
    tokenizer_name: PathName | None
    add_tokens: str | Sequence[str] | None
    max_positions: int | None
    cache_dir: PathName | None
    model_revision: str
    token: str | bool | None
    trust_remote_code: bool
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | torch.dtype | None

    # Data
    train_file: PathName | Sequence[PathName] | None
    validation_file: PathName | Sequence[PathName] | None
    dataset_name: PathName | None
    dataset_config_name: str | None
    streaming: bool
    block_size: int | None
    packing: Literal["concatenate", "isolated"]
    validation_split_percentage: float | None
    max_train_samples: int | None
    max_eval_samples: int | None
    text_column: str | None
    line_by_line: bool
    keep_linebreaks: bool
    encoding: str
    input_format: Literal["auto", "text", "csv", "json", "fasta"]
    row_length: int | None
    train_tokenizer: int | None
    preprocessing_num_workers: int | None
    overwrite_cache: bool
    dataset_revision: str | None
    start_token: bool
    data_weights: Sequence[float] | None

    # Speed
    attention: Attention
    checkpointing: Checkpointing
    fused_kernels: bool
    torch_compile: bool | None
    cuda_graphs: bool | None

    # Checkpoints
    save_strategy: Literal["time", "steps", "epoch", "best", "no"]
    save_minutes: float
    save_steps: float
    save_total_limit: int | None
    save_only_model: bool
    load_best_model_at_end: bool
    early_stopping_patience: int | None
    resume_from_checkpoint: PathName | bool | None

    # Hub
    push_to_hub: bool
    hub_model_id: str | None
    hub_private_repo: bool
    hub_revision: str | None
    hub_token: str | bool | None
    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"]

    # Task
    task: TaskName
    mlm_probability: float
    test_file: PathName | Sequence[PathName] | None
    label_column: str | None
    text_pair_column: str | None
    prompt_column: str | None
    completion_column: str | None
    chat_template: PathName | None
    train_on_prompt: bool
    beta: float
    teacher_name_or_path: PathName | None
    distill_temperature: float
    distill_weight: float

    # LoRA
    lora_rank: int
    lora_alpha: float | None
    lora_dropout: float
    lora_target_modules: str | Sequence[str] | None

    # Trainer
    per_device_train_batch_size: int
    num_train_epochs: float
    max_steps: int
    learning_rate: float
    lr_scheduler_type: str
    lr_scheduler_kwargs: dict[str, object] | None
    warmup_steps: float
    optim: str
    optim_args: str | None
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    optim_target_modules: str | Sequence[str] | None
    gradient_accumulation_steps: int
    max_grad_norm: float
    label_smoothing_factor: float
    bf16: bool
    fp16: bool
    tf32: bool | None
    neftune_noise_alpha: float | None
    torch_empty_cache_steps: int | None
    logging_strategy: Literal["no", "steps", "epoch"]
    logging_steps: float
    logging_first_step: bool
    log_on_each_node: bool
    include_num_input_tokens_seen: str | bool
    log_level: str
    log_level_replica: str
    disable_tqdm: bool | None
    report_to: str | Sequence[str]
    run_name: str | None
    project: str
    trackio_space_id: str | None
    eval_strategy: Literal["no", "steps", "epoch"]
    eval_steps: float | None
    eval_delay: float
    per_device_eval_batch_size: int
    metric_for_best_model: str | None
    greater_is_better: bool | None
    full_determinism: bool
    seed: int
    data_seed: int | None
    use_cpu: bool
    dataloader_drop_last: bool
    train_sampling_strategy: Literal["random", "sequential", "group_by_length", "batch_rebalance"]
    ddp_find_unused_parameters: bool | None
    ddp_bucket_cap_mb: int | None
    ddp_broadcast_buffers: bool | None
    ddp_static_graph: bool | None
    ddp_backend: str | None
    ddp_timeout: int
    debug: str
    do_train: bool
    do_eval: bool
    gradient_checkpointing: bool
    warmup_ratio: float
