"""The cards that a plan can be made for. Speeds are the makers' peak figures, rounded."""

import re
from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Card:
    name: str
    sizes_gb: tuple[int, ...]  # as sold, the default first
    capability: int  # CUDA's major version; 0 for a CPU
    fp32_tflops: float
    half_tflops: float  # dense, with fp32 sums
    memory_gb_per_second: float
    link_gb_per_second: float = 10  # to the node's other cards: PCIe, unless it has NVLink
    # What CUDA reports of the nominal size. Error correction takes more of a GDDR card.
    usable_share: float = 0.98
    # Of the peak, in large matrix products. Power holds back the smallest and the largest cards.
    sustained_share: float = 0.8

    @property
    def is_cpu(self) -> bool:
        return self.capability == 0

    @property
    def has_flash_attention(self) -> bool:
        return self.capability >= 8

    @property
    def has_triton(self) -> bool:
        return self.capability >= 7

    @property
    def attention_share(self) -> float:
        """Attention's pace, beside that of matrix products."""
        return {0: 1, 8: 0.55, 12: 0.55}.get(self.capability, 0.3)

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 8


_CORRECTED = 0.92
CARDS = (
    Card("P100", (16, 12), 6, 9.3, 9.3, 732),
    Card("V100", (16, 32), 7, 15.7, 125, 900, 120),
    Card("T4", (16,), 7, 8.1, 65, 320, usable_share=_CORRECTED, sustained_share=0.55),
    Card("A10", (24,), 8, 31, 125, 600, usable_share=_CORRECTED, sustained_share=0.55),
    Card("A10G", (24,), 8, 31, 70, 600, usable_share=_CORRECTED),
    Card("A40", (48,), 8, 37, 150, 696, usable_share=_CORRECTED),
    Card("A6000", (48,), 8, 39, 155, 768),
    Card("A100", (40, 80), 8, 19.5, 312, 1555, 230),
    Card("L4", (24,), 8, 30, 121, 300, usable_share=_CORRECTED, sustained_share=0.55),
    Card("L40", (48,), 8, 90, 181, 864, usable_share=_CORRECTED),
    Card("L40S", (48,), 8, 92, 362, 864, usable_share=_CORRECTED, sustained_share=0.64),
    Card("H100", (80,), 9, 67, 989, 3350, 360, sustained_share=0.64),
    Card("H200", (141,), 9, 67, 989, 4800, 360, sustained_share=0.64),
    Card("B200", (180,), 10, 75, 2250, 7700, 700, sustained_share=0.64),
    Card("GTX1060", (6, 3), 6, 4.4, 4.4, 192),
    Card("GTX1080Ti", (11,), 6, 11.3, 11.3, 484),
    Card("RTX2060", (6, 12), 7, 6.5, 26, 336, usable_share=0.96),
    Card("RTX2070", (8,), 7, 7.5, 30, 448, usable_share=0.96),
    Card("RTX2080", (8,), 7, 10, 40, 448, usable_share=0.96),
    Card("RTX2080Ti", (11,), 7, 13, 54, 616, usable_share=0.96),
    Card("RTX3060", (12, 8, 6), 8, 13, 25, 360),
    Card("RTX3070", (8,), 8, 20, 41, 448),
    Card("RTX3080", (10, 12), 8, 30, 60, 760),
    Card("RTX3090", (24,), 8, 36, 71, 936),
    Card("RTX4060", (8,), 8, 15, 30, 272),
    Card("RTX4070", (12,), 8, 29, 58, 504),
    Card("RTX4080", (16,), 8, 49, 97, 717),
    Card("RTX4090", (24,), 8, 83, 165, 1008),
    Card("RTX5090", (32,), 12, 105, 210, 1792),
)
# One Zen 4 core: its matmul ceilings, and the pace of elementwise work through PyTorch.
CORE = Card("CPU", (), 0, 0.11, 0.22, 2.4, 1, usable_share=1, sustained_share=0.7)


def plain_name(name: str) -> str:
    """Without what the driver or a shop puts round it: `NVIDIA A100-SXM4` is `A100`."""
    bare = re.sub(r"NVIDIA|TESLA|GEFORCE|SXM\d?|PCIE|HBM\dE?|\b\d+ ?GI?B", "", name.upper())
    return re.sub(r"[^A-Z0-9]|RTX(?=\W*A\d)", "", bare)


def find_card(name: str) -> Card | None:
    wanted = plain_name(name)
    names = (wanted, f"RTX{wanted}", f"GTX{wanted}")
    return next((card for card in (*CARDS, CORE) if card.name.upper() in names), None)
