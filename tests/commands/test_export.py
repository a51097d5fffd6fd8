import shlex
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hfgpt2.commands.export import main
from hfgpt2.errors import RunError, UserError
from hfgpt2.publishing.hub import Hub
from hfgpt2.settings.hub import HubSettings
from hfgpt2.storage import atomic
from tests.support import saved, tiny, zero_ranks
from tests.support.hub import WRITE_TOKEN, LoopbackHub


def export(*words):
    main([str(word) for word in words])


def exported(source, output, *flags):
    export(source, "--output_dir", output, *flags)
    assert len(AutoTokenizer.from_pretrained(output)) == tiny.VOCAB
    model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same(model, expected):
    torch.testing.assert_close(dict(model.named_parameters()), dict(expected), rtol=0, atol=0)


@pytest.fixture
def server(monkeypatch, tmp_path):
    with LoopbackHub() as server:
        server.patch(monkeypatch, tmp_path)
        yield server


def test_the_model_may_be_named_by_the_usual_flag(tmp_path, model_dir):
    export("--model_name_or_path", model_dir, "--output_dir", tmp_path / "out")
    assert (tmp_path / "out" / "model.safetensors").exists()
    with pytest.raises(UserError, match="named twice"):
        export(model_dir, "--model_name_or_path", model_dir, "--output_dir", tmp_path / "other")


def test_a_checkpoint_becomes_a_plain_folder_in_the_chosen_dtype(tmp_path):
    model = exported(saved.checkpoint(tmp_path, 3), tmp_path / "half", "--dtype", "bfloat16")
    assert_same(model, saved.model(3).bfloat16().named_parameters())
    assert model.config.n_ctx == 64
    assert not [*(tmp_path / "half").glob("optimizer*"), *(tmp_path / "half").glob("run*")]
    assert "before the run had finished" in (tmp_path / "half" / "README.md").read_text()
    assert exported(tmp_path / "half", tmp_path / "again").dtype == torch.bfloat16


def test_an_unfinished_run_gives_its_newest_whole_checkpoint(tmp_path, caplog):
    run = saved.model_folder(tmp_path / "run", 77, "running")
    *_, damaged = (saved.checkpoint(run, step) for step in (9, 10, 11))
    (damaged / "model.safetensors").write_bytes(b"cut")
    assert_same(exported(run, tmp_path / "a"), saved.model(10).named_parameters())
    assert "checkpoint-11" in caplog.text
    with pytest.raises(UserError, match=r"model\.safetensors has 3 bytes"):
        export(damaged, "--output_dir", tmp_path / "b")
    atomic.write_json(run / "run.json", saved.record())
    assert_same(exported(run, tmp_path / "b"), saved.model(77).named_parameters())


@pytest.mark.parametrize("inside", ["", "checkpoint-1", "checkpoint-1/global_step1"])
def test_stock_trainers_checkpoint_gives_the_master_weights(tmp_path, inside):
    folder = zero_ranks.results()
    model = exported(folder / "trainer" / inside, tmp_path)
    assert_same(model, torch.load(folder / "trainer.pt"))
    assert model.config.use_cache


def test_a_bare_zero3_checkpoint_needs_its_own_config(tmp_path, model_dir):
    folder = zero_ranks.results()
    with pytest.raises(UserError, match="--config_name"):
        export(folder / "stage3", "--output_dir", tmp_path / "out")
    flags = ["--config_name", tmp_path / "c.json", "--tokenizer_name", model_dir]
    for wrong, message in [
        ({"n_embd": 18}, "the config makes it"),
        ({"n_layer": 1}, "no place for"),
        ({"n_layer": 3}, "are missing"),
    ]:
        tiny.gpt2(**{"n_embd": 15, "n_head": 3} | wrong).config.to_json_file(tmp_path / "c.json")
        with pytest.raises(UserError, match=message):
            export(folder / "stage3", "--output_dir", tmp_path / "out", *flags)
    tiny.gpt2(n_embd=15, n_head=3).config.to_json_file(tmp_path / "c.json")
    model = exported(folder / "stage3", tmp_path / "out", *flags)
    assert_same(model, torch.load(folder / "stage3.pt"))


def test_nothing_is_overwritten_unasked(tmp_path, model_dir):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        export(model_dir, "--output_dir", tmp_path)
    exported(model_dir, tmp_path, "--overwrite_output_dir")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    for output in (tmp_path, saved.checkpoint(tmp_path, 1)):
        with pytest.raises(UserError, match="the original, or another run"):
            export(tmp_path, "--output_dir", output, "--overwrite_output_dir")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda f: (f / "model.safetensors").unlink(), "no safetensors model"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda f: saved.model_folder(f, float("nan")), "not finite"),
        (lambda f: saved.model_folder(f, status="running"), "has not finished"),
        (lambda f: atomic.write_json(f / "run.json", {"version": 2}), "Upgrade"),
    ],
)
def test_bad_sources_leave_no_model(tmp_path, harm, message):
    harm(saved.model_folder(tmp_path / "run"))
    with pytest.raises(UserError, match=message):
        export(tmp_path / "run", "--output_dir", tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_the_command_that_a_failed_upload_names_works(server, tmp_path):
    run = saved.model_folder(tmp_path / "it's my run; $HOME")
    (run / "README.md").write_text("# My card")
    settings = HubSettings(hub_model_id="mine", hub_revision="v2", hub_token=WRITE_TOKEN)
    server.failing = {"commit"}
    with pytest.raises(RunError, match="is safe in") as caught:
        Hub(settings, run).push_model(run)
    assert WRITE_TOKEN not in str(caught.value) and caught.value.exit_code == 1
    server.failing = set()
    program, command, *words = shlex.split(str(caught.value).splitlines()[-1])
    assert (program, command) == ("hfgpt2", "export")
    export(*words)
    files = server.files("tester/mine", "v2")
    assert files["README.md"] == b"# My card"
    assert files["model.safetensors"] == (run / "model.safetensors").read_bytes()


def test_pushing_a_checkpoint_as_it_is_or_converted(server, tmp_path):
    checkpoint = saved.checkpoint(tmp_path / "run", 2)
    export(checkpoint, "--push_to_hub")
    assert "optimizer.safetensors" not in server.files("tester/run")
    with pytest.raises(UserError, match="Add --output_dir"):
        export(checkpoint, "--push_to_hub", "--dtype", "float16")
    export(checkpoint, "--push_to_hub", "--dtype", "float16", "--output_dir", tmp_path / "half")
    assert AutoModelForCausalLM.from_pretrained("tester/half").dtype == torch.float16
