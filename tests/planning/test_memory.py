import json
from dataclasses import replace

import pytest
import torch

from benchmarks import memory as benchmark
from benchmarks.memory_cases import CALIBRATION, CONSTANTS, HELD_OUT
from hfgpt2.models.fast.apply import optimize
from hfgpt2.planning import activations
from hfgpt2.planning.cards import plain_name
from hfgpt2.planning.cluster import named_cluster
from hfgpt2.planning.memory import checkpoint_bytes, estimate_memory
from hfgpt2.planning.setup import Setup
from hfgpt2.planning.shape import shape_of
from hfgpt2.settings import hardware
from tests.support import families, plans, tiny

XL, XL_WEIGHTS = "--model_name_or_path gpt2-xl --per_device_train_batch_size 1", 1_557_611_200


def saved_bytes(model, batch):
    """Of the tensors that autograd really keeps, but for the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    kept = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(batch, use_cache=False)
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "dropout", "attention", "fused"),
    [
        ("gpt2", 0.1, "flash", True),
        ("gpt2", 0.1, "sdpa", False),
        ("gpt2", 0.0, "sdpa", False),
        ("gpt2", 0.1, "eager", False),
        ("gpt_neo", 0.0, "eager", False),
        ("gpt_neo", 0.0, "flash", True),
    ],
)
def test_activations_are_what_autograd_keeps(kind, dropout, attention, fused, precision):
    model = tiny.gpt2(dropout) if kind == "gpt2" else tiny.gpt_neo()
    model.to(torch.float32 if precision == "fp32" else torch.bfloat16).train()
    optimize(model, attention=attention, fused_kernels=fused)
    setup = Setup(shape_of(model.config), named_cluster("CPU"), 64, 4, precision=precision)
    setup = replace(setup, sharding={"stage": 2}, attention=attention, fused_kernels=fused)
    real = saved_bytes(model, torch.zeros(4, 64, dtype=torch.long))
    assert activations.kept_bytes(*setup.shares()) == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("name", families.LISTED)
@pytest.mark.parametrize(("attention", "fused"), [("flash", True), ("sdpa", False)])
def test_each_familys_activations_are_what_autograd_keeps(name, attention, fused):
    model = families.build(name, hidden_size=128, intermediate_size=384)
    kernels = {"attention": attention, "fused_kernels": fused}
    optimize(model, **kernels)
    setup = Setup(shape_of(model.config), named_cluster("CPU"), 32, 4, **kernels)
    real = saved_bytes(model, torch.zeros(4, 32, dtype=torch.long))
    assert activations.kept_bytes(*setup.shares()) == pytest.approx(real, rel=0.05)


def test_smollm2_fits_a_t4_for_want_of_full_logits():
    flags = "--model_name_or_path HuggingFaceTB/SmolLM2-135M --hardware T4 --fp16"
    assert plans.report(flags).given.fits
    assert not plans.report(flags, "--attention sdpa --fused_kernels false").given.fits


@pytest.mark.parametrize("has_bf16", [False, True])
def test_predictions_are_near_the_recorded_runs(has_bf16, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "has_bf16", lambda _: has_bf16)
    measured = json.loads(benchmark.RESULTS.read_text())
    assert not {case.shape for case in HELD_OUT} & {case.shape for case in CALIBRATION + CONSTANTS}
    errors = [benchmark.predict(case, tmp_path) / measured[str(case)] - 1 for case in HELD_OUT]
    assert max(map(abs, errors)) <= benchmark.TOLERANCE


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it measures the CPU")
@pytest.mark.parametrize("case", HELD_OUT[:4], ids=str)
def test_predictions_are_near_a_real_run(case, tmp_path):
    # How bf16 is multiplied, and in how much memory, depends on the processor.
    case = replace(case, flags=f"{case.flags} --precision fp32")
    predicted = benchmark.predict(case, tmp_path)
    assert predicted == pytest.approx(benchmark.measure(case, tmp_path), rel=benchmark.TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in HELD_OUT if case.ranks == 1][:4], ids=str)
def test_predictions_are_near_a_real_run_on_a_card(case, tmp_path):
    # A plan counts a graph's memory, and two steps are too few to repay capturing one.
    case = replace(case, flags=f"{case.flags} --cuda_graphs false")
    predicted = benchmark.predict(case, tmp_path, plain_name(torch.cuda.get_device_name()))
    assert predicted == pytest.approx(benchmark.measure(case, tmp_path), rel=benchmark.TOLERANCE)


def test_each_stage_shards_one_more_part():
    flags = (
        f"{XL} --hardware 8xA100 --gradient_accumulation_steps 2 --cuda_graphs false --deepspeed"
    )
    one, two, three = (plans.report(flags, f"zero{n}").given.memory for n in (1, 2, 3))
    assert (
        one.parts.optimizer == two.parts.optimizer == three.parts.optimizer == 12 * XL_WEIGHTS / 8
    )
    assert one.parts.gradients >= 2 * XL_WEIGHTS > 3 * two.parts.gradients
    assert one.parts.weights == two.parts.weights == 2 * XL_WEIGHTS == 8 * three.parts.weights


def test_offload_moves_the_optimizer_to_the_host_and_then_to_the_drive():
    names = ("zero3", "zero3_offload", "zero3_nvme")
    card, host, drive = (
        plans.report(XL, "--hardware A100 --deepspeed", name).given.memory for name in names
    )
    assert host.peak_bytes < card.peak_bytes - 14 * XL_WEIGHTS
    assert host.host_bytes > 16 * XL_WEIGHTS > drive.host_bytes
    assert drive.nvme_bytes == 18 * XL_WEIGHTS and not host.nvme_bytes


def test_an_early_pipeline_stage_holds_more_micro_batches():
    setup = plans.setup(XL, "--hardware 4xA100 --pipeline_stages 4 --gradient_accumulation_steps 8")
    first, second, third, _ = estimate_memory(setup).stage_bytes
    assert [share.in_flight for share in setup.shares()] == [4, 3, 2, 1]
    assert first > second > third
    tied_copy = 50257 * 1600
    assert sum(share.trained for share in setup.shares()) == XL_WEIGHTS + tied_copy


def test_muon_keeps_one_number_less_for_the_blocks_matrices_and_takes_longer():
    flags = f"{XL} --hardware 8xA100 --deepspeed zero2 --config_overrides tie_word_embeddings=false"
    adamw, muon = (plans.report(flags, more).given for more in ("", "--optim muon"))
    saved = 4 * 48 * 12 * 1600**2
    assert adamw.memory.parts.optimizer - muon.memory.parts.optimizer == saved / 8
    assert checkpoint_bytes(adamw.setup) - checkpoint_bytes(muon.setup) == saved
    assert muon.speed.step_seconds > adamw.speed.step_seconds


def test_checkpoint_sizes():
    def size(flags):
        return checkpoint_bytes(plans.setup(XL, "--hardware 8xA100", flags))

    assert size("") == size("--deepspeed zero3") == size("--pipeline_stages 2") == 12 * XL_WEIGHTS
    assert size("--save_only_model") == 4 * XL_WEIGHTS
    assert size("--optim adafactor") == pytest.approx(4 * XL_WEIGHTS, rel=0.01)
    assert size("--lora_rank 8 --lora_target_modules c_attn") == 12 * 48 * 8 * (1600 + 4800)
