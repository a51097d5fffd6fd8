"""Which optimizers there are, what they hold, and which of them ZeRO can shard."""

import importlib.util
import logging
import math
import re
from collections.abc import Mapping, Sequence

from hfgpt2.errors import UserError

logger = logging.getLogger(__name__)

# Choices of --optim that Trainer does not have.
MUON = "muon"
OWN_OPTIMIZERS: tuple[str, ...] = ("sm3", MUON)
_MUON_MOMENTUM = 0.95
# A rank orthogonalizes about this many elements together, which on a GPU saves launches.
MUON_BATCH_ELEMENTS = 2**24
# ZeRO hands the optimizer flat slices of many tensors, so it must treat each element alone.
_ELEMENTWISE = ("adamw_torch", "adamw_torch_fused", "sgd", "rmsprop")
_SHARDED = (*_ELEMENTWISE, MUON)  # ours finds its matrices in those slices
_EIGHT_BIT_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit")
# A checkpoint holds each weight's tensors and counters, which is all the state that these have.
_BUILT_IN = (*_ELEMENTWISE, "adafactor", "adagrad")
BITSANDBYTES = (
    *_EIGHT_BIT_ADAMW,
    *("paged_adamw_32bit", "lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"),
    *("ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"),
    *("rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"),
)
_STATELESS = ("lomo",)
_FLOATS_PER_WEIGHT = {"sgd": 0, "lomo": 0, "rmsprop": 1, "adagrad": 1}
# bitsandbytes scales blocks of this size, and leaves smaller tensors than that in 32 bits.
_EIGHT_BIT_BLOCK, _SMALLEST_IN_EIGHT_BITS = 256, 4096


def needs_whole_tensors(optim: str) -> bool:
    return optim not in _SHARDED


def check_optimizer(optim: str, stage: int | None, save_only_model: bool = False) -> None:
    """`stage` is the one that runs, and None without DeepSpeed."""
    if not save_only_model and optim not in (
        *_BUILT_IN,
        *OWN_OPTIMIZERS,
        *BITSANDBYTES,
        *_STATELESS,
    ):
        raise UserError(
            f"--optim {optim}: a checkpoint is not known to hold all of its state, so a stopped "
            f"run could not go on exactly. Use one of {', '.join((*_BUILT_IN, *OWN_OPTIMIZERS))}, "
            "or one of bitsandbytes', such as adamw_8bit. Or add --save_only_model, with which a "
            "resumed run starts the optimizer afresh."
        )
    if stage and needs_whole_tensors(optim):
        why = " (as stage 0 in 16 bits and a pipeline do too)" if stage == 1 else ""
        raise UserError(
            f"--optim {optim} needs whole tensors, and ZeRO stage {stage} gives it flat "
            f"slices{why}. Leave out --deepspeed (or give it none), which keeps the fast path and "
            f"--precision, or use one of {', '.join(_SHARDED)}."
        )


def muon_momentum(optim_args: str | None) -> float:
    if not optim_args:
        return _MUON_MOMENTUM
    if found := re.fullmatch(r"momentum=(0|0?\.\d+)", optim_args.replace(" ", "")):
        return float(found[1])
    raise UserError(
        f"--optim_args {optim_args}: Muon takes only a momentum from 0 up to, but below, 1. Write "
        "it like momentum=0.9."
    )


def check_muon(
    optim_args: str | None, sharding: Mapping[str, object], *, lora_rank: int, from_scratch: bool
) -> None:
    """`sharding` is the JSON's zero_optimization block; empty without DeepSpeed."""
    muon_momentum(optim_args)
    if lora_rank:
        raise UserError(
            "--optim muon trains the blocks' matrices, which --lora_rank freezes. Leave out one."
        )
    offload = sharding.get("offload_optimizer")
    offload = offload if isinstance(offload, Mapping) else {}
    for is_asked, key in (
        (offload.get("device") == "nvme", 'offload_optimizer to "nvme"'),
        # With these, DeepSpeed steps some of the weights with an Adam of its own.
        (offload.get("ratio", 1) not in (1, "auto"), "offload_optimizer.ratio"),
        (offload.get("super_offload"), "offload_optimizer.super_offload"),
        (sharding.get("zenflow") is not None, "zenflow"),
    ):
        if is_asked:
            raise UserError(
                f"--optim muon does not work with the ZeRO JSON's {key}. Use --deepspeed "
                "zero3_offload, or another --optim."
            )
    if not from_scratch:
        logger.warning(
            "--optim muon is meant for training from scratch. A model that AdamW pre-trained, as "
            "most are, usually fine-tunes worse with it."
        )


def check_installed(optim: str) -> None:
    if optim in BITSANDBYTES and not importlib.util.find_spec("bitsandbytes"):
        raise UserError(
            f"--optim {optim} needs bitsandbytes, the 8bit extra. Run `pip install bitsandbytes`, "
            "or use --optim adafactor, which holds less."
        )


def state_bytes(optim: str, shape: Sequence[int], is_embedding: bool = False) -> int:
    """What the optimizer keeps for one weight. One that is not known here counts as AdamW."""
    size = math.prod(shape)
    if optim == "sm3":
        return 4 * max(1, sum(shape))
    if optim == MUON and len(shape) == 2 and not is_embedding:
        return 4 * size
    if optim == "adafactor":
        return 4 * (math.prod(shape[:-2]) * sum(shape[-2:]) if len(shape) > 1 else size)
    # Trainer keeps the embeddings' state in 32 bits.
    if optim in _EIGHT_BIT_ADAMW and size >= _SMALLEST_IN_EIGHT_BITS and not is_embedding:
        return 2 * (size + 4 * math.ceil(size / _EIGHT_BIT_BLOCK))
    return 4 * size * _FLOATS_PER_WEIGHT.get(optim, 2)
