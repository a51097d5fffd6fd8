"""Describe this machine and measure its matmul ceiling, as JSON on standard output."""

import json
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F

CUDA = torch.cuda.is_available()


def ceiling(dtype: torch.dtype) -> dict:
    """The best FLOP/s of any back end, on a square product and on one of GPT-2's."""
    back_ends = {"torch.matmul": F.linear}
    if not CUDA and torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        back_ends["oneDNN"] = lambda x, weight: linear(x, weight, None, "none", [], "")
    side = 8192 if CUDA else 2048
    rates = []
    for rows, inner, columns in (side, side, side), (side, 768, 3072):
        x, weight = (
            torch.randn(count, inner, dtype=dtype, device="cuda" if CUDA else "cpu")
            for count in (rows, columns)
        )
        for name, multiply in list(back_ends.items()) * 6:
            start = time.perf_counter()
            for _ in range(repeats := 20 if CUDA else 1):
                result = multiply(x, weight)
            result[0, 0].item()  # waits for the device
            rates.append(
                (2 * rows * inner * columns * repeats / (time.perf_counter() - start), name)
            )
    return dict(zip(("flops", "back_end"), max(rates), strict=True))


def describe() -> dict:
    if CUDA:
        card = torch.cuda.get_device_properties(0)
        name, memory, has_bf16 = card.name, card.total_memory, card.major >= 8
    else:
        processor = Path("/proc/cpuinfo").read_text()
        model = re.search(r"model name\s*: (.*)", processor)
        name = f"{model[1] if model else platform.machine()}, threads: {torch.get_num_threads()}"
        memory, has_bf16 = psutil.virtual_memory().total, "bf16" in processor
    dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if has_bf16 else {})
    if CUDA and not has_bf16:
        dtypes["fp16"] = torch.float16
    return {
        "hardware": f"{'GPU' if CUDA else 'CPU'}: {name}, {memory / 2**30:.0f} GiB",
        "memory_gib": memory / 2**30,
        "versions": {name: version(name) for name in ("torch", "transformers", "deepspeed")},
        "ceilings": {name: ceiling(dtype) for name, dtype in dtypes.items()},
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
