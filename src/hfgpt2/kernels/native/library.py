"""Compile the C sources once for each machine, and load them."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from hfgpt2.storage import atomic

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = ["-O2", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-shared", "-fPIC"]
_VECTOR_FLAGS = {
    "AVX2": ["-DLANES=8", "-mavx2", "-mfma", "-mtune=haswell"],
    "AVX512": ["-DLANES=16", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mfma"],
}
_BF16_FLAG = "-DAVX512_BF16"
DTYPES = (torch.float32, torch.bfloat16)


class Matrix(ctypes.Structure):
    """The View of views.h. The caller keeps its tensor alive. Without arguments it is none."""

    _fields_ = (
        ("at", ctypes.c_void_p),
        ("row_step", ctypes.c_long),
        ("column_step", ctypes.c_long),
        ("is_bf16", ctypes.c_long),
    )

    @classmethod
    def of(cls, tensor: Tensor) -> "Matrix":
        if not tensor.is_cpu or tensor.dtype not in DTYPES or tensor.ndim != 2:
            raise TypeError(f"expected a matrix of fp32 or bf16 on the CPU, not {tensor.type()}")
        return cls(tensor.data_ptr(), *tensor.stride(), tensor.dtype == torch.bfloat16)


def cache_path(identity: object, suffix: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hfgpt2" / "kernels"
    digest = hashlib.sha256(repr((identity, torch.__version__)).encode()).hexdigest()
    return folder / f"{digest[:16]}{suffix}"


def compile_once(command: list[str], sources: list[Path], links: list[str]) -> ctypes.CDLL:
    texts = [path.read_text() for path in sources]
    target = cache_path((command, platform.libc_ver(), texts), ".so")
    if not _is_whole(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        # Ranks may build at once. Each renames a whole file into place, so none needs a lock.
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            built = Path(scratch) / target.name
            units = [str(path) for path in sources if path.suffix != ".h"]
            subprocess.run(
                [*command, *units, *links, "-o", built], check=True, capture_output=True, text=True
            )
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())  # The loader ignores the end.
            atomic.put_in_place(built, target)
    return ctypes.CDLL(str(target))


def _is_whole(library: Path) -> bool:
    """Loading one that a power cut or a copy has cut off ends the process with SIGBUS."""
    content = library.read_bytes() if library.exists() else b""
    size = hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


def compile_c(sources: list[Path], vector_flags: list[str]) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC", "gcc")), *_FLAGS, *vector_flags]
    return compile_once(command, sources, ["-lm"])


def own_vector_flags() -> list[str]:
    return _VECTOR_FLAGS[torch.backends.cpu.get_cpu_capability()]


def build(vector_flags: list[str]) -> ctypes.CDLL:
    library = compile_c(_SOURCES, vector_flags)
    count, pointer = ctypes.c_long, ctypes.c_void_p
    library.matmul.argtypes = [*[count] * 3, *[Matrix] * 4, pointer, count]
    library.attention.argtypes = [pointer, count, pointer, count]
    library.gelu.argtypes = [count, *[Matrix] * 3, count]
    library.cross_entropy.argtypes = [*[count] * 3, Matrix, *[pointer] * 3, count]
    library.matmul_scratch_floats.argtypes = library.cross_entropy_scratch_floats.argtypes = [count]
    for name in ("matmul", "attention", "cross_entropy"):
        getattr(library, f"{name}_scratch_floats").restype = count
    return library


def has_bf16_instructions() -> bool:
    return "-mavx512f" in own_vector_flags() and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@cache
def load() -> ctypes.CDLL:
    return build([*own_vector_flags(), *[_BF16_FLAG] * has_bf16_instructions()])


@cache
def obstacle() -> str | None:
    """Why the C kernels cannot run here, or None if they can."""
    return obstacle_to(load)


def obstacle_to(loading: Callable[[], ctypes.CDLL]) -> str | None:
    if platform.system() != "Linux" or torch.backends.cpu.get_cpu_capability() not in _VECTOR_FLAGS:
        return "the C kernels need Linux and a processor with AVX2"
    try:
        loading()
    except subprocess.CalledProcessError as error:
        return f"the C kernels need gcc with OpenMP ({error.cmd[0]}: {error.stderr.strip()[:200]})"
    except (OSError, RuntimeError) as error:  # the latter: a user with no home folder
        return f"the C kernels need gcc and a cache folder to write to ({error})"
    return None
