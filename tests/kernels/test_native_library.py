import copy
import logging
from pathlib import Path

import pytest
import torch

from hfgpt2.kernels import attention, matmul
from hfgpt2.kernels.native import calls, library
from hfgpt2.models.fast.apply import KernelChoice, apply_kernels, choose_kernels
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tiny
from tests.support.agreement import assert_agree, batch, loss_and_gradients


def forget():
    for function in library.load, library.obstacle, attention.obstacle, matmul.fastest_library:
        function.cache_clear()


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    """One with an empty cache folder, which is returned."""
    if reason := library.obstacle():
        pytest.skip(reason)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    forget()
    yield tmp_path / "hfgpt2" / "kernels"
    forget()


def choose(model, **settings):
    options = {"device": "cpu", "dtype": torch.float32, "fused_loss": True, "planned_tokens": None}
    return choose_kernels(model.config, KernelSettings(**settings), **options)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_training_kernels_do_without_what_gcc_8_lacks(new_machine, monkeypatch):
    monkeypatch.setenv("CC", "gcc -U__GNUC__ -D__GNUC__=8 -D__builtin_convertvector=missing")
    assert library.obstacle() is None
    x = torch.linspace(-3, 3, 37).bfloat16()
    assert torch.equal(calls.gelu(x), calls.gelu(x.float()).bfloat16())


def test_without_gcc_pytorch_code_stands_in_and_says_so(new_machine, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(new_machine))
    stock = tiny.gpt2(n_embd=256, n_layer=1)
    fast, choice = copy.deepcopy(stock), choose(stock)
    assert choice.attention == "tiled" and choice.matmul != "native"
    (note,) = warnings(caplog)
    assert "slower" in note and "need gcc" in note
    apply_kernels(fast, choice)
    assert_agree(loss_and_gradients(fast, batch()), loss_and_gradients(stock, batch()))
    for earlier in KernelChoice("native"), KernelChoice("tiled", matmul="native"):
        assert not earlier.usable_on("cpu", torch.float32)


def test_losing_only_the_c_matmul_is_mentioned_too(new_machine, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(new_machine))
    choose(tiny.gpt2(n_embd=256, n_layer=1), attention="sdpa")
    assert "need gcc" in warnings(caplog)[0]


def test_a_failing_compiler_is_quoted_and_leaves_nothing_behind(new_machine, monkeypatch):
    monkeypatch.setenv("CC", "gcc -fno-such-flag")
    assert "no-such-flag" in library.obstacle()
    assert not list(new_machine.iterdir())


def test_a_cache_folder_that_cannot_be_made_is_an_obstacle(new_machine):
    new_machine.parent.touch()
    assert "cache folder" in library.obstacle()


def test_so_is_having_no_home_folder(new_machine, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home", homeless)
    assert "home directory" in library.obstacle()


def test_the_cache_needs_no_compiler_until_a_source_changes(new_machine, monkeypatch, tmp_path):
    assert library.obstacle() is None
    assert [path.suffix for path in new_machine.iterdir()] == [".so"]
    monkeypatch.setenv("PATH", str(new_machine))
    forget()
    assert library.obstacle() is None
    header = tmp_path / "new.h"
    header.write_text("// changed")
    monkeypatch.setattr(library, "_SOURCES", [*library._SOURCES, header])
    forget()
    assert "need gcc" in library.obstacle()


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_library_is_built_again(new_machine, tmp_path, monkeypatch, damage):
    source = tmp_path / "seven.c"
    source.write_text("int seven(void) { return 7; }")
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", Path)  # A library that is loaded cannot be damaged safely.
        built = library.compile_c([source], [])
    whole = built.read_bytes()
    built.write_bytes(whole[:2000] + bytes(len(whole) - 2000 if damage == "zeroed" else 0))
    assert library.compile_c([source], []).seven() == 7
    assert built.read_bytes()[2000:].strip(b"\0")
