import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from hfgpt2.errors import UserError
from hfgpt2.storage import atomic
from hfgpt2.training.resume.output_folder import claimed
from tests.support import faults


def write(path, text):
    with atomic.whole_folder(path) as folder:
        assert folder.name.startswith(".") and folder.parent == path.parent
        for name in "ab":
            (folder / name).write_text(text)


def contents(parent):
    return {f.name: "".join(p.read_text() for p in f.iterdir()) for f in parent.iterdir()}


def test_a_failed_write_leaves_the_older_folder(tmp_path):
    write(tmp_path / "x", "1")
    with pytest.raises(OSError), atomic.whole_folder(tmp_path / "x") as folder:
        (folder / "a").write_text("2")
        raise OSError
    assert contents(tmp_path) == {"x": "11"}


def test_a_kill_around_any_rename_leaves_a_whole_folder_or_none(tmp_path, monkeypatch):
    live, moments, rename = tmp_path / "live", [], Path.rename
    write(live / "x", "1")

    def record():
        moments.append(shutil.copytree(live, tmp_path / str(len(moments))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *paths: (record(), rename(*paths), record()))
        write(live / "x", "2")
        atomic.remove_folder(live / "x")
    for moment in moments:
        atomic.remove_leftovers(moment)
    assert [*map(contents, moments)] == [{"x": "11"}] * 3 + [{"x": "22"}] * 2 + [{}]
    assert contents(live) == {}


def test_leftovers_are_only_our_own(tmp_path):
    for name in (".git", ".lock", "x.hfgpt2-partial"):
        (tmp_path / name).touch()
    atomic.hidden_sibling(tmp_path / "run.json").touch()
    atomic.remove_leftovers(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {".git", ".lock", "x.hfgpt2-partial"}


def test_a_failed_json_write_keeps_the_old_value(tmp_path, monkeypatch):
    atomic.write_json(tmp_path / "a.json", {"step": 1})
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        atomic.write_json(tmp_path / "a.json", {"step": 2})
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [{"step": 1}]


def test_on_a_bucket_too_a_kill_leaves_a_whole_folder_or_none(tmp_path, monkeypatch):
    live, moments = tmp_path / "live", []
    write(live / "x", "1")
    faults.mount_bucket(monkeypatch.setattr)
    assert not atomic.renames_folders(live)

    def recorded(call):
        def record(*args, **kwargs):
            moments.append({p.relative_to(live): p.read_text() for p in files(live)})
            return call(*args, **kwargs)

        return record

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, recorded(getattr(os, name)))
        write(live / "x", "2")
        removal = len(moments)
        atomic.remove_folder(live / "x")
    found = []
    for number, moment in enumerate(moments):
        for name, text in moment.items():
            (tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(number) / name).write_text(text)
        atomic.remove_leftovers(tmp_path / str(number))
        found.append("".join(path.read_text() for path in files(tmp_path / str(number))))
    assert set(found[:removal]) == {"11", "22"} and set(found[removal:]) == {"22", ""}
    assert contents(live) == {}


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_disk_that_cannot_rename_files_is_refused_at_the_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(UserError, match="cannot be written and renamed"):
        claimed(tmp_path / "out", overwrite=False).__enter__()
