import io
import os
import sys

import pytest

from hfgpt2.errors import UserError
from hfgpt2.inference.outputs import PlainText
from hfgpt2.inference.prompts import read_prompts
from hfgpt2.settings.commands.generation import PromptSettings


def read(path, keep_empty=False, **settings):
    return read_prompts(PromptSettings(prompt_file=str(path), **settings), keep_empty=keep_empty)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (" é one \n\ntwo\u2028three\n", "utf-8"),
        ("\ufeff é one \r\n \r\ntwo\u2028three", "utf-8"),
        (" é one \r\rtwo\u2028three\r", "utf-16"),
    ],
)
def test_a_line_is_a_prompt_however_the_file_was_saved(content, encoding, tmp_path, caplog):
    path = tmp_path / "prompts.txt"
    path.write_bytes(content.encode(encoding))
    assert read(path, encoding=encoding) == [" é one ", "two\u2028three"]
    assert "skipping 1 empty line." in caplog.text and "1 prompt ends in a space" in caplog.text
    assert len(read(path, keep_empty=True, encoding=encoding)) == 3


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "No such file"),
        (b"\n \n", "no prompt"),
        (b"ok\ncaf\xe9\n", "line 2.*byte 0xe9 after 'caf'.*--encoding"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(content, phrase, tmp_path):
    path = tmp_path / "prompts.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(UserError, match=f"prompts.txt.*{phrase}"):
        read(path)


def test_a_typed_prompt_is_answered_before_the_next_is_read(monkeypatch):
    keys, terminal = os.openpty()
    with os.fdopen(terminal) as stdin, os.fdopen(keys, "wb", buffering=0) as keyboard:
        monkeypatch.setattr(sys, "stdin", stdin)
        prompts = iter(read_prompts(PromptSettings(), keep_empty=False))
        keyboard.write(b"\none\n")
        assert next(prompts) == "one"
        keyboard.write(b"two\n\x04")
        assert list(prompts) == ["two"]


def test_text_cannot_steer_a_terminal():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for file, expected in (Terminal(), "a [2Jb \n"), (io.StringIO(), "a\x1b[2Jb\x9b\n"):
        PlainText(file, by_lines=False).show("a\x1b[2J", "b\x9b\n")
        assert file.getvalue() == expected
