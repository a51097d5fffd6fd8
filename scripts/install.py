"""Install hfgpt2 and its tested pins into .venv, keeping a CUDA PyTorch that is already there."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_TORCH, TOO_NEW_TORCH = "2.11", "2.15"


def cuda_torch_folder() -> "Path | None":
    """Where this Python has a CUDA build that hfgpt2 supports."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.version.cuda:
        return None
    # Development builds, as in NVIDIA's containers, count as the release that they lead to.
    if not f"{OLDEST_TORCH}.0.dev0" <= torch.__version__ < f"{TOO_NEW_TORCH}.0.dev0":
        print(f"torch {torch.__version__} is not supported: .venv gets its own.")
        return None
    print(f"Keeping torch {torch.__version__} for CUDA {torch.version.cuda}.")
    return Path(torch.__file__).parents[1]


def requirements(folder: Path) -> list[str]:
    """The pins. A kept PyTorch is linked into the new environment and leaves its pin out, and
    that of Triton, of which it has its own."""
    pins = [
        line
        for name in ("requirements.txt", "requirements-dev.txt")
        for line in (ROOT / name).read_text().splitlines()
        if line and not line.startswith("#")
    ]
    if not (kept := cuda_torch_folder()):
        return pins
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    if kept != packages:
        (packages / "kept-torch.pth").write_text(f"{kept}\n")
    return [pin for pin in pins if not pin.startswith(("torch==", "triton=="))]


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("hfgpt2 needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")
    folder = ROOT / ".venv"
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, symlinks=True, with_pip=True)
    install = [folder / "bin" / "pip", "install", *requirements(folder), "--editable", ROOT]
    sys.exit(subprocess.call(install))
