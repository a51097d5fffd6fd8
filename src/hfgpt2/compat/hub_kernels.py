"""Transformers' kernels from the Hub, which its later versions turn on in `from_pretrained`.

At each change between `train()` and `eval()`, such a model sets the forward methods of its norms
and activations anew. That would remove ours, and on a GPU download code in the middle of a run.
"""

import logging

from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


def switch_off(model: PreTrainedModel) -> None:
    if not getattr(model, "use_kernels", False):
        return
    if any("_kernel_repo" in vars(module) for module in model.modules()):
        logger.warning("The model's kernels from the Hub give way to hfgpt2's own.")
    model.use_kernels = False
