"""All the checks in their order. One that needs a broken library is skipped."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hfgpt2.diagnosis import compilers, cuda, folders, libraries, login, step, versions
from hfgpt2.diagnosis.child import Broke, Child, Hung
from hfgpt2.diagnosis.findings import Finding, Status
from hfgpt2.errors import UserError
from hfgpt2.settings.commands.doctor import DoctorSettings
from hfgpt2.settings.sources.suggestions import suggestion

_HUB_SECONDS = 20
_BUILD_SECONDS = 1800
# The step runs alone whatever started us, and has no use for the Hub or its token.
_WITHHELD = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "MASTER_"),
    *("TORCHELASTIC_", "DS_ACCELERATOR", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
)


@dataclass(frozen=True)
class _Probe:
    """A check that may break, and what to say if it does."""

    name: str
    check: Callable[[], Iterable[Finding]]
    fix: str
    needs: tuple[str, ...] = ()
    if_broken: Status = "failure"
    seconds: float | None = None


def examine(settings: DoctorSettings, train: Callable[[list[str]], None]) -> Iterator[Finding]:
    yield from versions.check_versions()
    yield from folders.check_disks(Path(settings.output_dir))
    yield folders.check_shared_memory()
    yield from folders.check_build_locks()
    with tempfile.TemporaryDirectory(prefix="hfgpt2-doctor-") as name:
        scratch = Path(name)
        yield from compilers.check_compilers(scratch)
        yield from _check_login(scratch, min(_HUB_SECONDS, settings.timeout))
        with Child(scratch / "log", _offline_environment(scratch)) as child:
            broken: set[str] = set()
            for probe in _library_probes():
                yield from _run(probe, child, settings, broken)
            for probe in _builds(child, settings, scratch, broken):
                yield from _run(probe, child, settings, broken)
            check = partial(step.check_step, train, scratch)
            needs = ("torch", "transformers", "deepspeed")
            yield from _run(_Probe(step.CHECK, check, step.FIX, needs), child, settings, broken)


def _library_probes() -> list[_Probe]:
    def reinstall(name: str) -> str:
        return f"Reinstall {name}, or the package that this message names, with pip."

    flash_fix = (
        f"It must be built for this PyTorch: run `{libraries.FLASH_INSTALL} --no-cache-dir`, or "
        "`pip uninstall flash-attn`."
    )
    torch, deepspeed = ("torch",), ("torch", "deepspeed")
    deepspeed_fix = f"{reinstall('deepspeed')} If it names CUDA_HOME, see the toolkit above."
    return [
        _Probe("torch", libraries.check_torch, reinstall("torch")),
        _Probe("CUDA", cuda.check_cuda, "Reboot, or reinstall the NVIDIA driver.", torch),
        _Probe("flash-attn", libraries.check_flash_attn, flash_fix, torch, "warning"),
        _Probe("deepspeed", libraries.check_deepspeed, deepspeed_fix, torch),
        _Probe(libraries.OPS, libraries.check_ops, "Run `ds_report`.", deepspeed, "warning"),
        _Probe("transformers", libraries.check_transformers, reinstall("transformers"), torch),
    ]


def _builds(
    child: Child, settings: DoctorSettings, scratch: Path, broken: set[str]
) -> Iterator[_Probe]:
    names = [name for word in settings.build_ops for name in word.lower().replace(",", " ").split()]
    if not names or broken & {"torch", "deepspeed", libraries.OPS}:
        return
    known = child.run(libraries.op_names, settings.timeout)
    for name in sorted(set(names) - {*known, "all"}):
        raise UserError(
            f"--build_ops: DeepSpeed has no op {name!r} for this device.{suggestion(name, known)} "
            f"Give all, or some of {', '.join(known)}."
        )
    fix = "Mend the compilers and the toolkit above, and put ninja on the PATH."
    for name in known if "all" in names else dict.fromkeys(names):
        check = partial(libraries.build_op, name, scratch)
        yield _Probe(name, check, fix, if_broken="warning", seconds=_BUILD_SECONDS)


def _run(probe: _Probe, child: Child, settings: DoctorSettings, broken: set[str]) -> list[Finding]:
    for need in probe.needs:
        if need in broken:
            return [Finding(probe.name, "skipped", f"it needs {need}")]
    try:
        return child.run(probe.check, probe.seconds or settings.timeout)
    except Broke as error:
        broken.add(probe.name)
        is_slow = isinstance(error, Hung) and not probe.seconds
        patience = " On a slow machine, raise --timeout." if is_slow else ""
        return [Finding(probe.name, probe.if_broken, str(error), probe.fix + patience)]


def _check_login(scratch: Path, seconds: float) -> list[Finding]:
    with Child(scratch / "log", os.environ) as child:
        try:
            return child.run(login.check_login, seconds)
        except Broke:
            detail = f"no answer from the Hub in {seconds:g} s"
            return [Finding(login.CHECK, "warning", detail, login.NETWORK_FIX)]


def _offline_environment(scratch: Path) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    home = scratch / "huggingface"
    return kept | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home), "HF_DATASETS_CACHE": str(home)}
