"""Whether the libraries load, and DeepSpeed's ops build. Runs in a child process."""

import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hfgpt2.diagnosis.findings import Finding

OPS = "DeepSpeed ops"
FLASH_INSTALL = "pip install --force-reinstall --no-deps --no-build-isolation 'flash-attn<3'"


def check_torch() -> Iterator[Finding]:
    import torch

    torch.ones(8, 8).mm(torch.ones(8, 8))
    yield Finding("torch", "ok", f"loads from {Path(torch.__file__).parent}")


def check_transformers() -> Iterator[Finding]:
    # Its parts load on first use, and these bring in Accelerate and the optional packages.
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

    yield Finding("transformers", "ok", "Trainer and GPT-2 load")


def check_deepspeed() -> Iterator[Finding]:
    _ops()
    from deepspeed.accelerator import get_accelerator

    yield Finding("deepspeed", "ok", f"loads for {get_accelerator().device_name()}")


def check_flash_attn() -> Iterator[Finding]:
    import torch

    from hfgpt2.kernels.attention import obstacle

    check = "flash-attn"
    if not importlib.util.find_spec("flash_attn"):
        can_use = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
        if can_use:
            detail = "not installed: PyTorch's own is used, which is slower on packed documents"
            yield Finding(check, "note", detail, f"Run `{FLASH_INSTALL}`.")
        else:
            yield Finding(check, "ok", "not installed, and of no use without an Ampere card")
        return
    version = importlib.import_module("flash_attn").__version__
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not version.startswith("2."):
        detail = f"{version} goes unused: only version 2 has attention dropout"
        yield Finding(check, "warning", detail, f"Run `{FLASH_INSTALL}`.")
    elif reason := obstacle("flash_attn", device, torch.bfloat16, 64):
        yield Finding(check, "note", f"{version} loads, but goes unused: {reason}")
    else:
        yield Finding(check, "ok", f"{version} loads")


def check_ops() -> Iterator[Finding]:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.git_version_info import accelerator_name, installed_ops

    is_same_device = accelerator_name == get_accelerator().device_name()
    groups: dict[str, list[str]] = {}
    for name, builder in _ops().items():
        if is_same_device and installed_ops.get(name):
            group = "Came built with DeepSpeed"
        elif _has_prerequisites(builder):
            group = "Not built, but DeepSpeed finds their prerequisites"
        else:
            group = "Cannot be built here"
        groups.setdefault(group, []).append(name)
    lists = [f"{group}: {', '.join(names)}" for group, names in sorted(groups.items())]
    detail = ". ".join(["Training needs none of these. Only NVMe offload needs async_io", *lists])
    yield Finding(OPS, "note", detail, "To see whether one builds, add --build_ops NAME.")


def op_names() -> Iterator[str]:
    yield from _ops()


def build_op(name: str, scratch: Path) -> Iterator[Finding]:
    # An empty folder has no stale lock to wait for and no earlier build, and keeps none of ours.
    os.environ["TORCH_EXTENSIONS_DIR"] = str(scratch / "extensions")
    builder = _ops()[name]
    if not _has_prerequisites(builder):
        fix = "Run `ds_report`, which names what to install."
        yield Finding(OPS, "warning", f"{name} lacks a prerequisite, so it was not built", fix)
        return
    builder.jit_load(verbose=False)
    yield Finding(OPS, "ok", f"{name} was built and loaded")


def _ops() -> dict[str, Any]:
    from hfgpt2.compat.deepspeed_setup import prepare_deepspeed
    from hfgpt2.settings.hardware import device_type

    if "DS_ACCELERATOR" not in os.environ:
        prepare_deepspeed(device_type(use_cpu=False))
    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    return {name: ALL_OPS[name] for name in sorted(ALL_OPS) if "not_implemented" not in name}


def _has_prerequisites(builder: Any) -> bool:
    try:
        return bool(builder.is_compatible(False))
    except Exception:  # some raise where the toolkit is missing
        return False
