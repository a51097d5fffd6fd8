"""Find the parts of the fast path that change nothing for an architecture and its config.

Each is held against the stock code on a narrow model with all of the config's layers and options,
in fp32 on the CPU. `check.py` then tries the kernels themselves on the run's device.
"""

import copy
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from hfgpt2.kernels import trial
from hfgpt2.models import families
from hfgpt2.models.fast import forward as fast_forward
from hfgpt2.models.fast import stand_in as small
from hfgpt2.models.fast.choice import KernelChoice, Part
from hfgpt2.models.sources import quiet

_HEAD_SIZE = 16
_TOLERANCE = 1e-3
# Logits this large run into any cap.
_LOUD_HEAD = 1000


class Probe:
    """Building it raises where no part can be checked."""

    def __init__(self, config: PreTrainedConfig) -> None:
        has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
        if has_own_code or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise trial.Rejected("it brings code of its own")
        if config.get_text_config() is not config or not hasattr(config, "num_attention_heads"):
            raise trial.Rejected("it is no plain Transformer for text")
        self._random = torch.Generator().manual_seed(0)
        # Some configs tie other values to the head size, such as a list of rotary factors.
        if trial.objection(lambda: self._build(config, _HEAD_SIZE)):
            self._build(config, families.head_size(config))

    def _build(self, config: PreTrainedConfig, head_size: int) -> None:
        self._model = small.stand_in(config, head_size, self._random, all_layers=True).float()
        with quiet():
            trial.objection(lambda: self._model.set_attn_implementation("sdpa"))
        if self._model.base_model is self._model:
            raise trial.Rejected("its head cannot be told from its trunk")
        self._expect(small.small_batch(False, self._random))
        self._loss_objection = trial.objection(self._require_plain_head)

    def objections(self, choice: KernelChoice) -> dict[Part, str]:
        """For each part that the choice has and that must stay on stock code, the reason."""
        found: dict[Part, str] = {}
        if choice.fused_loss and self._loss_objection:
            found["loss"] = self._loss_objection
        parts: set[Part] = {"attention", "layers", "loss"}
        wanted = parts - set(choice.stock_parts) - set(found)
        if self._differs(choice, wanted):
            taken: set[Part] = set()
            if reason := self._differs(choice, taken):
                raise trial.Rejected(reason)
            for part in sorted(wanted, reverse=True):  # the loss first, which saves the most
                if reason := self._differs(choice, taken | {part}):
                    found[part] = reason
                else:
                    taken.add(part)
        return found

    def leaks(self, choice: KernelChoice) -> bool:
        """Whether packed documents come out otherwise than each would alone."""
        self._expect(small.small_batch(True, self._random))
        return bool(self._differs(choice, {"attention", "layers", "loss"} - {*choice.stock_parts}))

    def _expect(self, batch: dict[str, Tensor]) -> None:
        self._batch, self._expected = batch, small.plain_outcome(copy.deepcopy(self._model), batch)

    def _differs(self, choice: KernelChoice, parts: Collection[str]) -> str | None:
        left = tuple(part for part in ("attention", "layers") if part not in parts)
        choice = replace(
            choice,
            attention="sdpa",
            stock_parts=left,  # type: ignore[arg-type]
            fused_loss=choice.fused_loss and "loss" in parts,
            checkpointing="selective" if choice.checkpointing == "selective" else "off",
            matmul="torch",
            compiled=False,
        )

        def compare() -> None:
            fast_forward.install(model := copy.deepcopy(self._model), choice)
            outcome = small.fused_outcome if choice.fused_loss else small.logits_outcome
            trial.require_same(outcome(model, self._batch), self._expected, _TOLERANCE)

        return trial.objection(compare)

    @torch.no_grad()
    def _require_plain_head(self) -> None:
        model: PreTrainedModel = copy.deepcopy(self._model)
        head, ids = model.get_output_embeddings(), self._batch["input_ids"][:1, :8]
        if type(head) is not nn.Linear or head.bias is not None:
            raise trial.Rejected("its head has a bias, or is no single matrix")
        head.weight = nn.Parameter(head.weight * _LOUD_HEAD)
        output = model(input_ids=ids, use_cache=False)
        if getattr(output, "aux_loss", None) is not None:
            raise trial.Rejected("it adds its experts' loss")
        hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
        plain = head(hidden)
        if output.logits.shape != plain.shape or not torch.allclose(output.logits, plain):
            raise trial.Rejected("it caps or scales its logits")
