"""The GPU's ways of taking a step, switched on for the CPU. Pass one as `before`."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from tests.support import faults

_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "nonzero"}


def read_late(up_to_seconds=float("inf")):
    from hfgpt2.kernels.native import calls
    from hfgpt2.models.fast import forward
    from hfgpt2.training.engine import ledger

    calls.takes = lambda _: False  # the C loss reads its targets, and a card never runs it
    forward.reads_without_waiting = lambda _: False
    ledger.reads_late, ledger.SLOW_STEP_SECONDS = lambda _: True, up_to_seconds


def overflow_at(step):
    """The loss stays finite."""
    from hfgpt2.training.trainer import TaskTrainer

    real = TaskTrainer.compute_loss

    def compute_loss(self, *args, **kwargs):
        loss = real(self, *args, **kwargs)
        return loss * float("inf") if self.state.global_step + 1 == step else loss

    TaskTrainer.compute_loss = compute_loss


def skip_engine():
    from hfgpt2.settings import resolve
    from hfgpt2.training.engine import unsharded

    real = resolve.shards_nothing
    resolve.shards_nothing = lambda config, _, ranks: real(config, "cuda", ranks)
    unsharded.PIECE_ELEMENTS = 1  # so that a tiny model has several


def accumulate_apart():
    """What a graph does, without the graph."""
    from hfgpt2.training.engine.replay import Accumulator
    from hfgpt2.training.engine.replay_trial import ReplayTrial

    ReplayTrial.run = lambda self, model, loss: Accumulator(model, loss)


def as_on_a_card(*more):
    for change in (faults.allow_fp16, read_late, skip_engine, accumulate_apart, *more):
        change()


def late(*more):
    for change in (faults.allow_fp16, read_late, *more):
        change()


def trace(folder):
    """Write what happens in which order: steps, forward passes, updates, every value that is read
    from a tensor and every collective of ours, each with the module that asks for it."""
    from hfgpt2.models.fast import forward as fast_forward
    from hfgpt2.training.trainer import TaskTrainer

    path = Path(folder, f"trace-{os.environ.get('RANK', 0)}.jsonl")

    def note(*event):
        with path.open("a") as stream:
            print(json.dumps(event), file=stream)

    def noting(owner, name, event):
        real = getattr(owner, name)

        def noted(*args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            if event != "collective" or caller.startswith(("hfgpt2", "transformers", "accelerate")):
                note(event, caller)
            return real(*args, **kwargs)

        setattr(owner, name, noted)

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in _READS:
                note("read", sys._getframe(1).f_globals["__name__"])
            return function(*args, **kwargs or {})

    noting(TaskTrainer, "get_batch_samples", "step")
    noting(fast_forward, "final_hidden", "forward")
    register_optimizer_step_pre_hook(lambda *_: note("update", ""))
    for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast_object_list"):
        noting(dist, name, "collective")
    Reads().__enter__()


def traced_steps(folder, rank=0):
    steps = [[]]
    for line in Path(folder, f"trace-{rank}.jsonl").read_text().splitlines():
        event, module = json.loads(line)
        steps.append([]) if event == "step" else steps[-1].append((event, module))
    return steps[1:]


def fail_reading_at(step, rank):
    from hfgpt2.data.order.steps import IndexedData
    from hfgpt2.errors import UserError

    real = IndexedData.steps

    def steps(self, plan, start_step, position=None):
        for number, batches in enumerate(real(self, plan, start_step, position), start_step + 1):
            if (number, plan.rank) == (step, rank):
                raise UserError("the data ran dry.")
            yield batches

    IndexedData.steps = steps
