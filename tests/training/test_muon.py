"""Muon follows a plain loop however its weights are sharded, and resumes from any such run."""

import json
from collections import Counter
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from hfgpt2.compat.zero_state import Fragment
from hfgpt2.errors import UserError
from hfgpt2.kernels.matmul import can_run
from hfgpt2.models.matrices import block_matrices
from hfgpt2.settings.optimizers import state_bytes
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.storage.shards import ShardReader
from hfgpt2.training.engine import muon
from tests.support import families, launch, runs, steps, tiny

slow = partial(pytest.param, marks=pytest.mark.slow)


def zero(stage, **more):
    return json.dumps({"zero_optimization": {"stage": stage, **more}})


def quintic(values):
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return values


def orthogonal(matrix):
    """By the singular values themselves, where Muon only multiplies matrices."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    update = left * quintic(values / values.norm()) @ right
    return 0.2 * max(matrix.shape) ** 0.5 * update.float()


@torch.no_grad()
def plain_muon(model, rate):
    for name, weight in model.transformer.h.named_parameters():
        if weight.dim() == 2:
            weight.momentum = 0.95 * getattr(weight, "momentum", 0) + weight.grad
            parts = (weight.grad + 0.95 * weight.momentum).chunk(3 if "c_attn" in name else 1, 1)
            weight -= rate * (torch.cat([*map(orthogonal, parts)], 1) + runs.DECAY * weight)
            weight.grad = None


def small_batches():
    muon.MUON_BATCH_ELEMENTS = 4000  # so that a tiny model has several


@pytest.fixture(scope="module")
def train(model_dir, text_file):
    def train(out, engine, ranks, *more, before=small_batches):
        replicas = ranks // 2 if engine == "pipeline" else ranks
        words = [
            *runs.flags(model_dir, text_file, out, "--train_sampling_strategy", "sequential"),
            *("--optim", "muon", "--deepspeed", engine, "--save_steps", 6),
            *("--per_device_train_batch_size", runs.GLOBAL_BATCH // replicas, *more),
        ]
        return launch.run(*words, ranks=ranks, before=before).ok()

    return train


@pytest.fixture(scope="module")
def assert_follows(model_dir, text_file):
    return lambda out: runs.assert_follows_plain_loop(out, model_dir, text_file, update=plain_muon)


@pytest.fixture(scope="module")
def sharded(train, tmp_path_factory):
    """Only in this order do two ranks cut two equal blocks inside a matrix."""
    out = tmp_path_factory.mktemp("muon")
    train(out, zero(2, round_robin_gradients=True), 2)
    return out


def test_stage_2_on_two_ranks_follows_a_plain_loop(sharded, assert_follows, model_dir, text_file):
    assert_follows(sharded)
    with pytest.raises(AssertionError):
        runs.assert_follows_plain_loop(sharded, model_dir, text_file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "ranks"),
    [
        *((name, ranks) for name in ("none", "baseline", "zero1", "zero2") for ranks in (1, 2)),
        *(("zero3", 1), ("zero3", 2), ("zero2_offload", 2), ("zero3_offload", 2)),
        *((zero(3, sub_group_size=3000), 2), ("pipeline", 2), ("pipeline", 4)),
    ],
)
def test_follows_a_plain_loop_and_resumes_bit_for_bit(
    train, assert_follows, tmp_path, engine, ranks
):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train(whole, engine, ranks)
    assert_follows(whole)
    train(resumed, engine, ranks, "--resume_from_checkpoint", whole / "checkpoint-6")
    assert runs.same_weights(whole, resumed)


@pytest.mark.parametrize(
    ("engine", "ranks"), [("none", 2), ("zero3", 2), slow("zero1", 1), slow("zero2", 4)]
)
def test_goes_on_with_other_ranks_and_stages(
    train, assert_follows, sharded, tmp_path, engine, ranks
):
    done = train(tmp_path, engine, ranks, "--resume_from_checkpoint", sharded / "checkpoint-6")
    assert "Resuming" in done.stderr and "meant for training from scratch" in done.stderr
    assert_follows(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["none", "zero2", "zero3"])
def test_ranks_that_divide_no_matrix(train, tmp_path, engine):
    for ranks in (1, 3):
        train(tmp_path / str(ranks), engine, ranks, "--per_device_train_batch_size", 3 // ranks)
    one, three = (runs.weights(tmp_path / name) for name in "13")
    torch.testing.assert_close(three, one, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "precision", "before"),
    [
        ("none", "bf16", None),
        ("zero2", "bf16", None),
        (zero(1)[:-1] + ', "data_types": {"grad_accum_dtype": "fp32"}}', "bf16", None),
        ("zero2", "bf16", steps.as_on_a_card),
        ("zero2", "fp16", steps.as_on_a_card),
        ("zero2", "fp32", steps.as_on_a_card),
    ],
)
def test_other_precisions_stay_close(
    train, sharded, model_dir, tmp_path, engine, precision, before
):
    train(tmp_path, engine, 1, "--precision", precision, before=before)
    start, exact, rounded = map(runs.weights, (model_dir, sharded, tmp_path))
    for name in (name for name, weight in exact.items() if weight.dim() == 2):
        assert (rounded[name] - exact[name]).norm() < 0.1 * (exact[name] - start[name]).norm()


def test_checkpoints_hold_the_expected_state(sharded):
    held = Counter()
    for entry, value in ShardReader(sharded / "checkpoint-6", "optimizer").items():
        held[entry.split("/")[0]] += value.nbytes if value.dim() else 0
    assert held == {
        name: state_bytes("muon", weight.shape, ".h." not in name)
        for name, weight in runs.weights(sharded).items()
    }


@pytest.mark.parametrize(
    ("dtype", "library", "tolerance"),
    [
        *((torch.float32, library, 1e-4) for library in ("torch", "native", "onednn")),
        *((torch.bfloat16, library, 0.1) for library in ("torch", "widened")),
        (torch.float16, "widened", 0.02),
    ],
)
def test_each_library_orthogonalizes_tall_and_wide_maps(dtype, library, tolerance):
    if not can_run(library, dtype):
        pytest.skip(f"{library} does not run here")
    torch.manual_seed(0)
    shapes = [(1, 40, 8), (1, 8, 40), (4, 6, 24), (4, 6, 24)]
    maps = [torch.randn(shape) * 10.0 ** (-4 * number) for number, shape in enumerate(shapes)]
    wanted, nothing = [orthogonal(each.flatten(0, 1)) for each in maps], torch.zeros(1, 8, 40)
    muon.orthogonalize_([*maps, nothing], dtype, library)
    assert not nothing.any()
    for got, expected in zip(maps, wanted, strict=True):
        assert (got.flatten(0, 1) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", ["gpt2", "neox", "bigcode", "bigcode_all_heads"])
def test_a_fused_layers_maps_are_its_queries_keys_and_values(name):
    """Only without values is attention's output the same for any input, and only without queries
    or without keys does the other make no difference."""

    def attended(*dropped):
        model = (tiny.gpt2() if name == "gpt2" else families.build(name)).eval()
        weight, matrix = next(iter(block_matrices(model).items()))
        owner = next(m for m in model.modules() if getattr(m, "weight", None) is weight)
        with torch.no_grad():
            weight.normal_(), owner.bias.zero_()
            for number in dropped:
                matrix.maps(weight)[number].zero_()
            return model(torch.arange(8)[None]).logits

    assert not torch.allclose(attended(), attended(0), atol=1e-3)
    assert torch.equal(attended(0), attended(1)) and torch.equal(attended(2), attended(0, 1, 2))
    assert not torch.allclose(attended(0), attended(2), atol=1e-3)


def test_embeddings_and_heads_are_left_to_adamw():
    shape = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    bert = AutoModelForMaskedLM.from_config(AutoConfig.for_model("bert", vocab_size=9, **shape))
    for model, count in ((tiny.gpt2(), 8), (families.build("qwen3"), 14), (bert, 12)):
        matrices = block_matrices(model)
        names = [name for name, weight in model.named_parameters() if weight in matrices]
        assert len(names) == count and all(".0." in name or ".1." in name for name in names)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_grad_scaler_leaves_unscaling_and_skipping_to_it(device):
    def trained(scaler, factors):
        model = tiny.gpt2().to(device)
        matrices = block_matrices(model)
        optimizer = muon.Muon(
            [{"params": [*model.parameters()], "weight_decay": 0.5}],
            **{"matrices": matrices, "momentum": 0.9, "lr": 0.01},
            **{"betas": (0.9, 0.99), "eps": 1e-4},
        )
        optimizer.locate({w: Fragment(w, 0, 0, w.numel()) for w in matrices}, torch.device(device))
        verdicts = []
        optimizer.register_step_pre_hook(lambda *_: verdicts.append(optimizer.overflowed))
        for factor in factors:
            ids = torch.arange(64, device=device)[None]
            scaler.scale(model(ids, labels=ids).loss * factor).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return model.state_dict(), verdicts

    scaled, verdicts = trained(torch.amp.GradScaler(device, 2**10), [1, float("inf"), 1])
    assert [float(verdict) for verdict in verdicts] == [0, 1, 0]
    plain, _ = trained(torch.amp.GradScaler(device, enabled=False), [1, 1])
    torch.testing.assert_close(scaled, plain)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--lora_rank", "4"), "which --lora_rank freezes"),
        (("--optim_args", "momentum=1"), "Muon takes only a momentum"),
        (("--optim_args", "ns_steps=3"), "Muon takes only a momentum"),
        (("--deepspeed", "zero3_nvme"), 'offload_optimizer to "nvme"'),
        (("--deepspeed", zero(3, offload_optimizer={"device": "cpu", "ratio": 0.5})), "ratio"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_the_start(more, message):
    with pytest.raises(UserError, match=message):
        resolve_settings(["--use_cpu", "--optim", "muon", *more])
