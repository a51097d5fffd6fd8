"""Fine-tune and pre-train GPT-2-family models with Transformers and DeepSpeed."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hfgpt2.models.fast_path import optimize

__version__ = "0.1.0"
__all__ = ["__version__", "optimize"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without loading PyTorch.
    if name == "optimize":
        from hfgpt2.models.fast_path import optimize

        return optimize
    raise AttributeError(f"module 'hfgpt2' has no attribute {name!r}")
