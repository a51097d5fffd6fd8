import importlib.util
import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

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
    spec = importlib.util.spec_from_file_location("install", tiny.ROOT / "scripts" / "install.py")
    spec.loader.exec_module(install := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)

    pins = install.requirements(tmp_path)
    assert any(pin.startswith("torch==") for pin in pins) != is_kept
    assert not any("flash" in pin for pin in pins)
    finds_torch = "import importlib.util as u; print(u.find_spec('torch'))"
    found = subprocess.check_output([tmp_path / "bin" / "python", "-c", finds_torch], text=True)
    assert (torch.__file__ in found) == is_kept


def test_a_reader_that_stops_early_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "hfgpt2", "--help"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")
