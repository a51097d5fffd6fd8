"""Install hfgpt2 and its tested pins into .venv, keeping a CUDA PyTorch that is already there."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from typing import NoReturn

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


def run_logged(command: "list[str | Path]", log: Path) -> bool:
    with log.open("ab") as file:
        return subprocess.call(command, stdout=file, stderr=subprocess.STDOUT) == 0


def fail(log: Path, advice: str) -> NoReturn:
    sys.exit(f"{log.read_text(errors='replace')}\nThe installation failed. {advice}")


def add_pip(folder: Path, log: Path) -> None:
    """Colab's and Debian's Pythons come without ensurepip, but their own pip can do its job."""
    python = folder / "bin" / "python"
    ways: list[list[str | Path]] = [
        [python, "-m", "ensurepip", "--default-pip"],
        [sys.executable, "-m", "pip", "--python", python, "install", "pip"],
    ]
    if not any(run_logged(way, log) and (folder / "bin" / "pip").exists() for way in ways):
        fail(log, "This Python needs ensurepip (apt install python3-venv), or pip 22.3 or later.")


def install(folder: Path) -> None:
    log, pip = folder / "install.log", folder / "bin" / "pip"
    print(f"Installing into {folder}, which takes a few minutes. See {log}.", flush=True)
    log.unlink(missing_ok=True)
    if not pip.exists():
        venv.create(folder, symlinks=True)
        add_pip(folder, log)
    if not run_logged([pip, "install", *requirements(folder), "--editable", ROOT], log):
        fail(log, f"pip's output is above, and in {log}.")


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("hfgpt2 needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")
    if sys.platform == "win32":
        sys.exit("hfgpt2 needs Linux. Run `wsl --install` in PowerShell, and install it in WSL.")
    install(ROOT / ".venv")
