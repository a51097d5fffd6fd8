"""ZeRO-3 with its weights and optimizer state on a disk. The first run compiles DeepSpeed's op."""

import json
import shutil
from dataclasses import replace

import pytest

from hfgpt2.compat.deepspeed_setup import prepare_deepspeed
from hfgpt2.parallel import swap_space
from tests.support import adapters, launch, runs, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _op():
    prepare_deepspeed("cpu")
    if reason := swap_space.obstacle():
        pytest.skip(f"NVMe offload {reason}")
    from deepspeed.ops.op_builder import AsyncIOBuilder

    AsyncIOBuilder().load()


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory, tokenizer):
    """Half of its larger matrices is over 1 MiB in 16 bits, below which DeepSpeed swaps nothing.
    The odd sizes need padding."""
    folder = tmp_path_factory.mktemp("wide")
    tiny.gpt2(n_embd=525, n_head=3).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def note_swapped_files_at_each_save():
    from hfgpt2.training.resume.checkpoints import Saver

    save = Saver.save_final_model

    def noting(self, tensors):
        files = (self.folder.parent / "disk").rglob("*.swp")
        (self.folder.parent / f"seen{self.ranks.rank}").write_text("\n".join(map(str, files)))
        return save(self, tensors)

    Saver.save_final_model = noting


def train(model, text, out, *more, engine="zero3_nvme"):
    """On two ranks, and with several partitions on each."""
    (disk := out.parent / "disk").mkdir(exist_ok=True)
    config = launch.read_json(tiny.ROOT / f"ds_configs/{engine}.json")
    config["zero_optimization"]["sub_group_size"] = 1_000_000
    words = runs.flags(model, text, out, "--deepspeed", json.dumps(config))
    words += ["--nvme_path", disk] if engine == "zero3_nvme" else []
    words += ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2]
    words += ["--train_sampling_strategy", "sequential", *more]
    outcome = launch.run(*words, ranks=2, before=note_swapped_files_at_each_save).ok()
    assert not list(disk.iterdir())
    return outcome


def assert_on_disk(folder, *kinds):
    seen = (folder / "seen0").read_text().splitlines()
    for kind in kinds:
        assert any(kind in name for name in seen), kind


def test_follows_a_plain_loop(wide_model, text_file, tmp_path):
    outcome = train(wide_model, text_file, tmp_path / "out", "--save_strategy", "no", "--json")
    assert outcome.stdout.startswith("{")
    assert_on_disk(tmp_path, "params/rank0", "params/rank1", "rank0/exp_avg_sq", "rank1/exp_avg-")
    expected = runs.plain_loop(wide_model, text_file)
    actual = runs.trajectory(tmp_path / "out")
    # These norms are large, and float32 sums of a million squares.
    assert actual.norms == pytest.approx(expected.norms, rel=1e-4)
    runs.assert_follows(replace(actual, norms=expected.norms), expected, runs.weights(wide_model))


def test_in_bf16_it_equals_host_offload_and_resumes_exactly(wide_model, text_file, tmp_path):
    more = ("--precision", "bf16", "--max_steps", 4, "--save_steps", 2, "--save_total_limit", 0)
    train(wide_model, text_file, tmp_path / "host", *more, engine="zero3_offload")
    train(wide_model, text_file, tmp_path / "whole", *more)
    assert_on_disk(tmp_path, "bfloat16params/rank0", "exp_avg_sq")
    assert runs.same_weights(tmp_path / "whole", tmp_path / "host")
    shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "resumed/checkpoint-2")
    assert "Resuming" in train(wide_model, text_file, tmp_path / "resumed", *more).stderr
    assert runs.same_weights(tmp_path / "whole", tmp_path / "resumed")


def test_the_best_weights_come_back_for_the_model_and_the_sample(wide_model, text_file, tmp_path):
    best = ("--load_best_model_at_end", "--greater_is_better", "true", "--max_eval_samples", 2)
    more = (*best, "--max_steps", 2, "--eval_steps", 1, "--save_steps", 1, "--sample_tokens", 6)
    more += ("--learning_rate", 1e-4)
    on_disk = train(wide_model, text_file, tmp_path / "out", *more)
    assert runs.same_weights(tmp_path / "out", tmp_path / "out/checkpoint-1")
    assert not runs.same_weights(tmp_path / "out", tmp_path / "out/checkpoint-2")
    assert "no sample" not in on_disk.stderr


def test_lora_keeps_the_frozen_weights_on_the_disk(wide_model, text_file, tmp_path):
    more = ("--lora_rank", 2, "--precision", "bf16", "--max_steps", 3)
    more += ("--checkpointing", "full")
    train(wide_model, text_file, tmp_path / "host", *more, engine="zero3_offload")
    train(wide_model, text_file, tmp_path / "out", *more)
    assert_on_disk(tmp_path, "bfloat16params/rank0")
    expected = adapters.weights(tmp_path / "host")
    assert all(w.equal(expected[name]) for name, w in adapters.weights(tmp_path / "out").items())
