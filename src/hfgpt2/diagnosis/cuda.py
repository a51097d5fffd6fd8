"""PyTorch's CUDA against the driver, the toolkit and the cards. Runs in a child process."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from hfgpt2.diagnosis.findings import Finding, gist
from hfgpt2.diagnosis.programs import ProgramFailed, output_of

_OTHER_BUILD = "pytorch.org/get-started gives the command"


def check_cuda() -> Iterator[Finding]:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    if torch.version.hip:
        yield Finding("CUDA driver", "note", f"this PyTorch is for ROCm {torch.version.hip}")
        return
    built_for, works = torch.version.cuda, torch.cuda.is_available()
    yield check_driver(built_for, works)
    if built_for and works:
        yield check_toolkit(built_for, CUDA_HOME)
        yield from _check_cards()


def check_driver(built_for: str | None, sees_cards: bool) -> Finding:
    check, newest, fault = "CUDA driver", None, None
    if shutil.which("nvidia-smi"):
        try:
            newest = _version(r"CUDA (?:UMD )?Version *:", output_of("nvidia-smi"))
        except ProgramFailed as error:
            fault = str(error)
    torch_side = f"PyTorch is built for {f'CUDA {built_for}' if built_for else 'the CPU'}"
    both = f"{torch_side}, and the driver runs CUDA up to {newest}" if newest else torch_side
    if sees_cards:  # even with an older driver, which compatibility packages allow
        return Finding(check, "ok", both)
    if fault:
        fix = "Reboot if the driver was just updated; otherwise reinstall it."
        return Finding(check, "failure" if built_for else "warning", fault, fix)
    if not newest:
        fix = "If it has a card, install the driver; start a container with `--gpus all`."
        return Finding(check, "note", "this machine has none, so training runs on the CPU", fix)
    other_build = f"a PyTorch built for CUDA {newest} or earlier ({_OTHER_BUILD})."
    if not built_for:
        return Finding(check, "warning", f"{both}: the cards go unused", f"Install {other_build}")
    if _major(built_for) > _major(newest):
        return Finding(check, "failure", both, f"Update the driver, or install {other_build}")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        detail = f"{both}, but CUDA_VISIBLE_DEVICES={visible!r} leaves no card"
        return Finding(check, "warning", detail, "Unset it, or name cards that nvidia-smi lists.")
    fix = "Reboot; in a container, pass `--gpus all`; with NVSwitch, start nvidia-fabricmanager."
    return Finding(check, "failure", f"{both}, but PyTorch finds no card", fix)


def check_toolkit(built_for: str, home: str | None) -> Finding:
    check, use = "CUDA toolkit", "to build flash-attn or DeepSpeed's ops"
    fix = f"Install CUDA toolkit {built_for}, and name its folder in CUDA_HOME."
    nvcc = str(Path(home, "bin", "nvcc")) if home else "nvcc"
    try:
        release = _version("release", output_of(nvcc, "--version"))
    except ProgramFailed as error:
        return Finding(check, "note", f"{error}. It is needed only {use}", fix)
    detail = f"{nvcc} is {release or 'of no known version'}, and PyTorch is built for {built_for}"
    if not release or _major(release) != _major(built_for):
        return Finding(check, "warning", f"{detail}: they must match {use}", fix)
    if release != built_for:
        return Finding(check, "note", f"{detail}: this is usually close enough {use}", fix)
    return Finding(check, "ok", detail)


def _check_cards() -> Iterator[Finding]:
    import torch

    from hfgpt2.settings import hardware

    kinds: dict[str, list[int]] = {}
    for index in range(torch.cuda.device_count()):
        kinds.setdefault(torch.cuda.get_device_name(index), []).append(index)
    for name, (first, *others) in kinds.items():
        card = torch.cuda.get_device_properties(first)
        detail = f"{1 + len(others)} x {name}, {card.total_memory / 2**30:.0f} GiB"
        capability = 10 * card.major + card.minor
        build = hardware.build_for(capability)
        if fault := hardware.missing_kernels(capability):
            yield Finding("cards", "failure", f"{detail}: {fault}", f"Install {build}.")
            continue
        try:
            torch.ones(8, device=f"cuda:{first}").sum().item()
        except RuntimeError as error:
            fix = f"If another job fills it, end that. Otherwise install {build}."
            yield Finding("cards", "failure", f"{detail}: {gist(str(error))}", fix)
        else:
            limits = "" if card.major >= 8 else ": no bf16 or FlashAttention, so fp16 and sdpa"
            yield Finding("cards", "ok", detail + limits)


def _version(label: str, output: str) -> str | None:
    match = re.search(rf"{label} *(\d+\.\d+)", output)
    return match[1] if match else None


def _major(version: str) -> int:
    return int(version.partition(".")[0])
