"""All that a run's memory and speed depend on, as plain values that a search can vary."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

from hfgpt2.data.corpus import DEFAULT_BLOCK_SIZE, RowSizes
from hfgpt2.models.heads import Head
from hfgpt2.models.stages import stage_layers
from hfgpt2.planning.cluster import Cluster
from hfgpt2.planning.shape import Shape, Size, count, shape_of
from hfgpt2.settings.optimizers import MUON, state_bytes
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.sharding import Sharding
from hfgpt2.settings.task import DEFAULT_TASK
from hfgpt2.settings.zero_engine import keys_for_the_engine
from hfgpt2.tasks.base import task_named


@dataclass(frozen=True)
class Setup:
    shape: Shape
    cluster: Cluster
    length: int
    micro_batch: int
    accumulation: int = 1
    precision: str = "fp32"
    sharding: dict[str, Any] | None = None  # the JSON's zero_optimization; None without DeepSpeed
    checkpointing: str = "off"
    attention: str = "flash"
    fused_kernels: bool = True
    optim: str = "adamw_torch_fused"
    task: str = DEFAULT_TASK
    masked_share: float = 0.15
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    lora_drops: bool = False
    adds_tokens: bool = False  # which has LoRA train the whole embedding
    pipeline_stages: int = 1
    from_scratch: bool = False
    needs_logits: bool = False
    evaluates: bool = True
    own_eval_batch: int | None = None  # None follows the micro-batch
    saves_optimizer: bool = True
    keeps_engine: bool = False  # even where it shards nothing
    cuda_graphs: bool | None = False  # None, where they gain and fit
    compiled: bool = False  # but for ZeRO-3, whose hooks would split the blocks
    teacher_shape: Shape | None = None
    rows: RowSizes | None = None  # without them, each is `length` long and all of it is scored

    @property
    def on_cpu(self) -> bool:
        return self.cluster.card.is_cpu

    @cached_property
    def stage_layers(self) -> tuple[int, ...]:
        """The blocks of each pipeline stage; empty without a pipeline."""
        stages = self.pipeline_stages
        return _partition(self.shape, stages, self.length) if stages > 1 else ()

    @property
    def replicas(self) -> int:
        return self.cluster.devices // self.pipeline_stages

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.replicas

    @property
    def tokens(self) -> int:
        """Of the largest micro-batch."""
        return self.most_tokens(self.micro_batch)

    def most_tokens(self, rows: int) -> int:
        return self.rows.most_tokens(rows) if self.rows else rows * self.row_length

    def most_scored(self, rows: int) -> float:
        """The tokens at which the head runs."""
        return (
            self.rows.most_targets(rows)
            if self.rows
            else self.scored_share * rows * self.row_length
        )

    @property
    def row_length(self) -> int:
        return self.length * task_named(self.task).sequences_in_a_row

    @property
    def mean_length(self) -> float:
        return self.rows.mean_tokens if self.rows else self.row_length

    @property
    def scored_share(self) -> float:
        if self.rows:
            return self.rows.mean_targets / self.rows.mean_tokens
        return self.masked_share if self.head == Head.MASKED else 1

    @cached_property
    def zero(self) -> Sharding:
        return Sharding.of(self.sharding or {"stage": 0})

    @property
    def stage(self) -> int:
        return self.zero.stage

    @property
    def skips_engine(self) -> bool:
        """As settings/zero_engine.py decides it."""
        is_alone = not self.on_cpu and self.cluster.devices == 1
        shards_nothing = is_alone and self.stage in (1, 2) and not self.zero.offload_optimizer
        return shards_nothing and self.fused_kernels and not self.keeps_engine

    @property
    def has_engine(self) -> bool:
        return self.sharding is not None and not self.skips_engine

    @property
    def replays(self) -> bool:
        """Whether a CUDA graph is wanted, and training/engine/replay_trial.py would try one."""
        is_wanted = self.fused_kernels if self.cuda_graphs is None else self.cuda_graphs
        return is_wanted and not (
            self.on_cpu
            or self.has_stock_attention
            or self.shape.caps_logits
            or self.stage == 3
            or self.zero.offload_optimizer
            or self.pipeline_stages > 1
            or self.checkpointing == "full"
            or "lomo" in self.optim
            or "layerwise" in self.optim
        )

    def offload(self, what: str) -> dict[str, Any]:
        """The JSON's offload_optimizer or offload_param; empty if that is off."""
        block = getattr(self.zero, f"offload_{what}")
        return dict(vars(block)) if block else {}

    def zero_size(self, key: str) -> int:
        size = getattr(self.zero, key.removeprefix("stage3_"))
        return self.shape.width**2 if size is None else size

    @property
    def overlaps(self) -> bool:
        """Whether gradients are reduced during the backward pass."""
        if self.replays:
            return False
        if self.sharding is None:
            return True
        return bool(self.stage and self.zero.overlap_comm and not self.stage_layers)

    @property
    def compute_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def weight_bytes(self) -> int:
        """ZeRO casts the model. Without it, autocast copies each fp32 weight as it is used."""
        return self.compute_bytes if self.stage else 4

    @property
    def autocasts(self) -> bool:
        return self.compute_bytes < self.weight_bytes

    @property
    def head(self) -> Head:
        return task_named(self.task).head

    @property
    def has_fast_path(self) -> bool:
        return self.shape.family is not None and self.head == Head.CAUSAL

    @property
    def fits_pipeline(self) -> bool:
        is_plain = not (self.lora_rank or self.teacher_shape)
        return self.has_fast_path and task_named(self.task).fits_pipeline and is_plain

    @cached_property
    def teacher(self) -> "Setup | None":
        """As if it were trained in the student's place, with its weights in the run's precision."""
        if not self.teacher_shape:
            return None
        return replace(
            self,
            shape=self.teacher_shape,
            teacher_shape=None,
            sharding={"stage": 1},
            checkpointing="off",
            lora_rank=0,
            own_eval_batch=None,
            compiled=False,
        )

    @property
    def is_stock(self) -> bool:
        """Whether Transformers' own forward pass runs."""
        is_plain = self.attention in ("sdpa", "eager") and self.checkpointing != "selective"
        return not self.has_fast_path or (is_plain and not self.fused_kernels)

    @property
    def has_stock_attention(self) -> bool:
        return self.is_stock or (self.attention == "eager" and not self.shape.has_own_blocks)

    @property
    def is_fused(self) -> bool:
        """Whether GELU and dropout are ours, as they are in any masked model or classifier."""
        return self.fused_kernels and (self.has_fast_path or self.head != Head.CAUSAL)

    @property
    def fuses_layers(self) -> bool:
        """Whether RMS norms and gated activations are ours too."""
        return self.fused_kernels and self.has_fast_path

    @property
    def is_selective(self) -> bool:
        return self.checkpointing == "selective" and self.has_fast_path

    @property
    def remakes_activations(self) -> bool:
        """On Transformers' blocks, ZeRO-3's hooks hide from a layer how its input was made."""
        return self.is_selective and (self.stage < 3 or self.shape.has_own_blocks)

    @property
    def compiles(self) -> bool:
        return self.compiled and self.stage < 3

    @property
    def chunks_loss(self) -> bool:
        if self.teacher and not self.teacher.chunks_loss:
            return False
        return self.fuses_layers and not (self.needs_logits or self.shape.caps_logits)

    @property
    def adapters(self) -> list[Size]:
        """Of one block."""
        rank, matrices = self.lora_rank, self.shape.matrices_named(self.lora_targets)
        return [size for ins, outs in matrices for size in ((rank, ins), (outs, rank)) if rank]

    def shares(self) -> list["Share"]:
        layers = self.stage_layers or (self.shape.layers,)
        return [Share(self, index, blocks) for index, blocks in enumerate(layers)]


@dataclass(frozen=True)
class Share:
    """The part of the model that one pipeline stage runs; without a pipeline, all of it."""

    setup: Setup
    index: int
    layers: int

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.setup.pipeline_stages - 1

    @property
    def has_head(self) -> bool:
        """One that scores the vocabulary."""
        return self.is_last and self.setup.head != Head.CLASSIFIER

    @property
    def is_tied(self) -> bool:
        """Whether one weight here gets a gradient from both ends."""
        return self.is_first and self.has_head and self.setup.shape.tied

    @property
    def in_flight(self) -> int:
        """Micro-batches that have gone forward here and not yet backward."""
        return min(self.setup.accumulation, self.setup.pipeline_stages - self.index)

    def model_tensors(self) -> list[tuple[int, Size, bool]]:
        """How many there are of each size, and whether they are embeddings."""
        shape = self.setup.shape
        tensors = [(self.layers, size, False) for size in shape.block_tensors]
        if self.is_first:
            tensors += [(1, size, True) for size in (shape.embedding, *shape.input_tensors())]
        if self.has_head and not self.is_tied:
            tensors.append((1, shape.embedding, False))
        if self.is_last:
            tensors += [(1, size, False) for size in shape.output_tensors(self.setup.head)]
        return tensors

    def trained_tensors(self) -> list[tuple[int, Size, bool]]:
        if self.setup.lora_rank:
            grown = (int(self.setup.adds_tokens), self.setup.shape.embedding, True)
            return [grown, *((self.layers, size, False) for size in self.setup.adapters)]
        return self.model_tensors()

    @cached_property
    def trained(self) -> int:
        return sum(number * math.prod(size) for number, size, _ in self.trained_tensors())

    @cached_property
    def frozen(self) -> int:
        tensors = self.model_tensors() if self.setup.lora_rank else []
        return sum(number * math.prod(size) for number, size, _ in tensors)

    @cached_property
    def trained_count(self) -> int:
        """Of tensors, each of which costs the host a hook."""
        return sum(number for number, _, _ in self.trained_tensors())

    @cached_property
    def largest_trained(self) -> int:
        return max((math.prod(size) for n, size, _ in self.trained_tensors() if n), default=0)

    @property
    def state_bytes(self) -> int:
        """The optimizer's, before any sharding."""
        optim, matrices = self.setup.optim, self.setup.shape.block_matrices
        return sum(
            # Muon leaves a head to AdamW, as it does the embeddings.
            number
            * state_bytes(optim, size, size not in matrices if optim == MUON else is_embedding)
            for number, size, is_embedding in self.trained_tensors()
        )

    @cached_property
    def block_weights(self) -> int:
        return self.layers * count(self.setup.shape.block_matrices)


@cache
def _partition(shape: Shape, stages: int, length: int) -> tuple[int, ...]:
    sizes = SimpleNamespace(
        model_type=shape.kind,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads * shape.keys // shape.queries,
        head_dim=shape.queries // shape.heads,
        vocab_size=shape.vocabulary,
    )
    return tuple(stage_layers(sizes, stages, length))


def setup_of(settings: Settings, config: Any, cluster: Cluster) -> Setup | None:
    """None for a model whose config says too little."""
    if not (shape := shape_of(config)):
        return None
    if not task_named(settings.task.task).has_dropout:
        shape = replace(shape, attention_dropout=False, residual_dropout=False)
    trainer = settings.trainer
    length = min(settings.data.block_size or DEFAULT_BLOCK_SIZE, shape.positions or 2**62)
    has_eval_batch = "per_device_eval_batch_size" in settings.origins
    return Setup(
        shape,
        cluster,
        length,
        micro_batch=trainer.per_device_train_batch_size,
        accumulation=trainer.gradient_accumulation_steps,
        precision=settings.precision,
        sharding=settings.engine["zero_optimization"] if settings.engine else None,
        checkpointing=settings.kernels.checkpointing,
        attention=settings.kernels.attention,
        fused_kernels=settings.kernels.fused_kernels,
        optim=trainer.optim,
        task=settings.task.task,
        masked_share=settings.task.mlm_probability,
        lora_rank=settings.lora.lora_rank,
        lora_targets=tuple(settings.lora.targets),
        lora_drops=settings.lora.lora_dropout > 0,
        adds_tokens=bool(settings.model.add_tokens),
        pipeline_stages=settings.run.pipeline_stages,
        from_scratch=settings.model.from_scratch,
        needs_logits=trainer.label_smoothing_factor > 0,
        evaluates=trainer.do_eval,
        own_eval_batch=trainer.per_device_eval_batch_size if has_eval_batch else None,
        saves_optimizer=not settings.save.save_only_model,
        keeps_engine=settings.run.keep_deepspeed_engine
        or bool(settings.engine and keys_for_the_engine(settings.engine)),
        cuda_graphs=settings.kernels.cuda_graphs,
        compiled=bool(settings.kernels.torch_compile),
    )
