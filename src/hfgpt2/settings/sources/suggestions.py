"""What a user may have meant by a name that we do not know."""

import difflib
from collections.abc import Collection, Iterable

# Our flags for one thing, of which a command's first is suggested; then other tools' names for it.
_MEANINGS = {
    "model_name_or_path": """
        model model_id model_path model_dir model_name base_model pretrained pretrained_model
        pretrained_model_path pretrained_model_name_or_path load_model_path init_from
        model_folder checkpoint ckpt adapter_path m""",
    "train_data train_file test_file prompt_file validation_file": """
        data data_file data_files data_path data_dir datasets file files input input_file
        input_path corpus corpus_path text_file train training_data train_data train_dataset
        train_files train_dir train_data_file i f""",
    "train_data dataset_name test_file prompt_file": "dataset dataset_path dataset_id",
    "validation_data validation_file test_file": """
        val_file val_data valid_file valid_data validation_data eval_file eval_data eval_data_file
        eval_dataset dev_file""",
    "validation_split_percentage": "val_set_size val_size test_size val_split",
    "text_column": "dataset_text_field text_field text_key",
    "output_dir output_file": """
        out output out_dir outdir output_path output_folder output_model_path save_dir save_path
        checkpoint_dir outfile o""",
    "per_device_train_batch_size per_device_eval_batch_size": """
        batch batch_size batchsize bs b micro_batch micro_batch_size train_batch_size
        global_batch_size total_batch_size per_device_batch_size device_batch_size
        per_device_train_batch_size bsz batch_size_per_gpu""",
    "per_device_eval_batch_size": "eval_batch_size val_batch_size",
    "gradient_accumulation_steps": """
        grad_accum grad_accum_steps grad_acc accumulation_steps accumulate_grad_batches
        accumulate_gradients""",
    "learning_rate": "lr max_lr peak_lr base_lr",
    "lr_scheduler_type": "scheduler lr_scheduler lr_schedule lr_decay_style",
    "lr_scheduler_kwargs": "min_lr min_learning_rate lr_decay_iters",
    "warmup_steps": "warmup warmup_iters num_warmup_steps lr_warmup_iters lr_warmup_steps",
    "num_train_epochs": "epoch epochs num_epochs n_epochs max_epochs epochs_num train_epochs",
    "max_steps": """
        steps num_steps train_steps total_steps max_train_steps iters max_iters train_iters
        iterations num_iterations""",
    "time_budget": "max_time time_limit",
    "optim": "optimizer",
    "weight_decay": "wd",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "max_grad_norm": "grad_clip clip_grad gradient_clipping gradient_clip_val",
    "max_train_samples max_eval_samples": "max_samples",
    "preprocessing_num_workers": "num_workers num_proc",
    "overwrite_output_dir": "overwrite",
    "output_format": "format outtype",
    "do_eval": "eval evaluate",
    "eval_steps": "eval_interval eval_every val_every steps_per_eval",
    "max_eval_samples": "eval_iters val_batches limit",
    "save_steps": "save_interval save_every save_checkpoint_steps checkpointing_steps",
    "logging_steps": "log_interval log_every log_steps print_every report_steps",
    "sample_steps": "sample_every generate_every",
    "report_to": "wandb wandb_log use_wandb tensorboard",
    "early_stopping_patience": "patience",
    "resume_from_checkpoint": "resume restore_from",
    "config_overrides": "dropout n_layer n_head n_embd num_layers hidden_size",
    "recipe": "config config_file",
    "block_size": """
        seq_len seq_length max_seq_len max_seq_length sequence_len sequence_length context_length
        context_size ctx_size n_ctx cutoff_len model_max_length""",
    "block_size max_new_tokens": "max_length max_len",
    "max_new_tokens": "max_tokens num_tokens n_tokens n_predict",
    "num_return_sequences": "n num_samples nsamples samples",
    "temperature": "temp",
    "stop_strings": "stop stop_sequences",
    "system_prompt": "system",
    "prompt": "text start prompts",
    "lora_rank": "lora lora_r use_lora use_peft peft",
    "lora_target_modules": "target_modules",
    "checkpointing": "grad_checkpoint",
    "attention": "attn_implementation flash_attention flash_attn",
    "torch_compile": "compile",
    "precision dtype": "mixed_precision amp half bf16 fp16 torch_dtype",
    "use_cpu": "cpu",
    "deepspeed": "zero zero_stage ds_config",
    "tokenizer_name": "tokenizer tokenizer_path tokenizer_file",
    "hub_model_id": "repo repo_id",
    "token hub_token": "hf_token",
    "mp_size": "tp tp_size tensor_parallel_size",
}
OTHER_TOOLS = {name: ours.split() for ours, names in _MEANINGS.items() for name in names.split()}
_KEYWORDS_ONLY = ("train_data", "validation_data")
# Where the value may not carry over as it is.
_REMARKS = {
    "per_device_train_batch_size": (
        " It counts the sequences on one device, and --gradient_accumulation_steps multiplies it."
    ),
    "validation_split_percentage": " It is a percentage, such as 5.",
    "config_overrides": " It takes the config's own names, as in n_layer=6,attn_pdrop=0.",
}
_FOR_THE_LAUNCHER = ("num_gpus", "gpus", "n_gpu", "num_nodes", "nproc_per_node", "num_processes")
_FOR_THE_ENVIRONMENT = ("device", "devices", "device_map", "gpu", "cuda")
# These replace files, publish them or run code, so only a slip of a letter or two leads to them.
_RISKY = ("overwrite_output_dir", "push_to_hub", "trust_remote_code")
_TYPO, _SLIP = 0.75, 0.9


def suggestion(word: str, known: Iterable[str], prefix: str = "", cutoff: float = 0.6) -> str:
    close = _closest(word, list(known), cutoff)
    return f" Did you mean {prefix}{close}?" if close else ""


def flag_suggestion(
    word: str, known: Collection[str], prefix: str = "--", most_used: Collection[str] = ()
) -> str:
    """By meaning before spelling: batch_size looks most like block_size."""
    name = word.lstrip("-").replace("-", "_").lower()
    if name in _FOR_THE_LAUNCHER:
        return " The launcher takes that, as in: deepspeed --num_gpus 2 --module hfgpt2 COMMAND."
    if name in _FOR_THE_ENVIRONMENT:
        return " A GPU is used if there is one, and the variable CUDA_VISIBLE_DEVICES says which."
    meant = name if name in known else _by_meaning(name, most_used) or _by_meaning(name, known)
    if not (meant or name in OTHER_TOOLS):
        meant = _by_spelling(name, known)
    if not meant:
        return ""
    shown = meant if meant in _KEYWORDS_ONLY else prefix + meant
    return f" Did you mean {shown}?{_REMARKS.get(meant, '') if name in OTHER_TOOLS else ''}"


def _by_meaning(name: str, known: Collection[str]) -> str | None:
    return next((ours for ours in OTHER_TOOLS.get(name, ()) if ours in known), None)


def _by_spelling(name: str, known: Collection[str]) -> str | None:
    """The slip may be in another tool's name, too."""
    close = _closest(name, [*known, *(other for other in OTHER_TOOLS if len(other) > 4)], _TYPO)
    if close in _RISKY and not (close.startswith(name) or _closest(name, [close], _SLIP)):
        return None
    return close if close is None or close in known else _by_meaning(close, known)


def _closest(word: str, names: list[str], cutoff: float) -> str | None:
    begun = [name for name in names if len(word) > 3 and name.startswith(word)]
    close = difflib.get_close_matches(word, begun or names, n=1, cutoff=0 if begun else cutoff)
    return close[0] if close else None
