"""Reuse the memory of freed CPU tensors, as PyTorch does on a GPU. See pages.cpp."""

import logging
import os
import platform
import shlex
import subprocess
from pathlib import Path

import torch

from hfgpt2.kernels.native.library import compile_once

logger = logging.getLogger(__name__)


def recycle_pages() -> None:
    """For the rest of this process."""
    root = Path(torch.__file__).parent
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    command = [*compiler, "-O2", "-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}"]
    links = [f"-L{root / 'lib'}", "-lc10"]
    if platform.system() != "Linux":
        logger.warning("steps are somewhat slower here: reusing tensors' pages needs Linux.")
        return
    try:
        compile_once(command, [Path(__file__).with_suffix(".cpp")], links).recycle_pages()
    except (subprocess.CalledProcessError, OSError, RuntimeError):
        logger.warning(
            "steps are somewhat slower here: reusing tensors' pages needs g++ 10 or later."
        )
