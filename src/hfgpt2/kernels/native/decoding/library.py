"""The decoding library, and the structures that its headers declare."""

import ctypes
from ctypes import c_double, c_long, c_void_p
from functools import cache
from pathlib import Path

from hfgpt2.kernels.native import library

_FOLDER = Path(__file__).parent
_SOURCES = [*sorted(_FOLDER.glob("*.[ch]")), _FOLDER.parent / "vectors.h"]


def _fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Linear(ctypes.Structure):
    _fields_ = _fields((c_void_p, "weights bias"), (c_long, "format depth columns"))


class Work(ctypes.Structure):
    _fields_ = _fields((c_void_p, "hidden normed attended wide rounded scales"), (c_long, "step"))


class Norm(ctypes.Structure):
    _fields_ = _fields((c_void_p, "gain bias"), (c_double, "epsilon"))


class Block(ctypes.Structure):
    _fields_ = _fields(
        (Norm, "attention_norm mlp_norm"),
        (Linear, "query_key_value projection up down"),
        (c_long, "window"),
        (c_double, "scale"),
    )


class Trunk(ctypes.Structure):
    _fields_ = _fields(
        (ctypes.POINTER(Block), "blocks"), (Norm, "final_norm"), (c_long, "layers heads width")
    )


class Span(ctypes.Structure):
    _fields_ = _fields((c_void_p, "cache"), (c_long, "capacity position row count"))


class Head(ctypes.Structure):
    _fields_ = _fields(
        (Linear, "coarse fine"),
        (c_void_p, "outliers mean weights errors norms"),
        (c_long, "rescored"),
    )


def build(vector_flags: list[str]) -> ctypes.CDLL:
    code = library.compile_c(_SOURCES, vector_flags)
    trunk, span, head, work = map(ctypes.POINTER, (Trunk, Span, Head, Work))
    code.run_blocks.argtypes = [trunk, span, c_long, work, c_long]
    code.run_head.argtypes = [head, c_long, c_long, c_void_p, c_long, work, c_long]
    linear = ctypes.POINTER(Linear)
    code.round_weights.argtypes = [linear, c_void_p, c_long, c_long, c_void_p, c_long]
    code.panel_bytes.argtypes = [c_long, c_long]
    code.cache_floats.argtypes = [trunk, c_long]
    code.prefer_huge_pages.argtypes = [c_void_p, c_long]
    code.cache_floats.restype = code.panel_columns.restype = code.panel_bytes.restype = c_long
    return code


@cache
def load() -> ctypes.CDLL:
    flags = library.own_vector_flags()
    has_vnni = "-mavx512f" in flags and "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    return build([*flags, "-mavx512vnni"] if has_vnni else flags)


@cache
def obstacle() -> str | None:
    """Why the decoder cannot run here, or None if it can."""
    return library.obstacle_to(load)
