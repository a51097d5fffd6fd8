"""A mapping of Python values gives the settings that the same command line gives."""

import os
import subprocess
import sys
import typing
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import SchedulerType

from hfgpt2.errors import UserError
from hfgpt2.settings.resolve import resolve, resolve_settings
from hfgpt2.settings.train_flags import train_flags
from hfgpt2.settings.trainer import TrainerSettings

DATA = {"train_file": "a.txt", "use_cpu": True}
WORDS = ["--train_file", "a.txt", "--use_cpu"]


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "learning_rate": st.floats(0, 1),
            "max_steps": st.integers(1, 10**9),
            "gradient_checkpointing": st.booleans(),
            "evaluation_strategy": st.sampled_from(["no", "steps", "epoch"]),
            "prompt": st.text(),
        },
    )
)
def test_values_mean_what_their_text_means(values):
    words = [f"--{name}={value}" for name, value in values.items()]
    assert resolve(DATA | values) == resolve_settings([*WORDS, *words])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"output_dir": Path("out"), "block_size": None}, ["--output_dir", "out"]),
        ({"validation_file": [Path("b"), "c"]}, ["--validation_file", "b", "c"]),
        ({"lr_scheduler_type": SchedulerType.COSINE}, ["--lr_scheduler_type", "cosine"]),
        ({"dtype": torch.float32, "seed": np.int64(3)}, ["--dtype", "float32", "--seed", "3"]),
        ({"deepspeed": {"gradient_clipping": 2}}, ["--deepspeed", '{"gradient_clipping": 2}']),
        ({"token": True}, []),
    ],
)
def test_python_spellings(values, words):
    assert resolve(DATA | values) == resolve_settings([*WORDS, *words])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"learning_rte": 1}, "Did you mean --learning_rate"),
        ({"model_name_or_path": torch.nn.Linear(1, 1)}, "expected text, got a Linear"),
        ({"max_steps": True}, "expected a whole number, got a bool"),
        ({"max_steps": 1.5}, "expected a whole number"),
        ({"output_dir": ["a", "b"]}, "expected text, got a list"),
        ({"hub_token": b"hf_secret"}, r"got a bytes\.$"),
        ({"deepspeed": True}, "Give zero2"),
        ({"deepspeed": {"fp16": {1, 2}}}, "no JSON"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(UserError, match=message):
        resolve(DATA | values)


def test_resolving_sets_no_environment_and_shows_no_token(monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    before = dict(os.environ)
    settings = resolve(DATA | {"deepspeed": "zero2", "token": "hf_secret"})
    assert dict(os.environ) == before
    assert "hf_secret" not in repr(settings)


@pytest.mark.slow
def test_only_a_json_loads_deepspeed_and_its_first_import_sets_nothing():
    script = f"""
import os, sys
from hfgpt2.settings.resolve import resolve
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
before = dict(os.environ)
resolve({DATA})
assert "deepspeed" not in sys.modules
resolve({DATA | {"deepspeed": "zero2"}})
assert dict(os.environ) == before, os.environ.items() ^ before.items()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_each_typed_field_has_the_type_of_trainers_flag():
    for field in fields(TrainerSettings)[:-1]:
        flag = train_flags()[field.name]
        options = typing.get_args(field.type) or [field.type]
        if typing.get_origin(field.type) is typing.Literal:
            assert set(options) == set(flag.choices)
        else:
            assert flag.kind in [typing.get_origin(option) or option for option in options]
