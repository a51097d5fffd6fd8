from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from hfgpt2.errors import RunError, UserError
from hfgpt2.publishing.card import write_card
from hfgpt2.publishing.hub import Hub
from hfgpt2.settings.hub import HubSettings
from hfgpt2.storage import atomic, manifest, shards
from tests.support import faults, saved
from tests.support.hub import CHECKPOINTS, READ_TOKEN, LoopbackHub, Repo

REPO = "tester/out"
MODEL = {"config.json", "generation_config.json", "model.safetensors", "README.md"} | {
    "tokenizer.json",
    "tokenizer_config.json",
}


@pytest.fixture
def server(monkeypatch, tmp_path):
    with LoopbackHub() as server:
        server.patch(monkeypatch, tmp_path)
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def connect(out, strategy="end", **flags):
    hub = Hub(HubSettings(push_to_hub=True, hub_strategy=strategy, **flags), out, None)
    hub.check_access()
    return hub


def push_all(hub, out, *steps):
    for step in steps:
        hub.push_checkpoint(saved.checkpoint(out, step))
        hub.wait()


def mark_on_hub(**options):
    return AutoModelForCausalLM.from_pretrained(REPO, **options).transformer.ln_f.bias[0].item()


def folders(files):
    return {name.partition("/")[0] for name in files if "/" in name}


def test_one_commit_of_model_tokenizer_and_card_to_a_private_repo(server, out):
    hub = connect(out)
    push_all(hub, out, 1)
    assert server.repos[REPO].private and not server.repos[REPO].commits
    write_card(saved.model_folder(out, 7), saved.record())
    (out / "train.txt").write_text("diary")
    hub.push_model(out)
    assert [set(files) for _, files in server.repos[REPO].commits] == [MODEL]
    assert f'model="{REPO}"' in server.files(REPO)["README.md"].decode()
    loaded = AutoModelForCausalLM.from_pretrained(REPO)
    torch.testing.assert_close(loaded.state_dict(), saved.model(7).state_dict(), rtol=0, atol=0)


def test_a_public_repo_and_a_branch(server, out):
    connect(out, hub_private_repo=False, hub_revision="v/2").push_model(saved.model_folder(out, 2))
    assert not server.repos[REPO].private and not server.files(REPO)
    assert set(server.files(REPO, "v/2")) == MODEL


def test_an_earlier_push_cannot_shadow_new_shards(server, out, monkeypatch):
    hub = connect(out)
    hub.push_model(saved.model_folder(out, 1))
    server.files(REPO)["LICENSE"] = b"mine"
    monkeypatch.setattr(shards, "write_shards", partial(shards.write_shards, shard_bytes=80_000))
    hub.push_model(saved.model_folder(out, 2))
    assert mark_on_hub() == 2 and "LICENSE" in server.files(REPO)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hub_token": READ_TOKEN}, "cannot write to out"),
        ({"hub_token": READ_TOKEN, "hub_model_id": REPO}, "cannot write to tester/out"),
        ({"hub_model_id": "other/theirs"}, "cannot write to other/theirs"),
        ({"hub_token": "hf_expired"}, "cannot write"),
        ({"hub_model_id": "my model"}, "cannot name a repo"),
    ],
)
def test_missing_access_fails_at_the_start(server, out, flags, message):
    server.repos |= {REPO: Repo(), "other/theirs": Repo(private=False)}
    with pytest.raises(UserError, match=message) as caught:
        connect(out, **flags)
    assert "hf_" not in str(caught.value)


def test_no_login_and_no_service(server, out, monkeypatch):
    server.failing = {"create"}
    with pytest.raises(UserError, match=r"cannot open out on the Hub \(HTTP 400"):
        connect(out)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="not logged in"):
        connect(out)


def test_uploads_run_behind_a_run_that_deletes_its_checkpoints(server, out):
    hub = connect(out, "checkpoint")
    server.may_commit.clear()
    for step in (1, 2, 3):
        folder = saved.checkpoint(out, step)
        hub.push_checkpoint(folder)
        atomic.remove_folder(folder)
        atomic.remove_leftovers(out)
        assert server.commit_arrived.wait(60)
    server.may_commit.set()
    hub.wait()
    commits = server.repos[REPO].commits
    assert [folders(files) for _, files in commits] == [{"checkpoint-1"}, {"checkpoint-3"}]
    assert server.repos[REPO].squashed == [CHECKPOINTS] * 2
    assert not server.files(REPO) and not any(out.iterdir())

    fetched = connect(out, "checkpoint").fetch_checkpoint(out)
    assert list(out.iterdir()) == [fetched] == [out / "checkpoint-3"]
    assert manifest.damage(fetched) is None
    assert (fetched / "optimizer.safetensors").read_bytes() == b"moments" * 3


def test_a_failed_upload_warns_and_the_next_one_goes(server, out, caplog):
    hub = connect(out, "checkpoint")
    server.failing = {"blob"}
    push_all(hub, out, 1)
    assert "checkpoint-1 was not uploaded" in caplog.text
    assert hub.fetch_checkpoint(out / "fresh") is None
    server.failing = set()
    push_all(hub, out, 2)
    assert folders(server.files(REPO, CHECKPOINTS)) == {"checkpoint-2"}


def test_fetching_skips_damage_and_an_abandoned_run(server, out, caplog):
    hub = connect(out, "all_checkpoints")
    assert hub.fetch_checkpoint(out / "fresh") is None
    push_all(hub, out, 30, 9, 10)
    assert len(folders(server.files(REPO, CHECKPOINTS))) == 3
    server.files(REPO, CHECKPOINTS)["checkpoint-10/optimizer.safetensors"] = b"cut"
    assert hub.fetch_checkpoint(out / "fresh") == out / "fresh" / "checkpoint-9"
    assert "Skipping checkpoint-10" in caplog.text


def test_an_unreachable_checkpoint_is_not_taken_for_none(server, out):
    hub = connect(out, "checkpoint")
    push_all(hub, out, 1)
    server.failing = {"tree"}
    with pytest.raises(RunError, match="Cannot fetch"):
        hub.fetch_checkpoint(out / "fresh")


def test_every_save_pushes_the_model_only_and_the_final_one_lands_last(server, out):
    hub = connect(out, "every_save")
    hub.push_checkpoint(saved.checkpoint(out, 1))
    hub.push_model(saved.model_folder(out, 5))
    first, last = (files for _, files in server.repos[REPO].commits)
    assert set(first) == set(last) == MODEL
    assert b"before the run had finished" in first["README.md"]
    assert mark_on_hub() == 5


def test_checkpoints_in_a_public_repo_draw_a_warning(server, out, caplog):
    connect(out, "checkpoint", hub_private_repo=False)
    assert "is public" in caplog.text


def test_a_folder_without_weights_does_not_empty_the_repo(server, out):
    hub, folder = connect(out), saved.checkpoint(out, 1)
    hub.push_model(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="no weights"):
        hub.push_model(folder)
    assert "model.safetensors" in server.files(REPO)


@pytest.fixture
def many_shards(monkeypatch):
    monkeypatch.setattr(shards, "write_shards", partial(shards.write_shards, shard_bytes=1))
    monkeypatch.setattr("hfgpt2.publishing.hub._FILES_IN_A_COMMIT", 10)


def test_a_model_in_several_commits_never_loads_as_a_mixture(server, out, many_shards):
    hub = connect(out)
    hub.push_model(saved.model_folder(out, 1))
    commits = server.repos[REPO].commits
    commits.clear()
    hub.push_model(saved.model_folder(out, 2))
    assert len(commits) > 2 and mark_on_hub() == 2
    assert ["config.json" in files for _, files in commits[:-1]] == [False] * (len(commits) - 1)


def test_a_checkpoint_in_several_commits_leaves_one_whole_at_all_times(server, out, many_shards):
    hub = connect(out, "checkpoint")
    push_all(hub, out, 1)
    commits = server.repos[REPO].commits
    before = commits[-1][1]
    commits.clear()
    push_all(hub, out, 2)
    for _, files in commits:
        assert len(files.keys() ^ before.keys()) <= 10
        latest = files["latest-checkpoint.txt"].decode()
        assert {f"{latest}/{path.name}" for path in (out / latest).iterdir()} <= files.keys()
        before = files
    assert folders(before) == {"checkpoint-2"}


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_commit_that_times_out_is_tried_again(server, out, caplog, has_landed):
    hub = connect(out, "checkpoint")
    push_all(hub, out, 1)
    server.lost_answers, server.statuses["commit"] = int(has_landed), [504] * (not has_landed)
    push_all(hub, out, 2)
    assert "Trying again" in caplog.text and "not uploaded" not in caplog.text
    assert folders(server.files(REPO, CHECKPOINTS)) == {"checkpoint-2"}
    assert server.repos[REPO].squashed == [CHECKPOINTS] * 2


def test_fetching_onto_a_bucket(server, out, monkeypatch):
    hub = connect(out, "checkpoint")
    push_all(hub, out, 1)
    faults.mount_bucket(monkeypatch.setattr)
    assert manifest.damage(hub.fetch_checkpoint(out / "fresh")) is None
