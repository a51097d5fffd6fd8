"""A plan in words, as a table, and as JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from hfgpt2.planning.cards import GIB
from hfgpt2.planning.memory import checkpoint_bytes
from hfgpt2.planning.search import Plan
from hfgpt2.planning.setup import Setup
from hfgpt2.wording import counted


@dataclass(frozen=True)
class Report:
    given: Plan
    recommended: Plan | None
    flags: list[str]
    command: str | None
    others: list[tuple[str, Plan]]  # what would be faster still or, if nothing fits, what would
    steps: int | None
    budget_seconds: float | None

    def as_json(self) -> dict[str, Any]:
        setup, cluster = self.given.setup, self.given.setup.cluster
        best = self.recommended
        others = [{"change": text, **self._figures(plan)} for text, plan in self.others]
        return {
            **self._figures(self.given),
            "parameters": setup.shape.parameters(setup.head),
            "rough": not setup.shape.is_known,
            "hardware": {
                "card": cluster.card.name,
                "nodes": cluster.nodes,
                "devices_per_node": cluster.per_node,
                "card_bytes": _whole(cluster.card_bytes),
                "host_bytes": _whole(cluster.host_bytes),
                "room_bytes": _whole(cluster.device_room),
                "bf16": cluster.machine.has_bf16,
                "flash_attention": cluster.card.has_flash_attention,
            },
            "recommended": best
            and {**self._figures(best), "flags": self.flags, "command": self.command},
            "tips": others if best else [],
            "remedies": [] if best else others,
        }

    def _figures(self, plan: Plan) -> dict[str, Any]:
        setup, memory, speed = plan.setup, plan.memory, plan.speed
        return {
            "peak_bytes": memory.peak_bytes,
            "fits": plan.fits,
            "peak_at": memory.moment,
            "parts_bytes": {name: round(part) for name, part in asdict(memory.parts).items()},
            "host_bytes": round(memory.host_bytes),
            "nvme_bytes": round(memory.nvme_bytes),
            "checkpoint_bytes": checkpoint_bytes(setup),
            "sent_bytes_per_step": round(speed.sent_bytes),
            "estimated_communication_seconds": speed.communication_seconds,
            "estimated_host_seconds": speed.host_seconds,
            "estimated_step_seconds": speed.step_seconds,
            "estimated_tokens_per_second": speed.tokens_per_second,
            "estimated_total_seconds": self._total_seconds(plan),
            "deepspeed_engine": setup.has_engine,
            "cuda_graph": plan.replays,
            "pipeline_idle_share": speed.idle_share,
            "pipeline_layers": list(setup.stage_layers),
            "pipeline_peak_bytes": [round(b) for b in memory.stage_bytes if setup.stage_layers],
            "settings": {
                "zero_optimization": setup.sharding,
                "checkpointing": setup.checkpointing,
                "precision": setup.precision,
                "block_size": setup.length,
                "per_device_train_batch_size": setup.micro_batch,
                "gradient_accumulation_steps": setup.accumulation,
                "global_batch": setup.global_batch,
            },
        }

    def _total_seconds(self, plan: Plan) -> float | None:
        by_steps = self.steps and self.steps * plan.speed.step_seconds
        return min(filter(None, (by_steps, self.budget_seconds)), default=None)

    def as_text(self) -> str:
        plans = {"As given": self.given}
        if self.recommended and self.flags:
            plans["Recommended"] = self.recommended
        columns = [self._column(plan) for plan in plans.values()]
        labels = [label for label in columns[0] if any(column[label] for column in columns)]
        rows = [["", *plans], *([label, *(c[label] or "-" for c in columns)] for label in labels)]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        table = [
            "   ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for label, *cells in rows
        ]
        return "\n".join([*_heading(self.given.setup), "", *table, "", *self._verdict()])

    def _column(self, plan: Plan) -> dict[str, str]:
        setup, memory, speed = plan.setup, plan.memory, plan.speed
        is_pipeline, total = bool(setup.stage_layers), self._total_seconds(plan)
        steps = total and max(1, round(total / speed.step_seconds))
        length = counted(steps or 0, "step")
        return {
            "ZeRO": _sharding(setup),
            "checkpointing": setup.checkpointing,
            "micro-batch x accumulation": f"{setup.micro_batch} x {setup.accumulation}",
            "CUDA graph": "yes" if plan.replays else "",
            "peak memory a device": size(memory.peak_bytes),
            **{f"  {name}": size(b) if b else "" for name, b in asdict(memory.parts).items()},
            "  reached in": memory.moment.removeprefix("the "),
            "host memory a node": size(memory.host_bytes),
            "NVMe a node": size(memory.nvme_bytes) if memory.nvme_bytes else "",
            "checkpoint": size(checkpoint_bytes(setup)),
            "layers by stage": " ".join(map(str, setup.stage_layers)),
            "pipeline idle": f"{speed.idle_share:.0%}" if is_pipeline else "",
            "sent by a device, a step": size(speed.sent_bytes) if speed.sent_bytes else "",
            "step (rough estimate)": _duration(speed.step_seconds),
            "  the host's launching": "" if setup.on_cpu else _duration(speed.host_seconds),
            "tokens/s (rough estimate)": f"{float(f'{speed.tokens_per_second:.2g}'):,.10g}",
            "run (rough estimate)": f"{length}, {_duration(total)}" if total else "",
            "fits": "yes" if plan.fits else "NO",
        }

    def _verdict(self) -> list[str]:
        others = [
            f"  {text}: {size(plan.memory.peak_bytes)} a device, "
            f"{_duration(plan.speed.step_seconds)} a step, with {describe(plan.setup)}"
            for text, plan in self.others
        ]
        lines = [] if self.given.fits else [f"As given, {need(self.given)}."]
        if not self.recommended:
            lines.append("No stage, offload, checkpointing or micro-batch makes it fit.")
            if not others:
                return [*lines, "Nor does LoRA or a shorter block: it needs larger devices."]
            return [*lines, "Each of these would; plan again with one to get its command:", *others]
        opening = "The fastest settings that fit" if self.flags else "No others are much faster"
        lines += [f"{opening}:", "", f"  {self.command}"]
        return [*lines, "", "Faster still, if you choose:", *others] if others else lines


def size(count: float) -> str:
    return f"{count / GIB:,.2f} GiB" if count >= GIB / 10 else f"{count / 2**20:.3g} MiB"


def describe(setup: Setup) -> str:
    return (
        f"{'ZeRO ' + _sharding(setup) if setup.sharding else 'no ZeRO'}, checkpointing "
        f"{setup.checkpointing}, micro-batch {setup.micro_batch} x {setup.accumulation}"
    )


def need(plan: Plan) -> str:
    """The tighter of the two limits."""
    cluster, memory = plan.setup.cluster, plan.memory
    if cluster.card_bytes and memory.peak_bytes / (cluster.device_room or 1) >= plan.fullness:
        needed, where, room = float(memory.peak_bytes), "on each card", cluster.device_room
    else:
        needed, where, room = memory.host_bytes, "of host memory", cluster.host_room
    return f"it needs about {size(needed)} {where}, where there is room for {size(room or 0)}"


def rough_note(setup: Setup) -> str:
    return (
        f"the planner does not know {setup.shape.kind} models, and counts this one roughly, as a "
        "plain Transformer of its sizes."
    )


def _heading(setup: Setup) -> list[str]:
    cluster, parameters = setup.cluster, setup.shape.parameters(setup.head)
    millions = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    features = [f"{'' if cluster.machine.has_bf16 else 'no '}bf16"]
    if not setup.on_cpu:
        features.append(f"{'' if cluster.card.has_flash_attention else 'no '}FlashAttention")
    if cluster.device_room:
        features.append(f"room for {size(cluster.device_room)} a device")
    host = f"{size(cluster.host_bytes)} a node" if cluster.host_bytes else "unknown (--host_memory)"
    path = "stock model" if setup.is_stock else "fast path"
    return [
        f"Model     {setup.shape.kind}, {millions} parameters, {setup.precision}, {path}",
        f"Batch     {counted(setup.global_batch, 'block')} of {setup.length:,} tokens a step",
        f"Hardware  {cluster}; {', '.join(features)}",
        f"Host      {host}",
    ]


def _sharding(setup: Setup) -> str:
    if setup.sharding is None:
        return "none"
    if setup.skips_engine:
        return f"stage {setup.stage} without the engine"
    devices = {setup.offload(what).get("device") for what in ("optimizer", "param")}
    offload = ", NVMe offload" if "nvme" in devices else ", offload" if "cpu" in devices else ""
    return f"stage {setup.stage}{offload}"


def _duration(seconds: float) -> str:
    for unit, length, most in (("ms", 1e-3, 100), ("s", 1, 100), ("min", 60, 100), ("h", 3600, 48)):
        if seconds < most * length:
            return f"{float(f'{seconds / length:.2g}'):g} {unit}"
    return f"{seconds / 86_400:,.1f} days"


def _whole(count: float | None) -> int | None:
    return None if count is None else round(count)
