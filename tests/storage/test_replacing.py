import os
import shutil

import pytest

from hfgpt2.storage import atomic
from hfgpt2.storage.replacing import finish_move, move_in
from tests.support import faults

OLD = ("config.json", "model-00001-of-00002.safetensors", "adapter_config.json", "notes.txt")
NEW = ("config.json", "model.safetensors", "templates/chat.jinja")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("is_bucket", [False, True], ids=["disk", "bucket"])
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(tmp_path, monkeypatch, is_bucket):
    old, new = dict.fromkeys(OLD, "old"), dict.fromkeys(NEW, "new")
    live, moments = tmp_path / "live", []
    write(live, old)
    if is_bucket:
        faults.mount_bucket(monkeypatch.setattr)

    def recorded(call):
        def record(*args, **kwargs):
            moments.append(contents(live))
            return call(*args, **kwargs)

        return record

    with atomic.scratch_folder(live / "model") as staged, monkeypatch.context() as patch:
        write(staged, new)
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, recorded(getattr(os, name)))
        move_in(staged, live)
    whole = new | {"notes.txt": "old"}
    assert contents(live) == whole

    found = []
    for moment in moments:
        shutil.rmtree(live)
        write(live, moment)
        if "config.json" in moment:  # Whoever loads it before the next start gets no mixture.
            assert {moment[name] for name in moment if name.startswith("model")} == {
                moment["config.json"]
            }
        finish_move(live)
        atomic.remove_leftovers(live)
        found.append(contents(live))
    assert found == [old] * found.count(old) + [whole] * found.count(whole)
    assert old in found and whole in found
