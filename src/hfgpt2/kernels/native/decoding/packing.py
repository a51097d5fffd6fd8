"""Copy weights into the order in which the decoder reads them."""

import ctypes
from collections.abc import Iterable
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hfgpt2.kernels.native.decoding.library import Head, Linear, Norm

_OUTPUTS_AT_ONCE = 512  # whole panels, and few enough to keep the copies small
_SLAB_BYTES = 64 << 20
_RESCORED = 64  # more than the default --top_k
# INT8's blocks keep two more bits. A frequent token meets the same rounding errors each time, so
# with 8 bits, even in groups of 32, GPT-2's perplexity on short lines moves by 1% or so.
_INT10 = 3


class Format(IntEnum):
    """As in linear.h."""

    FP32 = 0
    BF16 = 1
    INT8 = 2

    @property
    def dtype(self) -> torch.dtype:
        return (torch.float32, torch.bfloat16, torch.int8)[self]


def round_up(count: int, step: int) -> int:
    return count + -count % step


def rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers up to 127, and the unit of each output's. Kept for released callers."""
    units = (weight.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)
    return (weight / units).round_(), units


class Packer:
    """Owns the memory that its structures point to."""

    def __init__(self, code: ctypes.CDLL) -> None:
        self._code = code
        self._held: list[Tensor] = []
        self._slab = torch.empty(0, dtype=torch.uint8)
        self.panel: int = code.panel_columns()
        self.packed_bytes = 0

    def huge(self, count: int, dtype: torch.dtype) -> Tensor:
        memory = torch.empty(count, dtype=dtype)
        self._code.prefer_huge_pages(memory.data_ptr(), memory.nbytes)
        return memory

    def hold(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
        self._held.append(tensor.to(dtype).contiguous())
        return self._held[-1].data_ptr()

    def norm(self, layer: nn.LayerNorm) -> Norm:
        return Norm(self.hold(layer.weight), self.hold(layer.bias), layer.eps)

    def linear(self, weight: Tensor, bias: Tensor | None, form: Format) -> Linear:
        """`weight` is [outputs, inputs]."""
        if form is Format.INT8:
            layer, _ = self._round(weight.split(_OUTPUTS_AT_ONCE), weight.shape, _INT10)
        else:
            layer = self._reorder(weight, form)
        if bias is not None:
            layer.bias = self.hold(F.pad(bias, (0, -len(bias) % self.panel)))
        return layer

    def head(self, weight: Tensor, outliers: Tensor, *, exact: bool) -> Head:
        """See head.h. `outliers` are the inputs that are not to meet rounded weights."""
        weight = weight.float()
        mean = weight.mean(0).index_fill_(0, outliers, 0)
        parts = (
            (part - mean).index_fill_(1, outliers, 0) for part in weight.split(_OUTPUTS_AT_ONCE)
        )
        coarse, errors = self._round(parts, weight.shape, Format.INT8)
        return Head(
            coarse=coarse,
            fine=self.linear(F.pad(weight[:, outliers], (0, 1), value=1), None, Format.FP32),
            outliers=self.hold(outliers, torch.int64),
            mean=self.hold(mean),
            weights=self.hold(weight),
            errors=self.hold(errors),
            norms=self.hold(weight.norm(dim=1) + mean.norm()),
            rescored=0 if exact else _RESCORED,
        )

    def _reorder(self, weight: Tensor, form: Format) -> Linear:
        (outputs, inputs), panel = weight.shape, self.panel
        packed = self._take(round_up(outputs, panel) * inputs, form.dtype)
        targets = packed.split(_OUTPUTS_AT_ONCE * inputs)
        for part, target in zip(weight.split(_OUTPUTS_AT_ONCE), targets, strict=True):
            if missing := -len(part) % panel:
                part = F.pad(part, (0, 0, 0, missing))
            if form is Format.BF16:  # A word holds an output from each half of the panel.
                ordered = part.reshape(-1, 2, panel // 2, inputs).permute(0, 3, 2, 1)
            else:
                ordered = part.reshape(-1, panel, inputs).transpose(1, 2)
            target.view(ordered.shape).copy_(ordered)
        return Linear(packed.data_ptr(), None, form, inputs, outputs)

    def _round(
        self, parts: Iterable[Tensor], shape: torch.Size, form: int
    ) -> tuple[Linear, Tensor]:
        """Also gives the norm of each output's rounding error."""
        outputs, inputs = shape
        squares = torch.empty(round_up(outputs, self.panel), dtype=torch.float32)
        panels = len(squares) // self.panel
        packed = self._take(panels * self._code.panel_bytes(form, inputs), torch.uint8)
        targets = packed.view(panels, -1).split(_OUTPUTS_AT_ONCE // self.panel)
        for part, target, own in zip(parts, targets, squares.split(_OUTPUTS_AT_ONCE), strict=True):
            part, room = part.float(), Linear(target.data_ptr(), None, form, inputs, len(part))
            self._code.round_weights(
                room, part.data_ptr(), *part.stride(), own.data_ptr(), torch.get_num_threads()
            )
        return Linear(packed.data_ptr(), None, form, inputs, outputs), squares.sqrt_()

    def _take(self, count: int, dtype: torch.dtype) -> Tensor:
        """Matrices share slabs: alone, many would not fill a huge page."""
        size = count * dtype.itemsize
        if len(self._slab) < size:
            self._slab = self.huge(max(size, _SLAB_BYTES), torch.uint8)
            self._held.append(self._slab)
        taken, self._slab = self._slab[:size], self._slab[round_up(size, 64) :]
        self.packed_bytes += size
        return taken.view(dtype)
