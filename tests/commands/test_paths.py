"""A mistyped path ends in a message, whichever command reads it."""

import os
import shutil

import pytest

from hfgpt2.settings.paths import user_path
from tests.support import launch, runs

COMMANDS = [
    ["prepare", "--output_dir", "out", "--tokenizer_name", "MODEL", "--train_file"],
    ["generate", "--model_name_or_path", "MODEL", "--prompt_file"],
    ["export", "--output_dir", "out"],
]


def test_a_tilde_expands_as_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert user_path("~/data/a.txt") == tmp_path / "data" / "a.txt"
    assert str(user_path("~no-such-user/a.txt")) == "~no-such-user/a.txt"


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
@pytest.mark.parametrize("path", ["~no-such-user/a.txt", "long" * 80], ids=["tilde", "long"])
def test_it_is_named_in_one_message(words, path, model_dir, tmp_path):
    words = [str(model_dir) if word == "MODEL" else word for word in words]
    launch.run(*words, path, cwd=tmp_path).refused(path[:40])


LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize("where", ["output", "working folder", "model"])
def test_a_path_that_is_not_utf8_is_refused_before_training(model_dir, text_file, tmp_path, where):
    folder = shutil.copytree(model_dir, tmp_path / LATIN_1)
    model, out = folder if where == "model" else model_dir, LATIN_1 if where == "output" else "out"
    cwd = folder if where == "working folder" else tmp_path
    done = launch.run(*runs.flags(model, text_file, out), cwd=cwd).refused("caf\\xe9", "not UTF-8")
    assert "step 1" not in done.stderr


@pytest.mark.parametrize("flag", ["--prompt", "--add_tokens"])
def test_so_is_text_that_is_not_utf8(model_dir, text_file, tmp_path, flag):
    launch.run(*runs.flags(model_dir, text_file, tmp_path, flag, LATIN_1)).refused(
        flag, "not UTF-8"
    )


@pytest.mark.slow
def test_a_data_file_may_have_any_name(model_dir, text_file, tmp_path):
    text = shutil.copy(text_file, tmp_path / f"{LATIN_1}.txt")
    launch.run(*runs.flags(model_dir, text, tmp_path / "out", "--max_steps", 1)).ok()


def fill_standard_output():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def test_a_full_disk_under_the_output_gets_one_message():
    done = launch.run("--version", before=fill_standard_output)
    assert done.code == 1
    assert done.stderr.startswith("hfgpt2: cannot write the output: No space left on device.")
    assert done.stderr.count("\n") == 1
