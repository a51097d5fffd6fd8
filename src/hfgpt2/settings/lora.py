"""Train low-rank adapters instead of the model's own weights."""

from dataclasses import dataclass
from typing import Any

from hfgpt2.errors import UserError
from hfgpt2.settings.fields import flag


@dataclass(frozen=True)
class LoraSettings:
    """LoRA"""

    lora_rank: int = flag(
        0,
        "freeze the model and train LoRA adapters of this rank, such as 8; 0 trains the whole "
        "model",
    )
    lora_alpha: float | None = flag(
        None, "LoRA's alpha, which scales the adapters by alpha / rank; by default twice the rank"
    )
    lora_dropout: float = flag(0.0, "the dropout rate of the adapters' input")
    lora_target_modules: tuple[str, ...] = flag(
        (),
        "the layers that get adapters, such as c_attn; by default all linear layers but the "
        "output head",
    )

    def __post_init__(self) -> None:
        if self.lora_rank < 0:
            raise UserError(f"--lora_rank: {self.lora_rank} is out of range. Make it 1 or more.")
        if self.lora_alpha is not None and self.lora_alpha <= 0:
            raise UserError(f"--lora_alpha: {self.lora_alpha:g} is out of range. Make it above 0.")
        if not 0 <= self.lora_dropout < 1:
            raise UserError(
                f"--lora_dropout: {self.lora_dropout:g} is out of range. Make it from 0 up to, but "
                "below, 1."
            )
        for name in () if self.lora_rank else ("lora_alpha", "lora_dropout", "lora_target_modules"):
            if getattr(self, name):
                raise UserError(f"--{name} needs an adapter. Add --lora_rank, such as 8.")

    @property
    def alpha(self) -> float:
        alpha = self.lora_alpha or 2 * self.lora_rank
        return int(alpha) if alpha == int(alpha) else alpha

    @property
    def targets(self) -> list[str]:
        """Empty for all, which peft calls all-linear. Commas separate names as spaces do."""
        names = set(" ".join(self.lora_target_modules).replace(",", " ").lower().split())
        return [] if "all-linear" in names else sorted(names)

    def identity(self) -> dict[str, Any]:
        """The values that make it another run, by flag."""
        if not self.lora_rank:
            return {"--lora_rank": 0}
        return {
            "--lora_rank": self.lora_rank,
            "--lora_alpha": self.alpha,
            "--lora_dropout": self.lora_dropout,
            "--lora_target_modules": self.targets or ["all-linear"],
        }
