import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from hfgpt2.cli import COMMANDS
from scripts import install
from tests.support import launch, runs, tiny


def test_the_wheel_trains_outside_the_checkout(model_dir, text_file, tmp_path):
    (wheel,) = WheelBuilder(str(tiny.ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site/hfgpt2/shipped/recipes/openwebtext.yaml").exists()
    assert (tmp_path / "site/hfgpt2/shipped/model_configs/gpt2.json").exists()
    assert (tmp_path / "site/hfgpt2/shipped/chat_templates/plain.jinja").exists()
    assert (tmp_path / "site/hfgpt2/kernels/native/attention.c").exists()
    # A mark that only the installed copy has.
    shipped = tmp_path / "site/hfgpt2/shipped/ds_configs/zero2.json"
    runs.write_json(shipped, launch.read_json(shipped) | {"gradient_accumulation_steps": 3})

    words = runs.flags(model_dir, text_file, "out", "--deepspeed", "zero2", "--max_steps", 1)
    launch.run_command("hfgpt2", *words, cwd=tmp_path, env={"PYTHONPATH": "site"}).ok()
    record = launch.read_json(tmp_path / "out" / "run.json")
    assert (record["zero_stage"], record["global_batch"]) == (2, 3 * runs.GLOBAL_BATCH)


def test_json_is_all_that_a_fresh_process_prints(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path, "--max_steps", 1, "--json")
    done = launch.run_command("env", "-u", "DS_ACCELERATOR", "hfgpt2", *words).ok()
    assert json.loads(done.stdout)["train_steps"] == 1


def test_every_dependency_has_a_pin_in_its_range():
    def name(text):
        return text.lower().replace("-", "_")

    lines = re.findall(r"^(\S+)==(\S+)$", (tiny.ROOT / "requirements.txt").read_text(), re.M)
    pins = {name(package): version for package, version in lines}
    project = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, project["dependencies"]):
        assert pins[name(wanted.name)] in wanted.specifier


@pytest.mark.parametrize(
    ("version", "cuda", "is_kept"),
    [
        ("2.11.0a0+abc", "13.0", True),
        ("2.9.1+cu128", "12.8", False),
        ("2.12.0+cpu", None, False),
        ("2.14.1+cu130", "13.0", True),
        ("2.15.0+cu130", "13.0", False),
    ],
)
def test_installing_keeps_a_supported_cuda_torch(tmp_path, monkeypatch, version, cuda, is_kept):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)

    pins = install.requirements(tmp_path)
    assert any(pin.startswith("torch==") for pin in pins) != is_kept
    assert not any("flash" in pin for pin in pins)
    finds_torch = "import importlib.util as u; print(u.find_spec('torch'))"
    found = subprocess.check_output([tmp_path / "bin" / "python", "-c", finds_torch], text=True)
    assert (torch.__file__ in found) == is_kept


@pytest.mark.parametrize("exit_code", [0, 1])
def test_pips_output_is_shown_only_if_it_fails(tmp_path, monkeypatch, capfd, exit_code):
    pip = tmp_path / "bin" / "pip"
    pip.parent.mkdir()
    pip.write_text(f"#!/bin/sh\necho Collecting; echo Warning >&2; exit {exit_code}")
    pip.chmod(0o755)
    monkeypatch.setattr(install, "cuda_torch_folder", lambda: None)
    failure = pytest.raises(SystemExit, match=r"^Collecting\nWarning\n\nThe installation failed")
    with failure if exit_code else nullcontext():
        install.install(tmp_path)
    assert (tmp_path / "install.log").read_text() == "Collecting\nWarning\n"
    shown = capfd.readouterr()
    assert (len(shown.out.splitlines()), shown.err) == (1, "")


@pytest.mark.slow
def test_installing_does_without_ensurepip(tmp_path, monkeypatch):
    wheels = Path(pytest.importorskip("ensurepip").__file__).with_name("_bundled")
    wheels = sysconfig.get_config_var("WHEEL_PKG_DIR") or wheels  # where Debian keeps them
    (tmp_path / "ensurepip.py").write_text("raise ImportError('No module named ensurepip')")
    variables = {"PYTHONPATH": tmp_path, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": wheels}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    folder, log = tmp_path / "env", tmp_path / "log"
    venv.create(folder, symlinks=True)
    install.add_pip(folder, log)
    assert "No module named ensurepip" in log.read_text()
    assert str(folder) in subprocess.check_output([folder / "bin" / "pip", "-V"], text=True)


AS_ON_WINDOWS = """
import signal, sys
import psutil, tqdm  # which choose their platform's code as they are imported
sys.platform = "win32"
sys.modules.update(fcntl=None, resource=None)
del signal.SIGPIPE, signal.SIGKILL, signal.SIGHUP

import hfgpt2
from hfgpt2.cli import COMMANDS, main
for words in (["train", "--help"], *([name] for name in COMMANDS)):
    try:
        main(words)
    except SystemExit as ended:
        print("exit", ended.code)
for name in ("train", "load"):
    try:
        getattr(hfgpt2, name)
    except hfgpt2.errors.RunError as error:
        print(error, file=sys.stderr)
"""


def test_on_windows_every_command_points_to_wsl():
    done = launch.run_command(sys.executable, "-c", AS_ON_WINDOWS).ok()
    assert re.findall(r"^exit (\d)", done.stdout, re.M) == ["0", *["1"] * len(COMMANDS)]
    assert done.stderr.count("`wsl --install`") == len(COMMANDS) + 2


def test_a_reader_that_stops_early_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "hfgpt2", "--help"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")
