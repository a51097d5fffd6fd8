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
        "flash", "flash is the best kernel for this device; flash_attn insists on that package"
    )
    checkpointing: Checkpointing = flag(
        "off", "selective keeps matmul outputs and recomputes the rest; full recomputes each block"
    )
    fused_kernels: bool = flag(
        True, "chunked loss, fused layers and optimizer, fast dropout, matmul"
    )
    torch_compile: bool | None = flag(None, "compile; by default, only where the run gains by it")
    cuda_graphs: bool | None = flag(
        None, "replay micro-batches as a CUDA graph; by default, only where the run gains by it"
    )
