import json
import shlex

import pytest

from hfgpt2.commands import plan
from hfgpt2.errors import UserError
from hfgpt2.planning.cards import GIB
from hfgpt2.planning.report import size
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.settings.sources.spellings import ALIASES
from tests.support import launch, plans, runs, tiny

PROTGPT2 = (
    "--model_name_or_path nferruz/ProtGPT2 --hardware 8xV100-16GB --fp16 "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 16"
)
STOCK = "--attention sdpa --fused_kernels false"


def printed_flags(report):
    words = shlex.split(report.command)
    return words[words.index("train") + 1 :]


def replanned(report, hardware):
    """The plan of the command that this one printed."""
    return plan.make_report([*printed_flags(report), *hardware.split()])[0]


@pytest.mark.parametrize(
    ("recipe", "hardware"),
    [
        ("protgpt2_16gb", "8xV100-16GB --host_memory 64GB"),
        ("gpt_neo_2.7b", "4xV100-16GB --host_memory 32GB"),
        ("gpt2_355m_6gb", "RTX2060-6GB --host_memory 8GB"),
    ],
)
def test_the_recipes_fit_their_hardware(recipe, hardware):
    assert plans.report("--recipe", recipe, "--hardware", hardware).given.fits


@pytest.mark.parametrize("length", [512, 1024])
def test_stock_protgpt2_without_zero_does_not_fit_and_its_command_does(length):
    report = plans.report(PROTGPT2, STOCK, "--block_size", length)
    assert not report.given.fits and report.given.memory.peak_bytes > 16 * GIB
    assert "NO" in report.as_text() and report.command in report.as_text()
    again = replanned(report, "--hardware 8xV100-16GB")
    assert again.given == report.recommended and again.given.fits


def test_gpt_neo_with_its_users_json_is_short_of_host_memory(tmp_path):
    hardware, written = "--hardware 4xV100-16GB --host_memory 60GB", tmp_path / "fit.json"
    report = plans.report(
        "--model_name_or_path EleutherAI/gpt-neo-2.7B --fp16 --block_size 2048",
        "--per_device_train_batch_size 2 --gradient_accumulation_steps 2",
        *("--deepspeed", tiny.shared_file("ds_configs/gptneo.json"), "--write_json", written),
        hardware,
    )
    assert report.given.memory.host_bytes > 60 * GIB and not report.given.fits
    assert launch.read_json(written)["scheduler"]["type"] == "WarmupLR"
    assert str(written) in report.command and "--write_json" not in report.command
    assert replanned(report, hardware).given == report.recommended


def test_a_command_that_leaves_nvme_leaves_its_folder(tmp_path):
    report = plans.report("--hardware V100 --deepspeed zero3_nvme --nvme_path", tmp_path)
    settings = resolve_settings(printed_flags(report))
    assert "nvme" not in str(settings.engine) and not settings.run.nvme_path


def test_a_command_with_another_json_keeps_the_default_folder():
    flags = "--model_name_or_path gpt2-large --train_file book.txt --deepspeed baseline"
    report = plans.report(flags, "--hardware 4xT4")
    assert "--deepspeed" in report.flags
    assert resolve_settings(printed_flags(report)).output_dir.name == "gpt2-large-book-baseline"


def test_355m_fits_6_gb_by_offloading():
    report = plans.report("--model_name_or_path gpt2-medium --hardware RTX2060 --fp16")
    assert not report.given.fits and report.recommended.setup.offload("optimizer")


def test_json_from_two_ranks_comes_once_and_has_the_checkpoints_size(
    model_dir, text_file, tmp_path
):
    flags = [*runs.flags(model_dir, text_file, tmp_path / "out")[1:], "--max_steps", 1, "--json"]
    planned = json.loads(launch.run("plan", *flags, ranks=2).ok().stdout)
    assert planned["hardware"]["devices_per_node"] == 2 and planned["fits"]
    assert planned["peak_bytes"] == pytest.approx(sum(planned["parts_bytes"].values()), abs=6)
    assert not (tmp_path / "out").exists()
    launch.run("train", *flags).ok()
    stored = sum(file.stat().st_size for file in tmp_path.glob("out/checkpoint-1/*.safetensors"))
    assert planned["checkpoint_bytes"] == pytest.approx(stored, rel=0.05)


def test_the_command_keeps_text_as_text_and_tokens_out():
    argv = ["--token", "hf_secret", "--hub_token=hf_other", "--prompt", "it's $(here)", "--json"]
    report, as_json = plan.make_report([*argv, "--hardware", "2x4xA100"])
    assert as_json and "hf_" not in json.dumps(report.as_json()) + report.as_text()
    words = shlex.split(report.command)
    assert "it's $(here)" in words and "--json" not in words
    assert words[:7] == [
        "deepspeed",
        "--hostfile",
        "hostfile",
        "--num_nodes",
        "2",
        "--num_gpus",
        "4",
    ]


def test_data_under_any_name_is_the_commands_data(tmp_path):
    assert "DATA" in plans.report("").command
    for alias in (alias for alias, name in ALIASES.items() if name == "train_file"):
        (recipe := tmp_path / "recipe.yaml").write_text(f"{alias}: book.txt")
        assert "DATA" not in plans.report(f"--{alias} book.txt").command
        assert "DATA" not in plans.report("--recipe", recipe).command


def test_a_recipe_holds_only_what_train_takes(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("hardware: T4")
    with pytest.raises(UserError, match="line 1: 'hardware' is not a flag"):
        plans.report("--recipe", recipe)


def test_the_written_json_alone_gives_the_recommended_run(tmp_path):
    model, written = "--model_name_or_path gpt2-xl --hardware 4xT4 --fp16", tmp_path / "fit.json"
    report = plans.report(model, "--per_device_train_batch_size 64 --write_json", written)
    assert report.recommended.setup.micro_batch != report.given.setup.micro_batch
    assert plans.report(model, "--deepspeed", written).given == report.recommended


def test_inline_json_has_the_spaces_that_get_it_quoted_for_other_nodes(tmp_path):
    own = runs.write_json(tmp_path / "own.json", {"gradient_clipping": 0.5})
    flags = plans.report("--model_name_or_path gpt2-xl --hardware 16xT4 --deepspeed", own).flags
    assert '"gradient_clipping": 0.5, ' in flags[flags.index("--deepspeed") + 1]


def test_sizes_are_never_in_exponents():
    assert [size(mib * 2**20) for mib in (2.94, 100, 103)] == ["2.94 MiB", "100 MiB", "0.10 GiB"]


def test_the_length_of_the_run(tmp_path):
    tokens = tmp_path / "train.bin"
    tokens.write_bytes(bytes(2 * 1024 * 80))
    assert plans.report("--num_train_epochs 2 --train_file", tokens).steps == 20
    assert plans.report("--max_steps 7").steps == 7
    assert plans.report("--time_budget 2h").as_json()["estimated_total_seconds"] == 7200
    assert plans.report("").as_json()["estimated_total_seconds"] is None


def test_the_config_follows_the_flags(model_dir):
    new = "--model_type gpt2 --config_overrides n_layer=3 --max_positions 256"
    shape = plans.setup(new, "--tokenizer_name", model_dir).shape
    assert (shape.layers, shape.positions, shape.vocabulary) == (3, 256, tiny.VOCAB)
    assert plans.setup(new, "--train_tokenizer 999").shape.vocabulary == 999


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--hardware V100 --bf16", "older than Ampere"),
        ("--hardware T4 --fp16 --attention flash_attn", "needs an Ampere card"),
        ("--hardware T4 --use_cpu", "disagree"),
        ("--hardware 3xT4 --pipeline_stages 2", "each stage needs a rank"),
        ("--host_memory 64", "such as 64GB"),
        ("--network_gbps 0", "too low"),
        ("--block_size 2048", "only 1024 positions"),
        ("--config_name megatron-bert-3.9b", "--task mlm"),
        ("--do_eval", "Add --do_train"),
        ("--optim adafactor --write_json FOLDER/new.json", "no JSON to write"),
        ("--write_json FOLDER/own.json", "exists already"),
        ("--hardware A100 --write_json FOLDER/absent/new.json", "No such file"),
        ("--model_type gpt2 --config_overrides n_layer=0", "1 or more"),
        ("--config_name gpt2 --config_overrides n_head=7", "does not divide among 7 heads"),
        ("--config_name gpt2 --lora_rank 8", "starts from random weights"),
        ("--model_name_or_path gpt2 --lora_rank 8 --lora_target_modules nope", "no such layer"),
    ],
)
def test_bad_input_is_refused(flags, phrase, tmp_path):
    (tmp_path / "own.json").write_text("mine")
    with pytest.raises(UserError, match=phrase):
        plans.report(flags.replace("FOLDER", str(tmp_path)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
