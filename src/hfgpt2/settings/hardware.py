"""What this machine can compute in."""

import logging
import os
import platform
import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hfgpt2.errors import UserError
from hfgpt2.parallel.launcher import is_srun_task, place
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_VOLTA, _AMPERE = 70, 80
_OLD_FP16 = "DS_ALLOW_DEPRECATED_FP16"


@dataclass(frozen=True)
class Machine:
    """What settings need to know of the machines that a run is meant for."""

    device_type: str
    world_size: int
    has_bf16: bool
    has_fp16: bool


class _Card(NamedTuple):
    capability: int  # 75 for sm_75
    name: str


def _cards() -> list[_Card]:
    """Those of this node's ranks, so that they all come to the same answer."""
    if not torch.cuda.is_available():
        return []
    count = min(place().local_size, torch.cuda.device_count())
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        # The first look at a card warns at length of what `check_cards` refuses.
        found = [torch.cuda.get_device_properties(index) for index in range(count)]
    return [_Card(10 * card.major + card.minor, card.name) for card in found]


def device_type(use_cpu: bool) -> str:
    return "cuda" if torch.cuda.is_available() and not use_cpu else "cpu"


def card_index() -> int:
    """This rank's GPU, among those that it sees."""
    return 0 if _sees_own_card_only() else place().local_rank


def _sees_own_card_only() -> bool:
    """As under `srun --gpus-per-task 1`. If it is the same one for two tasks, NCCL says so."""
    return is_srun_task() and torch.cuda.device_count() == 1


def check_cards(device: str, local_ranks: int) -> None:
    cards = torch.cuda.device_count() if device == "cuda" else local_ranks
    if local_ranks > cards and not _sees_own_card_only():
        raise UserError(
            f"{local_ranks} ranks cannot share {counted(cards, 'GPU')}. Launch with {cards}."
        )
    for index, card in enumerate(_cards() if device == "cuda" else ()):
        if fault := missing_kernels(card.capability):
            raise UserError(
                f"GPU {index}, {card.name}: {fault}. Install {build_for(card.capability)}, choose "
                "other cards with CUDA_VISIBLE_DEVICES, or add --use_cpu."
            )


def missing_kernels(capability: int) -> str | None:
    """Why this PyTorch cannot run on a card of this sm_ number, or None if it can."""
    built = [] if torch.version.hip else torch.cuda.get_arch_list()
    for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built)):
        # Machine code runs on the later cards of its own generation, and PTX on all later ones.
        if int(number) <= capability and (
            kind == "compute" or int(number) // 10 == capability // 10
        ):
            return None
    if not built:
        return None
    return f"it is sm_{capability}, and PyTorch {torch.__version__} has only {', '.join(built)}"


def build_for(capability: int) -> str:
    """The PyTorch to install for such a card."""
    build = ": the one for CUDA 12.6" if 50 <= capability <= _VOLTA else ""
    return f"a PyTorch built for sm_{capability}{build} (pytorch.org/get-started has the command)"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, threads: {torch.get_num_threads()})"


def has_bf16(device: str) -> bool:
    """Whether bf16 is native here. Emulated, it is slower than fp32."""
    if device == "cuda":
        return min((card.capability for card in _cards()), default=0) >= _AMPERE
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_fp16(device: str) -> bool:
    return device == "cuda"


def _deepspeed_has_fp16() -> bool:
    oldest = 60 if os.environ.get(_OLD_FP16) == "1" else _VOLTA
    return all(card.capability >= oldest for card in _cards())


def usable_precision(
    asked: str,
    device: str,
    ruled_out: set[str],
    machine: Machine | None = None,
    *,
    on_deepspeed: bool = False,
) -> str:
    """On this machine, unless another is given."""
    fp16_fails = on_deepspeed and device == "cuda" and not machine and not _deepspeed_has_fp16()
    machine = machine or Machine(device, 1, has_bf16(device), has_fp16(device) and not fp16_fails)
    if asked == "auto":
        native = {"bf16": machine.has_bf16, "fp16": machine.has_fp16 and not machine.has_bf16}
        return next((name for name in native if native[name] and name not in ruled_out), "fp32")
    if asked in ruled_out:
        logger.warning("--%s false turns %s off: running in fp32.", asked, asked)
        return "fp32"
    if asked == "fp16" and fp16_fails:
        raise UserError(
            "fp16: this card is older than Volta, and DeepSpeed has none for it. Use --precision "
            f"fp32, or --deepspeed none. On a Pascal card, {_OLD_FP16}=1 lets DeepSpeed try."
        )
    if asked == "fp16" and not machine.has_fp16:
        logger.warning("fp16 needs a GPU, and this run is on the CPU: running in fp32.")
        return "fp32"
    if asked == "bf16" and not machine.has_bf16:
        if device == "cuda":
            other = "fp16" if machine.has_fp16 else "fp32"
            raise UserError(
                f"bf16: this card is older than Ampere and has none. Use --precision {other}."
            )
        logger.warning("this CPU has no bf16 instructions: --precision fp32 would be much faster.")
    return asked


def note_faster_precision(precision: str, device: str) -> None:
    """For training, where fp32 stays the default because it is run_clm.py's."""
    if precision == "fp32" and device == "cuda" and has_bf16(device):
        logger.warning("training in fp32. On this card, --precision bf16 is several times faster.")
