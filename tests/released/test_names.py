"""names.txt lists each module of the latest release, followed by its public names."""

from importlib import import_module
from pathlib import Path

import pytest

from hfgpt2 import _moved

LINES = Path(__file__).with_name("names.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}


def test_every_released_name_still_imports():
    missing = []
    for module, names in RELEASED.items():
        found = import_module(module)
        missing += [f"{module}:{name}" for name in names if not hasattr(found, name)]
    assert not missing


def test_an_old_module_is_the_new_one_itself():
    for old, new in _moved.MODULES.items():
        assert import_module(f"hfgpt2.{old}") is import_module(f"hfgpt2.{new}")


def test_the_helpers_of_tune_and_of_serving_are_called_as_they_were():
    from hfgpt2.settings.commands.serving import MODEL_HELP, ServingSettings, read_serving
    from hfgpt2.settings.commands.tune import trial_base, trial_settings  # noqa: F401

    options = {"most_used": {"mp_size": MODEL_HELP}, "without": ["json"]}
    assert read_serving(["--mp_size", "2"], "use", "", ServingSettings, **options) == {"mp_size": 2}


def test_a_name_that_never_was_is_still_an_import_error():
    with pytest.raises(ImportError):
        from hfgpt2.data.order import Nothing  # noqa: F401
