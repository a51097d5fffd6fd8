"""Each of these fails once a library no longer needs, or no longer allows, our workaround."""

import inspect
import logging

import pytest
import torch
from transformers import Trainer

from hfgpt2.compat import deepspeed_setup
from tests.support import tiny


@pytest.fixture(autouse=True)
def _prepared():
    deepspeed_setup.prepare_deepspeed("cpu")


def test_trainer_saves_only_through_a_private_method():
    assert "self._save_checkpoint(" in inspect.getsource(Trainer)
    assert not hasattr(Trainer, "save_checkpoint")


def test_deepspeed_builds_its_shared_memory_op_unless_told_not_to():
    from deepspeed.comm.torch import build_shm_op

    assert "__compatible_ops__" in inspect.getsource(build_shm_op)


def test_every_engine_imports_muon_which_compiles_on_import():
    from deepspeed.runtime.zero import utils
    from deepspeed.runtime.zero.muon import original_muon

    assert "muon_optimizer import" in inspect.getsource(utils.is_zero_supported_optimizer)
    assert "@compiler.compile" in inspect.getsource(original_muon)


def test_deepspeed_lists_removed_keys_privately():
    assert "amp" in deepspeed_setup.removed_top_level_keys()


def test_deepspeeds_schedulers_warn_of_their_own_constructor(monkeypatch):
    from deepspeed.runtime.lr_schedules import WarmupLR, logger

    records = []
    monkeypatch.setattr(logging.Logger, "handle", lambda _, record: records.append(record))
    WarmupLR(torch.optim.AdamW(tiny.gpt2().parameters()))
    assert [bool(logger.filter(record)) for record in records] == [False]


def test_zero_links_its_optimizer_state_only_once():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    source = inspect.getsource(DeepSpeedZeroOptimizer._lazy_init_hp_params_optimizer_state)
    assert "if not self._hp_optimizer_states_linked" in source


def test_zero_maps_reordered_weights_in_their_first_order_unless_they_are_padded():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    source = inspect.getsource(DeepSpeedZeroOptimizer._link_all_hp_params)
    assert "lp_param_list=self.bit16_groups[i]" in source
    assert "if any(self.round_robin_bit16_padding[i])" in source
