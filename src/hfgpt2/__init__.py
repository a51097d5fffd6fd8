"""Fine-tune and pre-train GPT-2-family models with Transformers and DeepSpeed."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from hfgpt2 import _moved

if TYPE_CHECKING:
    from hfgpt2.api import train
    from hfgpt2.inference.model import load
    from hfgpt2.models.fast.apply import optimize

__version__ = "0.1.0"
__all__ = ["__version__", "load", "optimize", "train"]
# Each is imported on first use, so that the command line starts without loading PyTorch.
_HOMES = {"load": "inference.model", "optimize": "models.fast.apply", "train": "api"}

sys.meta_path.insert(0, _moved.Finder())


def __getattr__(name: str) -> object:
    if name in ("load", "train"):
        from hfgpt2.errors import refuse_windows  # only now, since the finder must load it

        refuse_windows()
    if name in _HOMES:
        return getattr(import_module(f"hfgpt2.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'hfgpt2' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
