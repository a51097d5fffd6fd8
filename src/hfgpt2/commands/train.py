"""`hfgpt2 train`, which is also run_clm.py."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from hfgpt2.kernels.native.pages import recycle_pages
from hfgpt2.parallel import launcher
from hfgpt2.settings.resolve import Settings, resolve_settings
from hfgpt2.tasks.choosing import with_chosen_task
from hfgpt2.training.reporting.results import Results, print_results
from hfgpt2.training.stopping import StopRequest
from hfgpt2.training.train import Caller, train


def main(argv: list[str]) -> None:
    settings = with_chosen_task(resolve_settings(argv))
    choose_allocator(settings)

    def show(results: Results) -> None:
        print_results(results, as_json=settings.run.json, sample=results.get("sample"))

    train(settings, Caller(launcher.launch_time(), listening, show=show))


def choose_allocator(settings: Settings) -> None:
    if settings.kernels.fused_kernels and settings.device_type == "cpu":
        recycle_pages()


@contextmanager
def listening(stop: StopRequest) -> Iterator[None]:
    # What a library prints is no result, and a closed pipe must not end the run.
    with stop.listening(), redirect_stdout(sys.stderr):
        yield
