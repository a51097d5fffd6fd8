"""Which speed-ups a run asks for."""

from dataclasses import dataclass
from typing import Literal

from hfgpt2.settings.fields import flag

Attention = Literal["flash", "flash_attn", "sdpa", "eager"]
Checkpointing = Literal["off", "selective", "full"]


@dataclass(frozen=True)
class KernelSettings:
    """Speed"""

    attention: Attention = flag(
        "flash",
        "the attention kernel; flash picks the fastest that this device can run, and flash_attn "
        "requires the flash-attn package",
    )
    checkpointing: Checkpointing = flag(
        "off",
        "save memory by recomputing in the backward pass: selective recomputes norms and "
        "activations, and full recomputes whole layers. The shipped ZeRO JSONs set their own "
        "default",
    )
    fused_kernels: bool = flag(
        True,
        "use the faster, leaner loss, layers and optimizer; false uses those of stock Transformers",
    )
    torch_compile: bool | None = flag(
        None,
        "compile the model with torch.compile; by default only on a GPU, if that saves time, and "
        "not for sft or dpo",
    )
    cuda_graphs: bool | None = flag(
        None,
        "replay each micro-batch as a CUDA graph; by default only if that saves time, and not for "
        "sft or dpo",
    )
