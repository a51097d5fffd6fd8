"""Before training, compare the chosen kernels with the stock model on this very device."""

import copy
import math
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, Qwen3Config

from hfgpt2.errors import RunError
from hfgpt2.kernels import attention
from hfgpt2.kernels.documents import Documents
from hfgpt2.kernels.matmul import product
from hfgpt2.kernels.trial import TOLERANCE as _TOLERANCE
from hfgpt2.kernels.trial import relative_error
from hfgpt2.models import families
from hfgpt2.models.fast import stand_in as small
from hfgpt2.models.fast.apply import apply_kernels
from hfgpt2.models.fast.choice import KernelChoice
from hfgpt2.models.fast.stand_in import LENGTH, VOCABULARY

_HEADS = 2
_MASK_ROWS = 32
_RATE_ROUNDING = 1 / 256  # flash kernels draw one byte for each weight


def check_against_stock(
    config: PreTrainedConfig,
    choice: KernelChoice,
    *,
    device: torch.device | str,
    dtype: torch.dtype,
) -> None:
    """Raise RunError unless loss and gradients agree on a small model with the same options."""
    if choice.stock:
        _check_library(choice, dtype)
        return
    device = torch.device(device)
    gpus = [device] if device.type == "cuda" else []
    if gpus:  # There the real blocks are compiled and compared, by `compile_check`.
        choice = replace(choice, compiled=False)
    with torch.random.fork_rng(gpus), torch.enable_grad():
        comparison = _Comparison(config, choice, device, dtype)
        if fault := comparison.fault(choice):
            raise RunError(
                f"The fast path ({choice.describe()}) does not match the stock model on {device}: "
                f"{fault}. Train with {_remedy(comparison, choice)}, and please report this."
            )
    if choice.compiled:
        # Having seen the stand-in's shapes, the compiler would treat the real ones as variable.
        torch.compiler.reset()


def _check_library(choice: KernelChoice, dtype: torch.dtype) -> None:
    """Of a stock model's layers, only the products may run on code compiled on this machine."""
    if choice.matmul == "torch":
        return
    values = torch.randn(LENGTH, VOCABULARY, generator=torch.Generator().manual_seed(0))
    left, right = values.to(dtype), values.flip(0).T.to(dtype)
    error = relative_error(
        product(left, right, choice.matmul).float(), left.float() @ right.float()
    )
    if not error <= _TOLERANCE[dtype]:
        raise RunError(
            f"The {choice.matmul} matmul is off by {error:.1%}. Train with --fused_kernels false, "
            "and please report this."
        )


def _remedy(comparison: "_Comparison", choice: KernelChoice) -> str:
    """The first single switch that mends the fault, or else all of them."""
    switches = {
        "--torch_compile false": replace(choice, compiled=False),
        "--attention sdpa": replace(choice, attention="sdpa"),
        "--attention eager": replace(choice, attention="eager"),
        "--checkpointing off": replace(choice, checkpointing="off"),
        "--fused_kernels false": replace(
            choice, fused_kernels=False, fused_loss=False, matmul="torch"
        ),
    }
    for switch, candidate in switches.items():
        if candidate != choice and not comparison.fault(candidate):
            return switch
    return "--attention eager --fused_kernels false --checkpointing off --torch_compile false"


class _Comparison:
    def __init__(
        self,
        config: PreTrainedConfig,
        choice: KernelChoice,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.device, self.dtype = device, dtype
        self.dropout = (
            0 if "attention" in choice.stock_parts else families.attention_dropout(config)
        )
        random = torch.Generator().manual_seed(0)
        model = small.stand_in(_listed(config), families.head_size(config), random)
        for weight in model.parameters():  # not the buffers: rotary frequencies need fp32
            weight.data = weight.data.to(dtype).float()
        self.model = model.to(device)
        batch = small.small_batch(choice.isolated, random)
        self.batch = {name: tensor.to(device) for name, tensor in batch.items()}
        self.expected = small.plain_outcome(copy.deepcopy(self.model), self.batch)

    def fault(self, choice: KernelChoice) -> str | None:
        model = copy.deepcopy(self.model)
        for weight in model.parameters():
            weight.data = weight.data.to(self.dtype)
        apply_kernels(model, choice)
        try:
            outcome = small.fused_outcome if choice.fused_loss else small.logits_outcome
            actual = outcome(model, self.batch)
            errors = {
                name: relative_error(actual[name], value) for name, value in self.expected.items()
            }
            if 0 < self.dropout < 1 and (fault := self._dropout_fault(choice)):
                return fault
        except Exception as error:  # a card that a kernel was not built for, or a changed API
            return f"it fails with {type(error).__name__}: {error}"
        for name, size in errors.items():
            if not size <= _TOLERANCE[self.dtype]:
                return f"{name} is off by {size:.1%}"
        return None

    def _dropout_fault(self, choice: KernelChoice) -> str | None:
        """At the run's own rate, since PyTorch picks its kernel by the rate. Masks differ from
        kernel to kernel, so check what holds for any mask.

        With equal scores, each value that a query sees reaches it with the same weight, or is
        dropped. Each of the first keys has a column of the values to itself, which shows its mask.
        """
        size, rate = min(choice.head_size, LENGTH // 2), self.dropout
        shape = (_MASK_ROWS, LENGTH, _HEADS, choice.head_size)
        zeros = torch.zeros(shape, device=self.device, dtype=self.dtype)
        values = zeros.clone()
        values[:, :size, :, :size] = torch.eye(size)[:, None]
        positions = torch.arange(LENGTH).repeat(_MASK_ROWS, 1)
        positions[:, -1] = 0  # a second document
        documents = Documents.of(zeros[:, :, 0, 0], positions if choice.isolated else None)
        options = attention.Options(1.0, dropout=rate)
        torch.manual_seed(0)
        kernel = attention.KERNELS[choice.attention]
        output = kernel(zeros, zeros, values.requires_grad_(), documents, options)
        seen = output[:, size:-1, :, :size].float()
        keys_seen = torch.arange(size + 1, LENGTH, device=self.device)[:, None, None]
        weights, dropped = seen.detach() * keys_seen, (seen == 0).float()
        # Only dropped places get a gradient, so the values get none unless the masks differ.
        (leaked,) = torch.autograd.grad(seen, values, dropped)
        leak = leaked[:, :size, :, :size].diagonal(0, 1, 3).float().sum()
        chance = 5 * math.sqrt(rate * (1 - rate) / dropped.numel()) + _RATE_ROUNDING
        deviations = {
            "rate": ((dropped.mean() - rate).abs(), chance),
            "scale": ((weights.amax() * (1 - rate) - 1).abs(), 0.03),
            "gradient": (leak / (dropped / keys_seen).sum().clamp(min=1e-9), 0.01),
        }
        for name, (deviation, allowed) in deviations.items():
            if not float(deviation) <= allowed:
                return f"the {name} of attention dropout is off by {float(deviation):.1%}"
        return None


def _listed(config: PreTrainedConfig) -> PreTrainedConfig:
    """The probe has seen to an unlisted architecture. Here a Qwen3 gives the kernels the same work,
    without the likes of experts, whose choice rounding can tip."""
    if families.family_of(config):
        return config
    return Qwen3Config(
        num_hidden_layers=2,
        head_dim=families.head_size(config),
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=families.key_value_heads(config),
        use_sliding_window=families.has_windows(config),
        max_window_layers=1,
    )
