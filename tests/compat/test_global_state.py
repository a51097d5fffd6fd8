"""Each of these fails once a library no longer needs, or no longer allows, our workaround."""

import inspect
from importlib import import_module

from accelerate.state import PartialState

from hfgpt2.compat import global_state
from hfgpt2.compat.deepspeed_setup import prepare_deepspeed


def test_accelerate_shares_one_state_and_the_callers_comes_back():
    with global_state.own_trainer_state():
        callers = PartialState(cpu=True)
        callers.mark = "the caller's"
        assert PartialState(cpu=True).mark == "the caller's"
        with global_state.own_trainer_state():
            assert not hasattr(PartialState(cpu=True), "mark")
        assert callers.mark == "the caller's"


def test_deepspeed_holds_its_group_under_these_names():
    prepare_deepspeed("cpu")
    for module, names in global_state._HOLDERS_OF_THE_GROUP.items():
        source = inspect.getsource(import_module(module))
        assert all(f"\n{name} = None" in source for name in names)
