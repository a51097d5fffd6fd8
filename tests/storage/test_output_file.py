import os

import pytest

from hfgpt2.errors import UserError
from hfgpt2.storage.output_file import output_file


def test_an_earlier_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "new" / "out.jsonl"
    with output_file(str(path), []) as file:
        file.write("first é\n")
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), output_file(str(path), []) as file:
        file.write("second\n")
        raise KeyboardInterrupt
    assert path.read_text(encoding="utf-8") == "first é\n"
    assert list(path.parent.iterdir()) == [path]


def test_an_input_is_refused_under_any_name(tmp_path):
    (tmp_path / "in.txt").write_text("data")
    (tmp_path / "link").symlink_to("in.txt")
    with pytest.raises(UserError, match="this is an input"):
        output_file(str(tmp_path / "link"), ["-", tmp_path / "in.txt"]).__enter__()


@pytest.mark.parametrize("name", [".", "absent/", "file/below"])
def test_what_cannot_be_a_file_is_refused_at_once(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--output_file"):
        output_file(f"{tmp_path}/{name}", []).__enter__()


def test_a_pipe_is_written_in_place():
    reading, writing = os.pipe()
    with output_file(f"/dev/fd/{writing}", []) as file:
        file.write("row\n")
    assert os.read(reading, 9) == b"row\n"
    os.close(reading), os.close(writing)


def test_a_second_command_is_refused_and_costs_the_first_nothing(tmp_path):
    name = str(tmp_path / "out.txt")
    with output_file(name, []) as file:
        print("first", file=file, flush=True)
        (partial,) = tmp_path.iterdir()
        with pytest.raises(UserError, match="another command"):
            output_file(name, []).__enter__()
    assert (tmp_path / "out.txt").read_text() == "first\n"

    partial.write_text("what a killed command left\n")
    with output_file(name, []) as file:
        file.write("later\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["later\n"]
