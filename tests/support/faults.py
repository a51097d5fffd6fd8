"""Things that go wrong inside a rank. Pass one as `before` to `launch.run`."""

import errno
import os
import resource
import shutil
import signal


def _after_step(step, act):
    from hfgpt2.training.cadence import Cadence

    original = Cadence.on_step_end

    def on_step_end(self, args, state, control, **kwargs):
        original(self, args, state, control, **kwargs)
        if state.global_step == step:
            act(kwargs["model"])

    Cadence.on_step_end = on_step_end


def signal_after_step(step, number, rank=None):
    if rank is None or os.environ["RANK"] == str(rank):
        _after_step(step, lambda _: os.kill(os.getpid(), number))


def fill_disk_after_step(step):
    """From then on the kernel refuses to write a file as large as a model."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _after_step(step, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))


def lose_log_after_step(step, how, number=None):
    """Standard output and error become a pipe with no reader, or a full disk."""

    def lose(_):
        if how == "pipe":
            reader, target = os.pipe()
            os.close(reader)
        else:
            target = os.open("/dev/full", os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(target, descriptor)
        print("a library's line", flush=True)
        if number:
            os.kill(os.getpid(), number)

    _after_step(step, lose)


def cut_tokens_after_step(step, rank):
    """On that rank, token files can no longer be mapped."""
    import numpy as np

    def gone(*_, **__):
        raise FileNotFoundError(errno.ENOENT, "gone")

    if os.environ.get("RANK", "0") == str(rank):
        _after_step(step, lambda _: setattr(np, "memmap", gone))


def mount_bucket(patch=setattr):
    """No folder can be renamed or flushed, and there are no links or modes."""

    def refusing(name, code, is_refused):
        original = getattr(os, name)

        def call(first, *args, **kwargs):
            if is_refused(first):
                raise OSError(code, os.strerror(code))
            return original(first, *args, **kwargs)

        patch(os, name, call)

    for name in ("rename", "replace"):
        refusing(name, errno.EMFILE, os.path.isdir)
    refusing("fsync", errno.EINVAL, os.path.isdir)
    for name in ("link", "chmod"):
        refusing(name, errno.ENOTSUP, lambda path: "hfgpt2-" in str(path) or "checkp" in str(path))


def report_free_disk(free):
    usage = shutil.disk_usage("/")._replace(free=free)
    shutil.disk_usage = lambda _: usage


def poison_weights_after_step(step):
    _after_step(step, lambda model: model.transformer.ln_f.weight.data.fill_(float("nan")))


def exhaust_memory_after_step(step):
    import torch

    _after_step(step, lambda _: torch.empty(2**58, dtype=torch.uint8))


def break_generation():
    from transformers import GenerationMixin

    def generate(*_, **__):
        raise RuntimeError("out of memory")

    GenerationMixin.generate = generate


def report_bf16(is_native):
    from hfgpt2.settings import hardware

    hardware.has_bf16 = lambda _: is_native


def scale_losses_without_deepspeed(power):
    """What Accelerate sets up for fp16 on a GPU. The CPU has the same scaler and fused AdamW."""
    import torch
    from accelerate import Accelerator

    allow_fp16()
    original = Accelerator.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**power, backoff_factor=2**-8)
        self.native_amp = True

    Accelerator.__init__ = init


def allow_fp16():
    from deepspeed.accelerator import get_accelerator

    from hfgpt2.settings import hardware

    hardware.has_fp16 = lambda _: True
    get_accelerator().is_fp16_supported = lambda: True
