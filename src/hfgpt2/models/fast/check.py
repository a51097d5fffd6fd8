"""Before training, compare the chosen kernels with the stock model on this very device."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from hfgpt2.errors import RunError
from hfgpt2.kernels import attention
from hfgpt2.kernels.documents import Documents
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.kernels.matmul import product
from hfgpt2.kernels.trial import TOLERANCE as _TOLERANCE
from hfgpt2.kernels.trial import relative_error
from hfgpt2.models.fast.apply import apply_kernels
from hfgpt2.models.fast.choice import DROPOUT_RATES, KernelChoice

# Several attention tiles, a ragged last one, and a vocabulary that needs padding.
_ROWS, _LENGTH, _HEADS, _VOCABULARY, _WINDOW, _SECOND_DOCUMENT = 2, 136, 2, 211, 48, 53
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
    values = torch.randn(_LENGTH, _VOCABULARY, generator=torch.Generator().manual_seed(0))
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
        self.dropout = getattr(config, DROPOUT_RATES[config.model_type][0])
        self.random = torch.Generator().manual_seed(0)
        self.model = _stand_in(config, self.random).to(dtype).to(device, torch.float32)
        batch = _batch(choice.isolated, self.random)
        self.batch = {name: tensor.to(device) for name, tensor in batch.items()}
        self.expected = _loss_and_gradients(copy.deepcopy(self.model), self.batch, False)

    def fault(self, choice: KernelChoice) -> str | None:
        model = copy.deepcopy(self.model).to(self.dtype)
        apply_kernels(model, choice)
        try:
            actual = _loss_and_gradients(model, self.batch, choice.fused_loss)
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
        size, rate = min(choice.head_size, _LENGTH // 2), self.dropout
        shape = (_MASK_ROWS, _LENGTH, _HEADS, choice.head_size)
        zeros = torch.zeros(shape, device=self.device, dtype=self.dtype)
        values = zeros.clone()
        values[:, :size, :, :size] = torch.eye(size)[:, None]
        positions = torch.arange(_LENGTH).repeat(_MASK_ROWS, 1)
        positions[:, -1] = 0  # a second document
        documents = Documents.of(zeros[:, :, 0, 0], positions if choice.isolated else None)
        options = attention.Options(1.0, dropout=rate)
        torch.manual_seed(0)
        kernel = attention.KERNELS[choice.attention]
        output = kernel(zeros, zeros, values.requires_grad_(), documents, options)
        seen = output[:, size:-1, :, :size].float()
        keys_seen = torch.arange(size + 1, _LENGTH, device=self.device)[:, None, None]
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


def _stand_in(config: PreTrainedConfig, random: torch.Generator) -> Any:
    """Two narrow layers with the real head size and options, and dropout off."""
    small = copy.deepcopy(config)
    width = _HEADS * (config.hidden_size // config.num_attention_heads)
    small.update(
        dict.fromkeys(DROPOUT_RATES[config.model_type], 0.0)
        | {"hidden_size": width, "num_attention_heads": _HEADS, "num_hidden_layers": 2}
        | {"vocab_size": _VOCABULARY, "max_position_embeddings": _LENGTH}
        | {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    )
    if config.model_type == "gpt2":
        small.update({"n_inner": None, "add_cross_attention": False})
    else:
        small.update({"intermediate_size": None, "attention_layers": ["global", "local"]})
        small.window_size = min(config.window_size, _WINDOW)
    # The class itself, because the Auto classes would shard the stand-in under ZeRO-3.
    model = MODEL_FOR_CAUSAL_LM_MAPPING[type(small)](small)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Larger than a real initialization, so that attention is far from uniform.
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(float(is_gain), 0.7 * width**-0.5, generator=random)
            if "q_proj" in name:
                # GPT-Neo does not scale its scores, and large ones round badly enough in bf16 to
                # come near the tolerance.
                weight.mul_((width / _HEADS) ** -0.5)
    return model.train()


def _batch(isolated: bool, random: torch.Generator) -> dict[str, Tensor]:
    input_ids = torch.randint(_VOCABULARY, (_ROWS, _LENGTH), generator=random)
    batch = {"input_ids": input_ids, "labels": input_ids.clone()}
    batch["labels"][0, -5:] = IGNORED
    if isolated:
        batch["position_ids"] = torch.arange(_LENGTH).repeat(_ROWS, 1)
        batch["position_ids"][-1, _SECOND_DOCUMENT:] -= _SECOND_DOCUMENT
    return batch


def _loss_and_gradients(model: Any, batch: dict[str, Tensor], fused: bool) -> dict[str, Tensor]:
    if fused:
        loss = model(**batch, use_cache=False).loss
    else:
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        logits = model(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1).float()
        loss = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten())
    scale = 1024  # keeps fp16 gradients from underflowing
    (loss * scale).backward()
    return {"the loss": loss.detach()} | {
        f"the gradient of {name}": weight.grad.float() / scale
        for name, weight in model.named_parameters()
    }
