"""How GradScaler hands its scale and its verdict to an optimizer that takes them itself."""

import torch
from torch import Tensor


class SkipsOnDevice(torch.optim.Optimizer):
    """For any other optimizer, GradScaler waits for the card to learn whether to call it."""

    _step_supports_amp_scaling = True

    @property
    def gradient_scale(self) -> Tensor | None:
        """What the gradients must still be divided by."""
        return getattr(self, "grad_scale", None)

    @property
    def overflowed(self) -> Tensor | None:
        """1.0 if this step must change nothing."""
        return getattr(self, "found_inf", None)
