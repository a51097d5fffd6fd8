"""What one rank holds at each of the moments where a run can peak.

Each term is a tensor that hfgpt2, PyTorch or DeepSpeed allocates. Only the constants are measured.
"""

import math
import operator
from dataclasses import dataclass

from hfgpt2.planning import activations, allocators
from hfgpt2.planning.setup import Share
from hfgpt2.planning.shape import count
from hfgpt2.settings.optimizers import MUON, MUON_BATCH_ELEMENTS
from hfgpt2.storage.shards import SHARD_BYTES

MIB = 2**20
# Python and the libraries, as a run of a tiny model on the CPU has them.
_RUNTIME_BYTES, _DEEPSPEED_BYTES = 600 * MIB, 30 * MIB
# Not measured: what CUDA's libraries add on the host, and cuBLAS's workspaces on the card.
_CUDA_HOST_BYTES, _WORKSPACE_BYTES = 1024 * MIB, 64 * MIB
_STAGE_0_BUCKET = 500_000_000
_PIECE_ELEMENTS = 2**25  # as in training/engine/unsharded.py
_LOOKING_AHEAD = ("stage3_prefetch_bucket_size", "stage3_max_live_parameters")


@dataclass(frozen=True)
class Parts:
    """Bytes on the device, and beside them on the host."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    buffers: float = 0
    runtime: float = 0

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def total(self) -> float:
        return sum(vars(self).values())


_Pair = tuple[Parts, Parts]  # on the device, and on the host
_NOTHING = Parts()


class RankMemory:
    def __init__(self, share: Share) -> None:
        self.share, self.setup = share, share.setup
        setup = self.setup
        self.stage, self.size = 0 if setup.skips_engine else setup.stage, setup.weight_bytes
        self.replays = setup.replays
        # A graph's passes go by the engine's hooks, and add their gradients to a buffer.
        self.hooks = 0 if self.replays else self.stage
        self.trained, self.frozen = share.trained, share.frozen
        self.largest = share.largest_trained
        self.shards = setup.replicas if self.stage else 1
        self.own = self.trained / self.shards  # the weights that this rank updates
        self.states = share.state_bytes / self.shards
        self.accumulates = setup.accumulation > 1 and not self.replays
        self.offloads = bool(setup.offload("optimizer"))
        self.swaps = setup.offload("optimizer").get("device") == "nvme"
        self.bucket = setup.zero_size("reduce_bucket_size") if self.stage else 0
        # Stages 1 and 2 have theirs only in the backward pass, and two where it overlaps.
        self.buckets = (1 + setup.overlaps) * self.bucket * (self.hooks in (1, 2))
        # They copy their own gradients into one tensor, which is made when a bucket is first full.
        self.reserves_shard = not (self.offloads or allocators.spares_unwritten(setup))
        if setup.on_cpu:  # pages that are never written cost nothing
            self.bucket = min(self.bucket, self.trained)
            self.buckets = min(self.buckets, self.trained)
        # ZeRO-3 updates its shard a group at a time, and never splits a tensor's shard.
        group = setup.zero_size("sub_group_size") + self.largest / self.shards / 2
        self.group = min(self.own, group) if self.stage == 3 else self.own
        is_frozen = setup.lora_rank and not setup.adds_tokens
        self.embedding = 0 if is_frozen else math.prod(setup.shape.embedding)
        self.frozen_bytes: float = self.frozen * setup.compute_bytes
        if setup.autocasts and self.frozen:  # only the blocks' matrices are kept in 16 bits
            self.frozen_bytes = 4 * self.frozen - 2 * share.block_weights
        self.matrix = max(map(math.prod, setup.shape.block_matrices))
        self.padding = allocators.weight_padding(share)
        self.idle_heap = Parts(buffers=allocators.idle_heap(share))
        self.nvme_bytes = 0.0
        self._always = self._resident()

    def moments(self) -> list[tuple[str, Parts, Parts]]:
        """On the CPU the device is the host, so both get the sum."""
        setup = self.setup
        runtime = _RUNTIME_BYTES + _DEEPSPEED_BYTES * (setup.sharding is not None)
        always, always_host = self._always
        passing = {
            "the loss": self._loss(),
            "the start of the backward pass": self._backward_begins(),
            "the end of the backward pass": self._backward_ends(),
            "the optimizer step": self._step(),
            "saving": self._saving(),
        }
        if setup.teacher:
            teaching = Parts(activations=activations.evaluation_bytes(*setup.teacher.shares()))
            passing["the teacher's pass"] = teaching + self._gradients(complete=False), _NOTHING
        if self.replays and self.stage:
            passing["the exchange of gradients"] = self._exchange()
        if setup.evaluates:
            evaluating = Parts(activations=activations.evaluation_bytes(self.share))
            passing["evaluation"] = evaluating + self._gathered(), _NOTHING
        arriving, arriving_host = self._loading()
        pairs = {"loading": (arriving + self._teacher(), arriving_host)} | {
            name: (always + device, always_host + host) for name, (device, host) in passing.items()
        }
        if setup.on_cpu:
            sums = {name: a + b + Parts(runtime=runtime) for name, (a, b) in pairs.items()}
            return [(name, parts, parts) for name, parts in sums.items()]
        # A graph is captured on a stream of its own, which gets its own workspaces.
        workspace = Parts(buffers=_WORKSPACE_BYTES * (1 + self.replays))
        libraries = runtime + _CUDA_HOST_BYTES
        return [
            (name, device + workspace, host + Parts(runtime=libraries))
            for name, (device, host) in pairs.items()
        ]

    def graph_bytes(self) -> float:
        """What the card must hold if micro-batches are replayed. Between replays the graph's pool
        counts as free, but the optimizer cannot use it."""
        pool = max(device.total for device, _ in (self._loss(), self._backward_begins()))
        pool = max(pool, self._backward_ends()[0].total)
        beside = max(self._step()[0].total, self._exchange()[0].total)
        return self._always[0].total + 2 * _WORKSPACE_BYTES + pool + beside

    def _resident(self) -> _Pair:
        setup, size, own = self.setup, self.size, self.own
        weights, host = self.trained * size + self.frozen_bytes, _NOTHING
        weights /= self.shards if self.stage == 3 else 1
        if offload := setup.offload("param"):
            held = weights
            if offload["device"] == "nvme":
                largest = max(self.largest, math.prod(setup.shape.embedding)) / self.shards
                buffers = offload["buffer_count"] * largest + self.group
                held = min(weights, size * offload["max_in_cpu"])
                self.nvme_bytes, host = weights - held, Parts(buffers=size * buffers)
            weights, host = 0, host + Parts(weights=held)
        device = Parts(weights=weights, gradients=size * self.trained * self.replays)
        device += self._teacher()
        if setup.shape.kind == "gpt_neo":  # each layer has a square of booleans for its mask
            device += Parts(buffers=self.share.layers * (setup.shape.positions or 0) ** 2)
        if self.frozen and self.stage < 3:
            device += Parts(buffers=allocators.weight_padding(self.share, frozen=True))
        if not self.stage:
            is_ddp = setup.sharding is None and setup.replicas > 1
            padding = self.padding * (1 + self.states // (4 * self.trained))
            buffers = padding + 4 * self.trained * is_ddp
            masters = 4 * self.trained * (size == 2)
            return device + Parts(optimizer=self.states + masters, buffers=buffers), host

        is_own_master = self.stage == 3 and size == 4 and not self.offloads
        state = Parts(optimizer=self.states + 4 * own * (not is_own_master))
        if self.stage == 3:
            device += Parts(buffers=size * self.bucket)
            state += Parts(gradients=size * own)
        if not self.offloads:
            return device + state, host
        state += Parts(gradients=4 * own)
        if self.swaps:
            swapped = state.optimizer + 4 * own
            self.nvme_bytes += swapped
            groups = setup.offload("optimizer")["buffer_count"]
            state = Parts(gradients=size * own, buffers=4 * self.group * groups)
        elif self.stage < 3:
            device += Parts(buffers=size * self.largest)
            state += Parts(gradients=size * own * self.accumulates)
            state += Parts(buffers=size * (own + self.largest))
        return device, host + state

    def _teacher(self) -> Parts:
        """It is loaded first, and is whole on each rank."""
        if not self.setup.teacher:
            return _NOTHING
        (whole,) = self.setup.teacher.shares()
        padding = allocators.weight_padding(whole)
        return Parts(weights=self.setup.compute_bytes * whole.trained, buffers=padding)

    def _loading(self) -> _Pair:
        """The model arrives in fp32, and those values are held until the master weights exist."""
        frozen = self.frozen_bytes
        whole = Parts(buffers=2 * 4 * math.prod(self.setup.shape.embedding))
        if self.stage < 3:
            host = Parts(weights=4 * self.trained + frozen)
            if self.size == 4 or self.frozen:
                return _NOTHING, host + whole
            if not self.stage:  # each weight moves to the card, and is cast there
                return Parts(weights=2 * self.trained, optimizer=4 * self.trained), host + whole
            if not self.setup.on_cpu:  # it is cast before it moves to the card
                host += Parts(weights=2 * self.trained)
            master = Parts(optimizer=4 * self.own, buffers=4 * self.own)
            if self.offloads:
                return Parts(weights=2 * self.trained), host + master
            return Parts(weights=2 * self.trained) + master, host
        shards = Parts(weights=4 * self.own + frozen / self.shards)
        if self.setup.offload("param").get("device") == "nvme":
            shards = _NOTHING
        return (whole, shards) if self.setup.offload("param") else (shards + whole, shards)

    def _casts(self) -> Parts:
        """Autocast's 16-bit weights, which live as long as autograd keeps them."""
        setup, share = self.setup, self.share
        if not setup.autocasts or setup.lora_rank:
            return _NOTHING
        blocks = share.block_weights / (share.layers if setup.checkpointing == "full" else 1)
        return Parts(buffers=2 * (blocks + self._head_gradient() * (not setup.chunks_loss)))

    def _gathered(self) -> Parts:
        """Weights that ZeRO-3 has gathered, and keeps for their next use."""
        setup = self.setup
        is_local = self.shards == 1 and (setup.on_cpu or not setup.offload("param"))
        if self.stage < 3 or is_local:
            return _NOTHING
        ahead = min(map(setup.zero_size, _LOOKING_AHEAD))
        # The way to a weight's use in the backward pass goes through the later layers twice.
        live = setup.zero_size("stage3_max_reuse_distance") / 2 + ahead
        if setup.offload("param").get("device") == "nvme":
            live = ahead = 0
        live = max(live, math.prod(setup.shape.embedding) + ahead)
        return Parts(buffers=self.size * min(self.trained + self.frozen, live))

    def _gradients(self, *, complete: bool) -> Parts:
        """Of earlier micro-batches and, once its backward pass is complete, of this one."""
        size, own = self.size, self.own
        if self.hooks == 3 or (self.hooks == 2 and self.offloads):
            return _NOTHING
        if self.hooks == 2:
            return Parts(gradients=size * self._held() * (self.accumulates + complete))
        whole = (size * self.trained + self.padding) * (self.accumulates or complete)
        # Without overlap, stage 1 has the whole before it copies any.
        copied = self.hooks == 1 and complete and self.reserves_shard and not self.setup.overlaps
        return Parts(gradients=whole + size * own * copied)

    def _held(self) -> float:
        """A rank keeps the whole gradient of any tensor that reaches into its shard."""
        return max(self.own, self.largest)

    def _reduction(self) -> float:
        """The flat copy of what is being reduced or, after it, the fp64 copy for an offloaded
        gradient's norm."""
        if not self.stage:
            return 4 * min(self.trained, _STAGE_0_BUCKET) * self.setup.has_engine
        flat = self.size * min(self.trained, max(self.bucket, self.largest))
        return max(flat, self._norm() * self.offloads)

    def _norm(self) -> float:
        """A gradient's norm is taken on an fp64 copy of this rank's part."""
        return 8 * min(self.own, self.largest / (self.shards if self.stage == 3 else 1))

    def _head_gradient(self) -> float:
        return self.embedding * self.share.has_head

    def _forward(self) -> Parts:
        kept = self.share.in_flight * activations.kept_bytes(self.share)
        waste = allocators.activation_waste(self.share)
        waste += allocators.idle_gradients(self.share) * (not self.accumulates)
        own = Parts(activations=kept, buffers=waste)
        return own + self._casts() + self._gathered() + self._gradients(complete=False)

    def _loss(self) -> _Pair:
        setup = self.setup
        head = activations.head_bytes(self.share, setup.tokens, learning=True)
        head += activations.teaching_bytes(setup)
        # The chunked loss sums the head's gradient in fp32 as it goes.
        early = 4 * self._head_gradient() * setup.chunks_loss
        return self._forward() + Parts(activations=head, gradients=early), _NOTHING

    def _backward_begins(self) -> _Pair:
        working = Parts(
            activations=activations.working_bytes(self.setup),
            gradients=self.size * self._head_gradient(),
            buffers=self.size * self.buckets,
        )
        begun = self._forward() + working
        if self.reserves_shard and (self.hooks == 2 or (self.hooks == 1 and self.setup.overlaps)):
            reserved = Parts(gradients=self.size * self._held(), activations=-self._first_freed())
            begun += reserved if reserved.total > 0 else _NOTHING
        return begun, _NOTHING

    def _first_freed(self) -> float:
        """The activations of the blocks whose gradients fill the first bucket."""
        share = self.share
        room = max(0, self.bucket - self._head_gradient() * (not share.is_tied))
        each = count(self.setup.adapters or self.setup.shape.block_matrices)
        blocks = min(share.layers, room // each)
        return activations.kept_bytes(share) * blocks / max(1, share.layers)

    def _backward_ends(self) -> _Pair:
        setup, share = self.setup, self.share
        waiting = (share.in_flight - 1) * activations.kept_bytes(share)
        # The first block's pass, or then the embedding's gradient, with the head's and their sum.
        first_block = activations.working_bytes(setup)
        if setup.checkpointing != "full":
            first_block += setup.tokens * activations.block_bytes(setup)
        ends = self.embedding * self.size * share.is_first
        is_counted = self.hooks < 2 and not self.accumulates
        block = Parts(activations=first_block, gradients=ends * (share.is_tied - is_counted))
        # The sum is made in place where autograd has itself made the head's, by a cast.
        tied = 2 if setup.chunks_loss and self.size == 2 else 3
        embedding = Parts(gradients=ends * ((tied if share.is_tied else 1) - is_counted))
        if self._gathered().total:
            embedding += Parts(buffers=ends)
        reduced = 0 if self.replays else self._reduction()
        reducing = Parts(gradients=ends * (not is_counted), buffers=reduced)
        most = max(block, embedding, reducing, key=lambda parts: parts.total)
        beside = Parts(activations=waiting, buffers=self.size * self.buckets) + self.idle_heap
        return most + beside + self._gradients(complete=True), _NOTHING

    def _exchange(self) -> _Pair:
        """The engine is given the sums of a step's graphs."""
        if not self.stage:
            return _NOTHING, _NOTHING
        buckets = self.size * self.bucket * (1 + self.setup.zero.overlap_comm)
        held = self.size * self._held()
        return Parts(gradients=held, buffers=buckets + self._reduction()), _NOTHING

    def _step(self) -> _Pair:
        setup, size, own = self.setup, self.size, self.own
        on_host = setup.on_cpu or self.offloads
        scratch = 0.0
        if setup.optim in ("adamw_torch", "rmsprop"):
            # PyTorch goes through the tensors in turn on the CPU, and all at once on a GPU.
            each = self.group if self.stage else self.largest
            scratch = 8 * each if on_host else 4 * self.group
        elif "8bit" in setup.optim and on_host:
            # bitsandbytes makes three fp32 tensors for an embedding, whose state it keeps in
            # fp32, and two more for a weight whose state it must unpack.
            scratch = max(12 * self.largest, 20 * min(self.matrix, self.largest))
        elif setup.optim == MUON:
            # On the device, whatever is offloaded: a batch of directions, and for about half of
            # them, which have one shape, a stack and two stages of its iteration.
            batch = min(self.share.block_weights, MUON_BATCH_ELEMENTS + self.matrix)
            scratch = batch * (4 + (4 + 2 * setup.compute_bytes) / 2)
            if self.offloads:
                return Parts(buffers=scratch) + self.idle_heap, _NOTHING
        if self.offloads:
            return self.idle_heap, Parts(buffers=scratch)
        if not self.stage:
            gradients = (size * own + self.padding) * (not self.replays)
            if size == 2:  # they are widened and applied a piece at a time
                piece = 4 * min(own, max(_PIECE_ELEMENTS, self.largest))
                scratch = piece * (1 + bool(scratch))
            return Parts(gradients=gradients, buffers=scratch) + self.idle_heap, _NOTHING
        held = 0 if self.stage == 3 else size * self._held()
        # The gradients are made flat and then fp32.
        flat = (4 + 2 * (size == 2)) * self.group
        most = max(held + max(flat, self._norm()), 4 * self.group + scratch)
        return Parts(gradients=held, buffers=most - held) + self.idle_heap, _NOTHING

    def _saving(self) -> _Pair:
        """One file's tensors wait on the host, while ZeRO puts the next beside the last."""
        setup, largest = self.setup, 4 * self.largest
        held = min(max(SHARD_BYTES, largest), max(4 * self.trained, self.states * self.shards))
        copies = 2 * bool(self.stage) + (self.stage == 3 and setup.on_cpu)  # Gloo makes a third
        gathered: float = copies * largest
        if setup.on_cpu and setup.shape.tied and self.embedding:
            # The embedding comes first, so it is never gathered beside a full file.
            gathered = max(largest + gathered - held, copies * 4 * self.matrix)
        kept = self._gathered() if setup.evaluates else _NOTHING
        return Parts(buffers=gathered) + kept + self.idle_heap, Parts(buffers=held)
