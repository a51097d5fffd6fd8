"""Other names for our flags, and flags that no longer apply."""

import logging
from pathlib import Path
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.settings.sources.flags import Flag

logger = logging.getLogger(__name__)

ALIASES = {
    # Dropped by Transformers
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "torch_dtype": "dtype",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_token": "hub_token",
    "xpu_backend": "ddp_backend",
    "model_name": "model_name_or_path",
    # DeepSpeed's names, and plain-PyTorch scripts'
    "deepspeed_config": "deepspeed",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "epochs": "num_train_epochs",
    "train_data_path": "train_file",
    "val_data_path": "validation_file",
    # UER-py's names, and those of Transformers' other scripts
    "train_path": "train_file",
    "dev_path": "validation_file",
    "test_path": "test_file",
    "label_column_name": "label_column",
    "vocab_path": "tokenizer_name",
    "seq_length": "block_size",
    "max_seq_length": "block_size",
    "text_column_name": "text_column",
}

PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}

# Flags that `translate` turns into others.
TRANSLATED = {
    name: Flag(name, bool, bare="true")
    for name in ["adafactor", "gradient_checkpointing", "activation_checkpointing"]
} | {
    "warmup_ratio": Flag("warmup_ratio", float),
    "checkpoint_path": Flag("checkpoint_path"),
    "push_to_hub_organization": Flag("push_to_hub_organization"),
    "use_auth_token": Flag("use_auth_token", bare="true"),
    "torch_compile_backend": Flag("torch_compile_backend"),
    "torch_compile_mode": Flag("torch_compile_mode"),
    "torchdynamo": Flag("torchdynamo"),
}
# What those come to, for the flag reference.
TRANSLATIONS = {
    "adafactor": "`--optim adafactor`",
    **dict.fromkeys(
        ["gradient_checkpointing", "activation_checkpointing"], "`--checkpointing full`"
    ),
    "warmup_ratio": "--warmup_steps, as a share of the run",
    "checkpoint_path": "--output_dir, as that folder's subfolder named after --run_type",
    "push_to_hub_organization": "The owner in --hub_model_id",
    "use_auth_token": "--token",
    **dict.fromkeys(
        ["torch_compile_backend", "torch_compile_mode", "torchdynamo"],
        "--torch_compile, with the default backend and mode",
    ),
}

_NO_EFFECT_BY_REASON = {
    "batches are slices of token files, made in the training process": """
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        remove_unused_columns label_names dispatch_batches split_batches accelerator_config""",
    "packed blocks all have one length, and classification groups by length anyway": """
        group_by_length length_column_name""",
    "evaluation keeps running sums, and never holds predictions": """
        prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps
        include_for_metrics include_inputs_for_metrics batch_eval_metrics past_index
        use_legacy_prediction_loop jit_mode_eval""",
    "evaluation runs in the precision of training": "bf16_full_eval fp16_full_eval",
    "a run that evaluates always does so before its first step": "eval_on_start",
    "--test_file is always scored, and `hfgpt2 predict` writes predictions": "do_predict",
    "mixed precision is PyTorch's or DeepSpeed's own": """
        fp16_opt_level fp16_backend half_precision_backend""",
    "models are always saved as safetensors": "save_safetensors",
    "weights are always loaded one at a time": "low_cpu_mem_usage",
    "the saved model keeps the use_cache that it came with": "use_cache",
    "tokens/s and peak memory are always reported": """
        include_tokens_per_second skip_memory_metrics""",
    "a non-finite loss stops the run": "logging_nan_inf_filter",
    "the loss is always the mean over the global batch's tokens": "average_tokens_across_devices",
    "resuming seeks to its place in the data at once": "ignore_data_skip",
    "the whole state of a run is always restored": "restore_callback_states_from_checkpoint",
    "SIGTERM always saves a checkpoint": "enable_jit_checkpoint",
    "the newest checkpoint is always the next to be pushed": "hub_always_push",
    "--checkpointing chooses what is recomputed": """
        gradient_checkpointing_kwargs activation_checkpointing_kwargs""",
    "--fused_kernels does that job for GPT-2": "use_liger_kernel liger_kernel_config use_ipex",
    "it would change the global batch; lower --per_device_train_batch_size and raise "
    "--gradient_accumulation_steps instead": "auto_find_batch_size",
    "each node that does not share the output folder gets its own copies anyway": """
        save_on_each_node""",
    "set TENSORBOARD_LOGGING_DIR instead": "logging_dir",
    "training runs on CUDA or the CPU": """
        use_mps_device tpu_num_cores tpu_metrics_debug mp_parameters""",
    "there is no hyperparameter search": "ray_scope",
    "the launcher's environment gives the rank": "local_rank",
}
NO_EFFECT = {name: why for why, names in _NO_EFFECT_BY_REASON.items() for name in names.split()}

REFUSED = dict.fromkeys(
    [
        "fsdp",
        "fsdp_config",
        "fsdp_min_num_params",
        "fsdp_transformer_layer_cls_to_wrap",
        "sharded_ddp",
        "parallelism_config",
    ],
    "models are sharded by ZeRO here. Use --deepspeed zero3 instead",
)


# run_generation.py's flags, for `hfgpt2 generate`.
_GENERATION_ALIASES = {
    "length": "max_new_tokens",
    "k": "top_k",
    "p": "top_p",
    "stop_token": "stop_strings",
    "no_cuda": "use_cpu",
}
_NOT_FOR_GENERATION = {
    "jit": "--fused_kernels and --torch_compile speed decoding up",
    "xlm_language": "no language embedding is set",
}
GENERATION_FLAGS = {
    "length": Flag("length", int),
    "k": Flag("k", int),
    "p": Flag("p", float),
    "stop_token": Flag("stop_token", many=True),
    **{name: Flag(name) for name in ("prefix", "padding_text", "xlm_language")},
    **{name: Flag(name, bool, bare="true") for name in ("no_cuda", "fp16", "jit")},
}


def translate_generation(given: dict[str, object]) -> dict[str, object]:
    values = {name: value for name, value in given.items() if name not in GENERATION_FLAGS}
    for name in (name for name in GENERATION_FLAGS if name in given):
        new_name, value = _GENERATION_ALIASES.get(name), given[name]
        if name in ("prefix", "padding_text") and value:
            raise UserError(f"--{name}: put this text at the start of the prompt instead.")
        if name in _NOT_FOR_GENERATION:
            logger.warning("--%s has no effect: %s.", name, _NOT_FOR_GENERATION[name])
        if name == "fp16" and value:
            new_name, value = "precision", "fp16"
        if new_name and values.setdefault(new_name, value) != value:
            raise UserError(f"--{name} and --{new_name} disagree. Give one of them.")
    return values


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """One source's values under today's names."""
    values: dict[str, Any] = {}

    def assign(name: str, value: Any, spelling: str) -> None:
        if values.setdefault(name, value) != value:
            raise UserError(f"--{spelling} and --{name} disagree. Give one of them.")

    if given.get("warmup_steps") == 0 and "warmup_ratio" in given:
        given = {name: value for name, value in given.items() if name != "warmup_steps"}
    for name in sorted(given, key=lambda name: name in ALIASES or name in TRANSLATED):
        value = given[name]
        if name in REFUSED:
            raise UserError(f"--{name}: {REFUSED[name]}.")
        if name in NO_EFFECT:
            logger.warning("--%s has no effect: %s.", name, NO_EFFECT[name])
        elif name in TRANSLATED:
            for new_name, new_value in _meaning(name, value, given).items():
                assign(new_name, new_value, name)
        elif (name, value) != ("deepspeed", ""):  # DeepSpeed's own scripts pass it bare
            assign(ALIASES.get(name, name), value, name)

    for precision in ("bf16", "fp16"):
        if values.get(precision):
            assign("precision", precision, precision)
    if dtype := PRECISIONS.get(values.get("dtype", "")):
        values.setdefault("precision", dtype)
    if "save_steps" in values:
        values.setdefault("save_strategy", "steps")
    if "save_minutes" in values:
        values.setdefault("save_strategy", "time")
    if organization := values.pop("push_to_hub_organization", None):
        repo = values.get("hub_model_id") or Path(values.get("output_dir", "model")).name
        values["hub_model_id"] = f"{organization}/{repo}"
    return values


def _meaning(name: str, value: Any, given: dict[str, Any]) -> dict[str, Any]:
    match name:
        case "adafactor":
            return {"optim": "adafactor"} if value else {}
        case "gradient_checkpointing" | "activation_checkpointing":
            return {"checkpointing": "full" if value else "off"}
        case "warmup_ratio":
            if not 0 <= value < 1:
                raise UserError(f"--warmup_ratio: {value:g} is not from 0 up to, but below, 1.")
            if given.get("warmup_steps"):
                logger.warning("--warmup_ratio has no effect: --warmup_steps is given too.")
                return {}
            return {"warmup_steps": value}  # Trainer reads a value below 1 as a share of the run
        case "checkpoint_path":
            return {"output_dir": str(Path(value, given.get("run_type", "optimized")))}
        case "use_auth_token":
            return {} if value.lower() in ("true", "false") else {"token": value}
        case "torch_compile_backend" | "torch_compile_mode" | "torchdynamo":
            logger.warning("--%s turns compiling on; the backend and mode stay the default.", name)
            return {"torch_compile": True}
    return {name: value}
