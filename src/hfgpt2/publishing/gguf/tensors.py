"""Write a GGUF file's weights as they arrive, in any order and a few rows at a time."""

import math
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, LlamaFileType

from hfgpt2.errors import UserError
from hfgpt2.publishing.gguf.architecture import Slot

_VALUES_AT_ONCE = 1 << 20  # Quantizing makes several copies.
_FLOAT16_MAX = torch.finfo(torch.float16).max


class Precision(NamedTuple):
    of_matrices: GGMLQuantizationType
    of_file: LlamaFileType
    largest: float = math.inf


FLOATS = {
    torch.float32: Precision(GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    torch.float16: Precision(GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16, _FLOAT16_MAX),
    torch.bfloat16: Precision(GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}
INT8 = Precision(GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0, 127 * _FLOAT16_MAX)


def _precision_of(slot: Slot, chosen: Precision) -> Precision:
    if not slot.is_matrix:
        return FLOATS[torch.float32]
    return FLOATS[torch.float16] if slot.needs_floats and chosen == INT8 else chosen


class TensorFile:
    def __init__(self, slots: Iterable[Slot], precision: Precision) -> None:
        self._precision = precision
        self._types = {slot: _precision_of(slot, precision).of_matrices for slot in slots}
        for slot, kind in self._types.items():
            group, _ = gguf.GGML_QUANT_SIZES[kind]
            if slot.shape[-1] % group:
                raise UserError(
                    f"--quantize int8: {kind.name} needs widths that are multiples of {group}, and "
                    f"{slot.name} is {slot.shape[-1]} wide. Use --dtype float16 instead."
                )

    def write(
        self, path: Path, writer: gguf.GGUFWriter, weights: Iterable[tuple[Slot, torch.Tensor]]
    ) -> None:
        """`writer` holds the rest of the header. There must be a weight for every slot."""
        writer.add_file_type(self._precision.of_file)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        offsets, size = {}, 0
        for slot, kind in self._types.items():
            length = math.prod(gguf.quant_shape_to_byte_shape(slot.shape, kind))
            writer.add_tensor_info(slot.name, slot.shape, np.dtype(np.float32), length, kind)
            offsets[slot], size = size, size + writer.ggml_pad(length, writer.data_alignment)
        with closing(writer):
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The writer itself would need them in the order of the header, or all in memory.
        start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
        with path.open("r+b") as file:
            for slot, weight in weights:
                file.seek(start + offsets.pop(slot))
                for rows in slot.arranged(weight).split(max(_VALUES_AT_ONCE // slot.shape[-1], 1)):
                    file.write(self._encoded(slot, rows).tobytes())
            assert not offsets, "a missing weight would be read as zeros"
            file.truncate(start + size)

    def _encoded(self, slot: Slot, rows: torch.Tensor) -> np.ndarray:
        kind, rows = self._types[slot], rows.detach().float().contiguous()
        if rows.abs().max() > _precision_of(slot, self._precision).largest:
            raise UserError(
                f"{slot.name} has values too large for {kind.name}. Use --dtype float32 instead."
            )
        return gguf.quantize(rows.numpy(), kind)
