"""`train` as users start it: their command lines, launchers, JSONs and mistakes."""

import shutil
import signal
import sys
from functools import partial

import pytest
from transformers import pipeline

from tests.support import faults, launch, runs, tiny
from tests.support.hub import CHECKPOINTS, READ_TOKEN, WRITE_TOKEN, LoopbackHub

SCRIPT = tiny.ROOT / "run_clm.py"
PROTEIN_FLAGS = """--model_name_or_path nferruz/ProtGPT2 --tokenizer_name nferruz/ProtGPT2
    --train_file train.txt --validation_file validation.txt --do_train --do_eval --output_dir out
    --overwrite_output_dir --per_device_train_batch_size 1 --per_device_eval_batch_size 1
    --gradient_accumulation_steps=16 --fp16 --learning_rate 1e-06 --deepspeed ds_config.json"""
OFFLOAD_FLAGS = """--deepspeed ds_config.json --model_name_or_path gpt2-xl --train_file train.csv
    --validation_file validation.csv --do_train --do_eval --fp16 --overwrite_cache
    --evaluation_strategy=steps --eval_steps 200 --output_dir finetuned --num_train_epochs 1
    --gradient_accumulation_steps 2 --per_device_train_batch_size 8"""
SCRATCH_FLAGS = """--model_type gpt2 --tokenizer_name my-tokenizer
    --config_overrides bos_token_id=0,eos_token_id=0,n_layer=1,n_embd=24 --block_size 1024
    --train_file train.txt --validation_split_percentage 5 --do_train --do_eval --output_dir out
    --evaluation_strategy steps --eval_steps 4000 --save_steps 4000 --load_best_model_at_end"""
WARM_UP = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": "auto"}},
}


def assert_generates(folder):
    (result,) = pipeline("text-generation", str(folder))("The", min_new_tokens=5, max_new_tokens=5)
    assert len(result["generated_text"]) > len("The")


def test_proteins_under_the_deepspeed_launcher(model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "nferruz" / "ProtGPT2")
    for name, count in (("train.txt", 60), ("validation.txt", 4)):
        (tmp_path / name).write_text(f"{tiny.END}\n{'MKVLAAGIVG' * 6}\nLLAQ\n" * count)
    config = WARM_UP | {"fp16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    runs.write_json(tmp_path / "ds_config.json", config)
    launcher = ("deepspeed", "--num_gpus=2", "--master_port", launch.free_port(), SCRIPT)
    done = launch.run_command(*launcher, *PROTEIN_FLAGS.split(), cwd=tmp_path, env={"LC_ALL": "C"})
    assert done.ok().stdout.count("validation loss") == 1
    for alarm in ("mismatch", "FutureWarning", "before it has started"):
        assert alarm not in done.stderr
    record = launch.read_json(tmp_path / "out" / "run.json")
    assert [record[key] for key in ("world_size", "global_batch", "zero_stage")] == [2, 32, 2]
    assert_generates(tmp_path / "out")


def test_a_csv_with_offload(model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "gpt2-xl")
    for name in ("train.csv", "validation.csv"):
        (tmp_path / name).write_text('text\n"{}"\n'.format(tiny.prose(8000).replace('"', '""')))
    config = WARM_UP | {"zero_optimization": {"stage": 2, "cpu_offload": True}}
    runs.write_json(tmp_path / "ds_config.json", config)
    launch.run("train", *OFFLOAD_FLAGS.split(), ranks=1, cwd=tmp_path).ok()
    results = launch.read_json(tmp_path / "finetuned" / "all_results.json")
    assert results["eval_loss"] < results["initial_eval_loss"]


def test_from_scratch_under_torchrun(tokenizer, text_file, tmp_path):
    tokenizer.save_pretrained(tmp_path / "my-tokenizer")
    shutil.copy(text_file, tmp_path / "train.txt")
    launcher = ("torchrun", "--nproc_per_node", 2, "--master_port", launch.free_port(), SCRIPT)
    launch.run_command(*launcher, *SCRATCH_FLAGS.split(), cwd=tmp_path).ok()
    record = launch.read_json(tmp_path / "out" / "run.json")
    assert (record["world_size"], record["zero_stage"]) == (2, None)
    assert_generates(tmp_path / "out")


def write_ascii():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def test_a_sample_prints_in_any_locale(model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path, "--sample_tokens", 2, "--prompt", "Zoë")
    assert r"Zo\xeb" in launch.run(*words, before=write_ascii).ok().stdout


def test_with_no_flags_it_trains_on_the_sample(model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "openai-community" / "gpt2")
    done = launch.run("train", "--deepspeed", "zero2", cwd=tmp_path).ok()
    for phrase in ("sample", "--dataset_name openwebtext", "Kernels:", "tokens/s", " left"):
        assert phrase in done.stderr
    for phrase in ("validation loss", "perplexity", "accuracy", "peak memory", "The for statement"):
        assert phrase in done.stdout
    out = tmp_path / "output" / "gpt2-sample"
    assert len(runs.history(out, "loss")) == 30
    assert (out / "training.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "name",
    """accelerate_zero2 alpaca_zero3_offload apps_gptneo axolotl_zero2 detect_gentext gptneo uer
    dredwardhyde_gptneo27 llamafactory_z0 llamafactory_z3 llava_zero2 protgpt2""".split(),  # noqa: SIM905
)
def test_published_jsons_train(model_dir, text_file, tmp_path, name):
    config = tiny.shared_file(f"ds_configs/{name}.json")
    words = ("--model_name_or_path", model_dir, "--train_file", text_file, "--max_steps", 3)
    launch.run("train", *words, "--deepspeed", config, "--do_train", "--output_dir", tmp_path).ok()
    assert not runs.same_weights(tmp_path, model_dir)


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (["--train_file", "absent.txt"], ["absent.txt"]),
        (["--train_file", "empty.txt"], ["empty.txt"]),
        (["--train_file", "rows.csv", "--text_column", "body"], ["body", "title"]),
        (["--deepspeed", "broken.json"], ["broken.json", "not valid JSON"]),
        (["--block_size", 65], ["--block_size", "64"]),
        (["--model_name_or_path", "./absent"], ["absent"]),
        (["--lerning_rate", 1], ["Did you mean --learning_rate"]),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    model_dir, text_file, tmp_path, words, phrases
):
    for name, text in {"empty.txt": "", "rows.csv": "title,text\na,b", "broken.json": "{"}.items():
        (tmp_path / name).write_text(text)
    done = launch.run(*runs.flags(model_dir, text_file, "out", *words), ranks=2, cwd=tmp_path)
    done.refused(*phrases)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def hub():
    with LoopbackHub() as server:
        yield server


def test_an_unknown_hub_model_is_refused(hub, text_file, tmp_path):
    words = runs.flags("nobody/nothing", text_file, tmp_path / "out")
    launch.run(*words, before=hub.joining(tmp_path)).refused("nobody/nothing")


def test_missing_write_access_fails_before_training(hub, model_dir, text_file, tmp_path):
    words = runs.flags(model_dir, text_file, tmp_path / "out", "--push_to_hub")
    done = launch.run(*words, "--hub_token", READ_TOKEN, before=hub.joining(tmp_path))
    done.refused("write")
    assert "step 1" not in done.stderr
    assert READ_TOKEN not in done.stderr


def test_one_push_of_the_model_alone(hub, model_dir, text_file, tmp_path):
    more = ("--push_to_hub", "--deepspeed", "zero2", "--save_steps", 4, "--do_eval")
    words = runs.flags(model_dir, text_file, tmp_path / "mine", *more)
    launch.run(*words, ranks=2, before=hub.joining(tmp_path)).ok()
    repo, files = hub.repos["tester/mine"], hub.files("tester/mine")
    assert repo.private
    assert len(repo.commits) == 1
    assert files["model.safetensors"] == (tmp_path / "mine" / "model.safetensors").read_bytes()
    assert not [name for name in files if "optimizer" in name or "checkpoint" in name]
    for secret in (tmp_path.parent, WRITE_TOKEN, text_file.read_text()[:40]):
        assert not any(str(secret).encode() in content for content in files.values())
    loss = launch.read_json(tmp_path / "mine" / "all_results.json")["eval_loss"]
    assert f"{loss:.2f}"[:-1] in files["README.md"].decode()


def join_and_stop(join):
    join()
    faults.signal_after_step(6, signal.SIGTERM)


def test_a_fresh_machine_resumes_from_the_hub(hub, model_dir, text_file, tmp_path):
    def words(out):
        more = ("--push_to_hub", "--hub_strategy", "checkpoint", "--deepspeed", "zero2")
        return runs.flags(model_dir, text_file, tmp_path / out, *more)

    launch.run(*words("whole"), before=hub.joining(tmp_path)).ok()
    stopping = partial(join_and_stop, hub.joining(tmp_path))
    assert launch.run(*words("lost/mine"), before=stopping).code == 128 + signal.SIGTERM
    assert hub.files("tester/mine", CHECKPOINTS)
    shutil.rmtree(tmp_path / "lost")

    done = launch.run(*words("fresh/mine"), before=hub.joining(tmp_path / "fresh")).ok()
    assert "checkpoint-6" in done.stderr
    assert runs.same_weights(tmp_path / "fresh" / "mine", tmp_path / "whole")
