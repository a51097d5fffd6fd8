"""What `accelerate launch` was asked for, as our flags. It passes that in the environment."""

import json
import os

from hfgpt2.errors import UserError
from hfgpt2.settings.shipped import shipped

ORIGIN = "accelerate"
_OTHER_ENGINES = ("FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")
_NUMBERS = {
    "GRADIENT_ACCUMULATION_STEPS": ("gradient_accumulation_steps", int),
    "GRADIENT_CLIPPING": ("max_grad_norm", float),
}


def accelerate_flags() -> dict[str, object]:
    for engine in filter(_uses, _OTHER_ENGINES):
        raise UserError(
            f"accelerate launch --use_{engine.lower()}: models are sharded by ZeRO here. Launch "
            "with --use_deepspeed --zero_stage 3 instead, or correct `accelerate config`."
        )
    values: dict[str, object] = {}
    if _uses("CPU"):
        values["use_cpu"] = True
    if _uses("DEEPSPEED"):
        values["deepspeed"] = _asked("DEEPSPEED_CONFIG_FILE") or _zero_json()
    if _asked("DYNAMO_BACKEND"):
        values["torch_compile"] = True
    if precision := _asked("MIXED_PRECISION"):
        if precision not in ("bf16", "fp16"):
            raise UserError(f"accelerate launch --mixed_precision {precision}: use bf16 or fp16.")
        values["precision"] = precision
    for name, (flag, kind) in _NUMBERS.items():
        if number := _asked(name):
            try:
                values[flag] = kind(number)
            except ValueError:
                raise UserError(f"ACCELERATE_{name} is {number!r}. Make it a number.") from None
    return values


def _asked(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}", "")
    return None if value.lower() in ("", "no", "none", "auto") else value


def _uses(name: str) -> bool:
    return (_asked(f"USE_{name}") or "").lower() in ("true", "1", "yes")


def _zero_json() -> str:
    """With our own bucket sizes. The precision is not ours to choose here."""
    stage = _asked("DEEPSPEED_ZERO_STAGE") or "2"
    if stage not in ("0", "1", "2", "3"):
        raise UserError(f"accelerate launch --zero_stage {stage}: give 0, 1, 2 or 3.")
    sharding: dict[str, object] = {"stage": int(stage)}
    if path := shipped("deepspeed").get(f"zero{stage}"):
        sharding = json.loads(path.read_bytes())["zero_optimization"]
    for part in ("optimizer", "param"):
        if device := _asked(f"DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE"):
            sharding[f"offload_{part}"] = offload = {"device": device}
            if folder := _asked(f"DEEPSPEED_OFFLOAD_{part.upper()}_NVME_PATH"):
                offload["nvme_path"] = folder
    return json.dumps({"zero_optimization": sharding})
