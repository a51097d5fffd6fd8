"""Fine-tune and pre-train GPT-2-family models with Transformers and DeepSpeed."""

import sys
from typing import TYPE_CHECKING, Any

from hfgpt2 import _moved

if TYPE_CHECKING:
    from hfgpt2.inference.model import load
    from hfgpt2.models.fast.apply import optimize

__version__ = "0.1.0"
__all__ = ["__version__", "load", "optimize"]

sys.meta_path.insert(0, _moved.Finder())


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without loading PyTorch.
    if name == "optimize":
        from hfgpt2.models.fast.apply import optimize

        return optimize
    if name == "load":
        from hfgpt2.inference.model import load

        return load
    raise AttributeError(f"module 'hfgpt2' has no attribute {name!r}")
