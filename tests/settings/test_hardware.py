"""Cards that a build of PyTorch, or a precision, does not fit."""

from types import SimpleNamespace

import pytest
import torch

from hfgpt2.diagnosis import cuda
from hfgpt2.errors import UserError
from hfgpt2.models.serving import serving_ranks
from hfgpt2.settings import hardware
from hfgpt2.settings.commands.serving import ServingSettings
from hfgpt2.settings.resolve import resolve_settings

DEFAULT_BUILD = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
OLD_BUILD = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def plug_in(monkeypatch):
    """One rank for each card."""

    def plug_in(*capabilities, build=DEFAULT_BUILD):
        cards = [
            SimpleNamespace(name=f"Card {n}", major=n // 10, minor=n % 10, total_memory=2**34)
            for n in capabilities
        ]
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(len(cards)))
        monkeypatch.delenv("DS_ALLOW_DEPRECATED_FP16", raising=False)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: cards[index].name)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: build)

    return plug_in


@pytest.mark.parametrize(
    ("build", "running"),
    [
        (DEFAULT_BUILD, [75, 89, 90, 103, 120, 130]),
        (OLD_BUILD, [61, 70, 75, 89, 90]),
        (["sm_86", "compute_86"], [89, 90, 103, 120, 130]),
    ],
)
def test_which_cards_a_build_runs_on(plug_in, build, running):
    plug_in(75, build=build)
    cards = [37, 61, 70, 75, 89, 90, 103, 120, 130]
    assert [card for card in cards if not hardware.missing_kernels(card)] == running


def test_training_serving_and_doctor_name_the_card_and_the_fix(plug_in):
    plug_in(70)
    message = r"Card 70.*it is sm_70.*has only sm_75.*CUDA 12\.6.*--use_cpu"
    with pytest.raises(UserError, match=message):
        resolve_settings([])
    with pytest.raises(UserError, match=message), serving_ranks(ServingSettings()):
        pass
    assert resolve_settings(["--use_cpu"]).device_type == "cpu"
    (finding,) = cuda._check_cards()
    assert finding.status == "failure" and "CUDA 12.6" in finding.fix


def test_each_ranks_card_counts_and_no_other(plug_in, monkeypatch):
    plug_in(80, 75, 60)
    with pytest.raises(UserError, match="GPU 2, Card 60"):
        hardware.check_cards("cuda", 3)
    for ranks, precision in (2, "fp16"), (1, "bf16"):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        hardware.check_cards("cuda", ranks)
        assert hardware.usable_precision("auto", "cuda", set()) == precision


def test_deepspeed_has_no_fp16_before_volta(plug_in, monkeypatch):
    def precision(asked, on_deepspeed=True):
        return hardware.usable_precision(asked, "cuda", set(), on_deepspeed=on_deepspeed)

    plug_in(60, build=OLD_BUILD)
    assert (precision("auto"), precision("auto", on_deepspeed=False)) == ("fp32", "fp16")
    for asked in "fp16", "bf16":
        with pytest.raises(UserError, match=f"{asked}: this card is older.*--precision fp32"):
            precision(asked)
    monkeypatch.setenv("DS_ALLOW_DEPRECATED_FP16", "1")
    assert precision("auto") == precision("fp16") == "fp16"


@pytest.mark.parametrize(
    ("card", "precision", "device", "is_noted"),
    [
        (80, "fp32", "cuda", True),
        (80, "bf16", "cuda", False),
        (80, "fp32", "cpu", False),
        (75, "fp32", "cuda", False),
    ],
)
def test_fp32_on_a_card_with_bf16_gets_a_note(plug_in, caplog, card, precision, device, is_noted):
    plug_in(card)
    hardware.note_faster_precision(precision, device)
    assert ("--precision bf16" in caplog.text) == is_noted
